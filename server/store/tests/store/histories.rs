//! Checks the histories of concurrent clients, under injected faults, with todc's Wing-Gong-Lowe
//! linearizability checker.
//!
//! Each key is a separate register, and linearizability composes. A write is retried with one
//! idempotency key until it gets a response, so every operation has a known result, and one that
//! ran twice would make the history non-linearizable. A watch that runs throughout must see exactly
//! the history's changes.

use std::{
    cell::{Cell, RefCell},
    collections::BTreeMap,
    time::Duration,
};

use futures_util::future::join_all;
use raincheck_client::{
    Channel,
    store::{Store, current_revision},
};
use raincheck_proto::store::{store_service_client::StoreServiceClient, write::Kind, *};
use todc_utils::{
    linearizability::{
        WGLChecker,
        history::{Action, History},
    },
    specifications::Specification,
};
use tokio::{process::Command, time::sleep};
use tonic::{Code, Status};

use crate::{
    fault_proxy::{FaultProxy, ProxyMode},
    fixture::*,
    storage::Storage,
    store_process::StoreProcess,
};

const HOUR_MILLIS: u64 = 3_600_000;

const CLIENT_COUNT: usize = 6;

/// The checker's time grows quickly with a key's history.
const OPERATIONS_PER_KEY: usize = 100;

/// A key's revision and number, both 0 while it is absent.
type State = (u64, i64);

#[derive(Clone, Copy, Debug)]
enum Operation {
    Read(State),
    Put {
        if_revision: Option<u64>,
        new_state: State,
    },
    FailedPut {
        if_revision: u64,
        actual_revision: u64,
    },
    Increment {
        new_state: State,
    },
    Delete {
        existed: bool,
    },
    Renew {
        if_revision: u64,
        is_renewed: bool,
    },
    /// A commit that reads the key and then sets it.
    Swap {
        old_state: State,
        new_state: State,
    },
    Lock {
        new_state: Option<State>,
    },
}

struct Register;

impl Specification for Register {
    type State = State;
    type Operation = Operation;

    fn init() -> State {
        (0, 0)
    }

    fn apply(operation: &Operation, &state: &State) -> (bool, State) {
        let (revision, number) = state;
        match *operation {
            Operation::Read(read_state) => (read_state == state, state),
            Operation::Put { if_revision, new_state } => (
                new_state.0 > revision && if_revision.is_none_or(|expected| expected == revision),
                new_state,
            ),
            Operation::FailedPut { if_revision, actual_revision } => {
                (actual_revision == revision && actual_revision != if_revision, state)
            }
            Operation::Increment { new_state } => {
                (new_state.0 > revision && new_state.1 == number + 1, new_state)
            }
            Operation::Delete { existed } => (existed == (revision > 0), (0, 0)),
            Operation::Renew { if_revision, is_renewed } => {
                (is_renewed == (revision > 0 && revision == if_revision), state)
            }
            Operation::Swap { old_state, new_state } => {
                (old_state == state && new_state.0 > revision, new_state)
            }
            Operation::Lock { new_state } => {
                (new_state.is_some() == (revision == 0), new_state.unwrap_or(state))
            }
        }
    }
}

#[derive(Clone, Copy, Debug)]
struct Event {
    start_tick: usize,
    end_tick: usize,
    operation: Operation,
}

fn is_linearizable(events: &[Event]) -> bool {
    let actions = events.iter().enumerate().flat_map(|(process, event)| {
        [
            (event.start_tick, (process, Action::Call(event.operation))),
            (event.end_tick, (process, Action::Response(event.operation))),
        ]
    });
    let in_order: BTreeMap<_, _> = actions.collect();
    WGLChecker::<Register>::is_linearizable(History::from_actions(in_order.into_values().collect()))
}

#[derive(Default)]
struct HistoryRecorder {
    replicas: RefCell<BTreeMap<usize, StoreServiceClient<Channel>>>,
    histories: RefCell<BTreeMap<usize, Vec<Event>>>,
    clock: Cell<usize>,
    retry_count: Cell<usize>,
    is_finished: Cell<bool>,
}

impl HistoryRecorder {
    fn register_replica(&self, replica: usize, process: StoreProcess) -> StoreProcess {
        self.replicas.borrow_mut().insert(replica, process.raw_client());
        process
    }

    fn next_tick(&self) -> usize {
        self.clock.replace(self.clock.get() + 1)
    }

    /// Waits until the clients have completed a few hundred operations.
    async fn wait_for_progress(&self) {
        let target_tick = self.clock.get() + fastrand::usize(200..600);
        wait_until(async || self.clock.get() > target_tick).await;
    }

    async fn run_client(&self) {
        let mut known_revision = 0;
        while !self.is_finished.get() {
            let start_tick = self.next_tick();
            let choice = fastrand::u8(..17);
            let key = start_tick / (2 * OPERATIONS_PER_KEY);
            let operation = loop {
                let client = fastrand::choice(self.replicas.borrow().values()).unwrap().clone();
                match attempt_operation(
                    client,
                    &format!("{key}/"),
                    start_tick,
                    choice,
                    known_revision,
                )
                .await
                {
                    Ok(operation) => break operation,
                    Err(status) => assert_ne!(status.code(), Code::InvalidArgument, "{status}"),
                }
                self.retry_count.set(self.retry_count.get() + 1);
                sleep(Duration::from_millis(5)).await;
            };
            if let Operation::Read((revision, _)) = operation {
                known_revision = revision;
            }
            let event = Event { start_tick, end_tick: self.next_tick(), operation };
            self.histories.borrow_mut().entry(key).or_default().push(event);
        }
    }

    /// `targets` lists the replicas' addresses, which stay the same across restarts.
    async fn run_and_check(&self, targets: &str, faults: impl Future<Output = Vec<StoreProcess>>) {
        let store = Store::new(targets).unwrap();
        let mut watch = store.watch(watch_request("")).await.unwrap();
        let faults = async {
            let running = faults.await;
            self.wait_for_progress().await;
            self.is_finished.set(true);
            running
        };
        let clients = async {
            join_all((0..CLIENT_COUNT).map(|_| self.run_client())).await;
            store.put("end", "").await.unwrap();
        };
        let watcher = async {
            let mut events = Vec::<raincheck_proto::store::Event>::new();
            while events.pop_if(|event| event.key == "end").is_none() {
                events.extend(read_events(&mut watch, 1).await);
            }
            events
        };
        let (_running, (), watched) = tokio::join!(faults, clients, watcher);
        let histories = self.histories.take();
        assert_watched_every_change(
            &watched,
            histories.values().flatten().map(|event| event.operation),
        );
        println!("{} operations, {} retries", self.clock.get() / 2, self.retry_count.get());
        assert!(self.retry_count.get() > 0, "no fault affected a call");
        for events in histories.values() {
            assert!(is_linearizable(events), "{events:#?}");
        }
        let mutated = histories.values().find_map(|events| inject_stale_read(events));
        assert!(!is_linearizable(&mutated.expect("no read followed two writes")));
    }
}

fn assert_watched_every_change(
    watched: &[raincheck_proto::store::Event],
    operations: impl Iterator<Item = Operation>,
) {
    let mut written_states = Vec::new();
    let mut delete_count = 0;
    for operation in operations {
        written_states.extend(get_new_state(operation));
        delete_count += usize::from(matches!(operation, Operation::Delete { existed: true }));
    }
    written_states.sort_unstable();
    let puts = watched.iter().filter(|event| event.kind() == EventKind::Put);
    assert_eq!(
        puts.map(|event| (event.revision, parse_number(&event.value))).collect::<Vec<_>>(),
        written_states
    );
    assert_eq!(watched.len(), written_states.len() + delete_count);
    assert!(watched.is_sorted_by(|earlier, later| earlier.revision < later.revision));
}

fn get_new_state(operation: Operation) -> Option<State> {
    match operation {
        Operation::Put { new_state, .. }
        | Operation::Increment { new_state }
        | Operation::Swap { new_state, .. } => Some(new_state),
        Operation::Lock { new_state } => new_state,
        _ => None,
    }
}

fn parse_number(value: &[u8]) -> i64 {
    str::from_utf8(value).unwrap().parse().unwrap()
}

fn get_state(entry: Option<&Entry>) -> State {
    entry.map_or((0, 0), |entry| (entry.revision, parse_number(&entry.value)))
}

fn get_read_state(result: &WriteResult) -> State {
    let Some(write_result::Kind::Get(response)) = &result.kind else { panic!("{result:?}") };
    get_state(response.entry.as_ref())
}

async fn attempt_operation(
    mut client: StoreServiceClient<Channel>,
    key: &str,
    id: usize,
    choice: u8,
    known_revision: u64,
) -> Result<Operation, Status> {
    let number = id as i64 * 1000;
    let id = &id.to_string();
    Ok(match choice {
        0..4 => match client.get(GetRequest { key: key.into() }).await {
            Err(status) if status.code() == Code::NotFound => Operation::Read((0, 0)),
            response => Operation::Read(get_state(response?.get_ref().entry.as_ref())),
        },
        4..7 => {
            let if_revision = (choice > 4).then_some(known_revision);
            match client
                .put(with_idempotency_key(
                    id,
                    PutRequest { if_revision, ..put(key, number.to_string()) },
                ))
                .await
            {
                Ok(put) => {
                    Operation::Put { if_revision, new_state: (put.get_ref().revision, number) }
                }
                Err(status) => {
                    let actual_revision = current_revision(&status).ok_or(status)?;
                    Operation::FailedPut { if_revision: known_revision, actual_revision }
                }
            }
        }
        7..=8 => {
            let sum =
                client.increment(with_idempotency_key(id, increment(key, 1))).await?.into_inner();
            Operation::Increment { new_state: (sum.revision, sum.value) }
        }
        10 => Operation::Read(get_state(
            client.list(list_request(key)).await?.get_ref().entries.first(),
        )),
        11 => Operation::Read(get_read_state(
            &client.commit(commit([get(key)])).await?.get_ref().results[0],
        )),
        12 => {
            let request = WatchRequest { snapshot: true, ..watch_request(key) };
            let snapshot = client.watch(request).await?.into_inner().message().await?;
            Operation::Read(get_state(snapshot.ok_or(Status::unavailable(""))?.entries.first()))
        }
        13 => {
            let request = commit([get(key), Kind::Put(put(key, number.to_string()))]);
            let results =
                client.commit(with_idempotency_key(id, request)).await?.into_inner().results;
            Operation::Swap {
                old_state: get_read_state(&results[0]),
                new_state: (get_last_revision(&results), number),
            }
        }
        14 => {
            let response =
                client.delete_prefix(with_idempotency_key(id, delete_prefix(key))).await?;
            Operation::Delete { existed: response.get_ref().deleted_count == 1 }
        }
        15 => {
            let renewals =
                vec![Renewal { if_revision: Some(known_revision), ..renewal(key, HOUR_MILLIS) }];
            let response =
                client.renew(with_idempotency_key(id, RenewRequest { renewals })).await?;
            Operation::Renew {
                if_revision: known_revision,
                is_renewed: response.get_ref().results[0].renewed,
            }
        }
        16 => {
            let value = number.to_string().into();
            let request =
                LockRequest { key: key.into(), value, ttl_millis: HOUR_MILLIS, max_wait_millis: 5 };
            let response = client.lock(with_idempotency_key(id, request)).await?.into_inner();
            Operation::Lock { new_state: response.acquired.then_some((response.revision, number)) }
        }
        _ => {
            let request =
                with_idempotency_key(id, DeleteRequest { key: key.into(), if_revision: None });
            Operation::Delete { existed: client.delete(request).await?.get_ref().existed }
        }
    })
}

/// Makes one read return a value that was overwritten before the read began.
fn inject_stale_read(events: &[Event]) -> Option<Vec<Event>> {
    let get_written_state = |event: &Event| get_new_state(event.operation);
    let old = events.iter().find(|event| get_written_state(event).is_some())?;
    let new = events
        .iter()
        .find(|event| event.start_tick > old.end_tick && get_written_state(event).is_some())?;
    let read = events.iter().position(|event| {
        event.start_tick > new.end_tick && matches!(event.operation, Operation::Read(_))
    })?;
    let mut mutated = events.to_vec();
    mutated[read].operation = Operation::Read(get_written_state(old)?);
    Some(mutated)
}

#[tokio::test]
async fn histories_on_fjall_are_linearizable_through_kills() {
    let storage = Storage::embedded();
    let recorder = HistoryRecorder::default();
    // Uses a Unix socket: clients keep reconnecting to a killed store, whose port another test
    // might bind.
    let address = format!("--listen=unix:{}/socket", storage.directory.path().display());
    let start = async || {
        recorder
            .register_replica(0, StoreProcess::spawn(storage.create_command().arg(&address)).await)
    };
    let mut process = start().await;
    let target = process.address.clone();
    let kills = async {
        for _ in 0..5 {
            recorder.wait_for_progress().await;
            process.kill().await;
            process = start().await;
        }
        vec![process]
    };
    recorder.run_and_check(&target, kills).await;
}

#[tokio::test]
#[ignore = "needs PostgreSQL, and restarts it"]
async fn histories_on_two_replicas_are_linearizable_through_kills_restarts_and_disconnects() {
    let restart = std::env::var("RAINCHECK_TEST_POSTGRES_RESTART").expect("a restart command");
    let storage = Storage::postgres().await;
    let recorder = HistoryRecorder::default();
    let proxies = [FaultProxy::start(&storage).await, FaultProxy::start(&storage).await];
    let get_address = |index| format!("unix:{}/socket-{index}", storage.directory.path().display());
    let start = async |index: usize| {
        let mut command = proxies[index].create_replica_command();
        recorder.register_replica(
            index,
            StoreProcess::spawn(command.args(["--listen", &get_address(index)])).await,
        )
    };
    let mut replicas = vec![start(0).await, start(1).await];
    let faults = async {
        for index in [0, 1, 0, 1] {
            recorder.wait_for_progress().await;
            replicas.remove(index).kill().await;
            recorder.wait_for_progress().await;
            replicas.insert(index, start(index).await);
            for mode in [ProxyMode::Disconnect, ProxyMode::DropCommitResponse, ProxyMode::Blackhole]
            {
                recorder.wait_for_progress().await;
                proxies[index].set_mode(mode);
                sleep(Duration::from_millis(300)).await;
                proxies[index].set_mode(ProxyMode::Forward);
            }
            recorder.wait_for_progress().await;
            assert!(Command::new("sh").args(["-c", &restart]).status().await.unwrap().success());
        }
        replicas
    };
    recorder.run_and_check(&[0, 1].map(get_address).join(","), faults).await;
}
