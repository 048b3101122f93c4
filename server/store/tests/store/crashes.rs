//! The store through restarts and `kill -9`.

use std::{
    cell::{Cell, RefCell},
    collections::HashMap,
    sync::Arc,
    time::Duration,
};

use futures_util::future::join_all;
use parking_lot::Mutex;
use raincheck_client::{Channel, store::Store};
use raincheck_proto::store::{
    PutResponse, WaitRequest, store_service_client::StoreServiceClient, write::Kind, write_result,
};
use tokio::{
    io::{AsyncReadExt, copy},
    net::{TcpListener, TcpStream},
};

use crate::{
    fixture::{commit, increment, put, wait_until, with_idempotency_key},
    store_process::{StoreProcess, create_command},
};

#[tokio::test]
async fn kill_loses_no_acknowledged_write_and_tears_no_commit() {
    let directory = tempfile::tempdir().unwrap();
    let acknowledged = RefCell::new(HashMap::new());
    let next_index = Cell::new(0);
    for _ in 0..6 {
        let process = StoreProcess::start(directory.path()).await;
        let channel = Channel::builder(&process.address).attempt_limit(1).build().unwrap();
        let writers = (0..32).map(async |_| {
            let mut client = StoreServiceClient::new(channel.clone());
            loop {
                let name = next_index.replace(next_index.get() + 1).to_string();
                let pair = ["a", "b"]
                    .map(|side| Kind::Put(put(&format!("{name}/{side}"), name.repeat(500))));
                let Ok(response) = client.commit(commit(pair)).await else { break };
                acknowledged.borrow_mut().insert(name, response.into_inner().results[0].clone());
            }
        });
        let target_count = acknowledged.borrow().len() + fastrand::usize(100..400);
        let kill = async {
            wait_until(async || acknowledged.borrow().len() > target_count).await;
            process.kill().await;
        };
        tokio::join!(join_all(writers), kill);
    }

    let process = StoreProcess::start(directory.path()).await;
    let store = Store::new(&process.address).unwrap();
    let mut revisions = Vec::new();
    for name in (0..next_index.get()).map(|number| number.to_string()) {
        let first = store.get(format!("{name}/a")).await.unwrap();
        let second = store.get(format!("{name}/b")).await.unwrap();
        assert_eq!(
            first.as_ref().map(|entry| entry.revision + 1),
            second.map(|entry| entry.revision),
            "{name}"
        );
        if let Some(result) = acknowledged.borrow().get(&name) {
            let first = first.as_ref().expect("an acknowledged write is missing");
            let put = PutResponse { revision: first.revision };
            assert_eq!(result.kind, Some(write_result::Kind::Put(put)));
            assert!(first.value == name.repeat(500));
        }
        revisions.extend(first.map(|entry| entry.revision));
    }
    revisions.sort_unstable();
    let steps = || revisions.array_windows().map(|[earlier, later]| later - earlier);
    assert!(steps().all(|step| step >= 2));
    assert_eq!(steps().filter(|step| *step > 2).count(), 5, "revisions jump only at a restart");
}

#[tokio::test]
async fn idempotency_record_survives_kill() {
    let directory = tempfile::tempdir().unwrap();
    for _ in 0..2 {
        let process = StoreProcess::start(directory.path()).await;
        let mut client = StoreServiceClient::new(Channel::new(&process.address).unwrap());
        assert_eq!(
            client
                .increment(with_idempotency_key("k", increment("n", 1)))
                .await
                .unwrap()
                .get_ref()
                .value,
            1
        );
        process.kill().await;
    }
}

#[tokio::test]
async fn waits_survive_restart() {
    let directory = tempfile::tempdir().unwrap();
    let address = format!("unix:{}/socket", directory.path().display());
    let start = async || {
        StoreProcess::spawn(create_command(directory.path()).args(["--listen", &address])).await
    };
    let process = start().await;
    let store = Store::new(&address).unwrap();
    let waits = (0..200).map(|_| store.wait(WaitRequest { key: "a".into(), ..Default::default() }));
    let restart = async {
        wait_until(async || store.channel().stats().attempts >= 200).await;
        store.put("after the waits", "").await.unwrap();
        process.terminate().await;
        let process = start().await;
        store.put("a", "").await.unwrap();
        process
    };
    let (responses, _process) = tokio::join!(join_all(waits), restart);
    assert!(responses.into_iter().all(|response| response.unwrap().changed));
}

/// Forwards to the address in `target`, and closes each connection after a random number of bytes.
async fn run_disconnecting_proxy(listener: TcpListener, target: Arc<Mutex<String>>) {
    while let Ok((mut client_socket, _)) = listener.accept().await {
        let target = target.lock().clone();
        tokio::spawn(async move {
            let mut store_socket = TcpStream::connect(target).await?;
            client_socket.set_nodelay(true).and(store_socket.set_nodelay(true))?;
            let (from_client, mut to_client) = client_socket.split();
            let (from_store, mut to_store) = store_socket.split();
            let mut requests = from_client.take(fastrand::u64(..90_000));
            let mut responses = from_store.take(fastrand::u64(..30_000));
            tokio::select! {
                sent = copy(&mut requests, &mut to_store) => sent,
                received = copy(&mut responses, &mut to_client) => received,
            }
        });
    }
}

#[tokio::test]
async fn increments_count_exactly_once_through_kills_and_disconnects() {
    const KILL_COUNT: i64 = 10;
    let total =
        std::env::var("RAINCHECK_TEST_INCREMENTS").map_or(10_000, |count| count.parse().unwrap());
    let directory = tempfile::tempdir().unwrap();
    let mut process = StoreProcess::start(directory.path()).await;
    let target = Arc::new(Mutex::new(process.address.clone()));
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let proxy = listener.local_addr().unwrap().to_string();
    tokio::spawn(run_disconnecting_proxy(listener, target.clone()));

    let clients =
        [(); 4].map(|()| Store::new(&proxy).unwrap().with_timeout(Duration::from_secs(120)));
    let started_count = Cell::new(0);
    let sums = RefCell::new(Vec::new());
    let callers = clients.iter().cycle().take(128).map(async |store| {
        while started_count.replace(started_count.get() + 1) < total {
            let sum = store.increment("counter", 1).await.unwrap();
            sums.borrow_mut().push(sum.value);
        }
    });
    let kills = async {
        for kill in 1..=KILL_COUNT {
            wait_until(async || started_count.get() >= total * kill / (KILL_COUNT + 1)).await;
            // Another test may bind the freed port, so the proxy must stop connecting to it.
            target.lock().clear();
            process.kill().await;
            process = StoreProcess::start(directory.path()).await;
            *target.lock() = process.address.clone();
        }
        process
    };
    let (_, _process) = tokio::join!(join_all(callers), kills);

    let mut sums = sums.into_inner();
    sums.sort_unstable();
    assert!(sums.into_iter().eq(1..=total), "each increment saw its own sum");
    assert_eq!(clients[0].get("counter").await.unwrap().unwrap().value, total.to_string());
    let attempts: u64 = clients.iter().map(|store| store.channel().stats().attempts).sum();
    println!("{total} increments took {attempts} attempts");
    assert!(attempts > total as u64 + 100);
}
