//! Lock, and the typed client's lock and election.

use std::{cell::RefCell, time::Duration};

use futures_util::future::join_all;
use raincheck_client::store::{Election, Leader};
use raincheck_proto::store::*;
use tonic::Code;

use crate::fixture::*;

const HOUR: Duration = Duration::from_secs(3600);

fn lock_request(ttl_millis: u64, max_wait_millis: u32) -> LockRequest {
    LockRequest { key: "lock".into(), ttl_millis, max_wait_millis, ..LockRequest::default() }
}

#[tokio::test]
async fn waiters_acquire_in_arrival_order_ahead_of_the_previous_holder() {
    let fixture = Fixture::start().await;
    let store = &fixture.store;
    let order = RefCell::new(Vec::new());
    let held = store.lock("lock", "", HOUR).await.unwrap();
    let hold_briefly = async |index| {
        let lock = store.lock("lock", "", HOUR).await.unwrap();
        order.borrow_mut().push((index, lock.token()));
        assert!(lock.release().await.unwrap());
    };
    // A Lock is queued once it holds its call, and a later write has completed.
    let wait_for_waiters = async |count| {
        wait_until(async || fixture.control.stats().long_lived == count).await;
        tokio::time::sleep(Duration::from_millis(200)).await;
        store.put("other", "").await.unwrap();
    };
    let second = async {
        wait_for_waiters(1).await;
        hold_briefly(1).await;
    };
    let previous_holder = async {
        wait_for_waiters(2).await;
        held.release().await.unwrap();
        hold_briefly(2).await;
    };
    with_timeout(async { tokio::join!(hold_briefly(0), second, previous_holder) }).await;
    let order = order.take();
    assert!(order.is_sorted() && order.is_sorted_by_key(|(_, token)| *token), "{order:?}");
}

#[tokio::test]
async fn lock_times_out_replays_and_follows_an_expiry() {
    let fixture = Fixture::start().await;
    let lock = async |key, request| {
        fixture
            .raw_client()
            .lock(with_idempotency_key(key, request))
            .await
            .map(|response| response.into_inner())
    };
    let first = lock("a", lock_request(3_600_000, 0)).await.unwrap();
    assert_eq!(
        (first.acquired, lock("a", lock_request(3_600_000, 1)).await.unwrap()),
        (true, first)
    );
    assert_eq!(lock("b", lock_request(3_600_000, 50)).await.unwrap(), LockResponse::default());
    let revision =
        fixture.store.send_put(PutRequest { ttl_millis: 100, ..put("lock", "") }).await.unwrap();
    assert_eq!(
        lock("b", lock_request(3_600_000, 0)).await.unwrap(),
        LockResponse { acquired: true, revision: revision + 2 }
    );
    assert_eq!(lock("c", lock_request(0, 0)).await.unwrap_err().code(), Code::InvalidArgument);
}

#[tokio::test]
async fn cancelled_waiter_does_not_take_the_lock() {
    let fixture = Fixture::start().await;
    let store = &fixture.store;
    let held = store.lock("lock", "", HOUR).await.unwrap();
    tokio::select! {
        _ = store.lock("lock", "", HOUR) => panic!("the lock is held"),
        () = wait_until(async || fixture.control.stats().long_lived == 1) => {}
    }
    wait_until(async || fixture.control.stats().long_lived == 0).await;
    held.release().await.unwrap();
    assert_eq!(store.get("lock").await.unwrap(), None);
}

#[tokio::test]
async fn lock_is_renewed_and_reports_its_loss() {
    let Fixture { store, .. } = &Fixture::start().await;
    let lock = store.lock("lock", "", Duration::from_secs(6)).await.unwrap();
    let mut last_ttl_millis = 6000;
    wait_until(async || {
        let entry = store.get("lock").await.unwrap().unwrap();
        assert_eq!(entry.revision, lock.token());
        std::mem::replace(&mut last_ttl_millis, entry.ttl_remaining_millis) + 100
            < entry.ttl_remaining_millis
    })
    .await;
    store.commit([lock.create_check()]).await.unwrap();
    store.put("lock", "stolen").await.unwrap();
    let lost = with_timeout(lock.run_while_held(std::future::pending::<()>())).await;
    assert_eq!(lost.unwrap_err().code(), Code::Aborted);
    assert_eq!(
        store.commit([lock.create_check()]).await.unwrap_err().code(),
        Code::FailedPrecondition
    );
    assert!(!lock.release().await.unwrap());
}

#[tokio::test]
async fn lock_is_lost_when_the_store_is_unreachable() {
    let storage = crate::storage::Storage::new().await;
    let address = format!("--listen=unix:{}/socket", storage.directory.path().display());
    let process =
        crate::store_process::StoreProcess::spawn(storage.create_command().arg(address)).await;
    let lock = process.store().lock("lock", "", Duration::from_secs(1)).await.unwrap();
    process.kill().await;
    assert!(with_timeout(lock.wait_until_lost()).await.message().contains("could not be renewed"));
}

#[tokio::test]
async fn observers_see_each_leader_and_a_dropped_lock_resigns() {
    let Fixture { store, .. } = &Fixture::start().await;
    let election = Election::new(store, "leader");
    let observer = tokio::sync::Mutex::new(election.watch_leader().await.unwrap());
    assert_eq!(observer.lock().await.next_leader().await.unwrap(), None);
    let candidates = ["ann", "bob"].map(async |name| {
        let leadership = election.campaign(name, HOUR).await.unwrap();
        let expected = Some(Leader { name: name.into(), term: leadership.token() });
        assert_eq!(election.get_leader().await.unwrap(), expected);
        wait_until(async || observer.lock().await.next_leader().await.unwrap() == expected).await;
    });
    with_timeout(join_all(candidates)).await;
    assert_eq!(with_timeout(observer.lock().await.next_leader()).await.unwrap(), None);
}
