//! What clients observe while the disk is slow or failing.

use std::{sync::mpsc, time::Duration};

use futures_util::future::join_all;
use parking_lot::Mutex;
use raincheck::{Handlers, Limits, Server};
use raincheck_client::StatusExt;
use raincheck_proto::store::*;
use raincheck_store::{
    Settings,
    engine::{
        ChangeFeed, Embedded, Engine, EngineError, ExpiredKeys, Lookup, Page, Range, ReadResults,
        ReadSet, Snapshot, SnapshotId, WriteSet,
    },
};
use tokio::{
    sync::mpsc::{UnboundedReceiver, UnboundedSender, unbounded_channel},
    task::JoinHandle,
    time::sleep,
};
use tonic::{Code, Request, Status};

use crate::fixture::*;

/// Long enough for a prematurely released response to arrive.
const SETTLE_DELAY: Duration = Duration::from_millis(100);

/// Blocks each evaluated batch until the test supplies the result of its sync.
struct FakeDisk {
    engine: Embedded,
    sync_started: UnboundedSender<usize>,
    sync_results: Mutex<mpsc::Receiver<Result<(), EngineError>>>,
}

/// Controls a [`FakeDisk`]. Dropping it lets every sync succeed.
struct SyncController {
    sync_started: UnboundedReceiver<usize>,
    sync_results: mpsc::Sender<Result<(), EngineError>>,
}

#[tonic::async_trait]
impl Engine for FakeDisk {
    fn subscribe_changes(&self, feed: ChangeFeed) {
        self.engine.subscribe_changes(feed);
    }

    async fn revision(&self) -> Result<u64, EngineError> {
        self.engine.revision().await
    }

    async fn get(&self, key: &str) -> Result<Lookup, EngineError> {
        self.engine.get(key).await
    }

    async fn scan(&self, range: &Range) -> Result<Page, EngineError> {
        self.engine.scan(range).await
    }

    async fn scan_at(
        &self,
        range: &Range,
        snapshot: SnapshotId,
    ) -> Result<Option<Page>, EngineError> {
        self.engine.scan_at(range, snapshot).await
    }

    async fn count(&self, prefix: &str) -> Result<u64, EngineError> {
        self.engine.count(prefix).await
    }

    async fn snapshot(&self, range: Range) -> Result<Box<dyn Snapshot>, EngineError> {
        self.engine.snapshot(range).await
    }

    fn transact(
        &self,
        read_set: &ReadSet<'_>,
        decide: &mut dyn FnMut(ReadResults) -> WriteSet,
    ) -> Result<WriteSet, EngineError> {
        let mut sync_result = Ok(());
        let changes = self.engine.transact(read_set, &mut |read_results| {
            let empty_write_set =
                WriteSet { revision: read_results.revision, ..WriteSet::default() };
            let changes = decide(read_results);
            let _ = self.sync_started.send(changes.entries.len());
            sync_result = self.sync_results.lock().recv().unwrap_or(Ok(()));
            if sync_result.is_ok() { changes } else { empty_write_set }
        });
        sync_result.and(changes)
    }

    fn run_maintenance(&self) -> Result<ExpiredKeys, EngineError> {
        self.engine.run_maintenance()
    }
}

impl SyncController {
    /// Waits for the next sync to begin, and returns how many keys it changes.
    async fn wait_for_sync(&mut self) -> usize {
        with_timeout(self.sync_started.recv()).await.unwrap()
    }

    fn finish_sync(&self, sync_result: Result<(), EngineError>) {
        self.sync_results.send(sync_result).unwrap();
    }
}

/// Starts a store with one handler thread, blocked in the sync of a put of "first".
async fn start_stalled_store(
    limits: Limits,
) -> (Fixture, SyncController, JoinHandle<Result<(), Status>>) {
    let (sync_started, started_receiver) = unbounded_channel();
    let (sync_results, receiver) = mpsc::channel();
    let disk = |engine| FakeDisk { engine, sync_started, sync_results: Mutex::new(receiver) };
    let server = Server::builder().limits(limits).handlers(Handlers::Fixed(1));
    let fixture = Fixture::start_with(server, Settings::default(), disk).await;
    let mut syncs = SyncController { sync_started: started_receiver, sync_results };
    let mut client = fixture.raw_client();
    let first = tokio::spawn(async move { client.put(put("first", "")).await.map(drop) });
    assert_eq!(syncs.wait_for_sync().await, 1);
    (fixture, syncs, first)
}

/// Starts `call`, and returns once its write is in the committer's queue.
async fn enqueue_write<T>(
    fixture: &Fixture,
    call: impl Future<Output = Result<T, Status>> + Send + 'static,
) -> JoinHandle<Result<(), Status>> {
    let before = fixture.control.stats().in_flight;
    let call = tokio::spawn(async { call.await.map(drop) });
    wait_until(async || fixture.control.stats().in_flight > before).await;
    // The single handler thread runs calls in order, so after this List it has run `call`.
    fixture.raw_client().list(ListRequest::default()).await.unwrap();
    wait_until(async || fixture.control.stats().in_flight == before + 1).await;
    call
}

macro_rules! enqueue_write {
    ($fixture:expr, $method:ident, $request:expr) => {{
        let mut client = $fixture.raw_client();
        let request = $request;
        enqueue_write(&$fixture, async move { client.$method(request).await }).await
    }};
}

/// The idempotency record of each may hold 4 MiB of values, which a retry reads and decodes.
#[tokio::test]
async fn batch_limits_the_commits_that_may_replay_large_reads() {
    const COMMIT_COUNT: usize = 80;
    let (fixture, mut syncs, _first) = start_stalled_store(Limits::default()).await;
    let mut calls = Vec::new();
    for key in (0..COMMIT_COUNT).map(|index| index.to_string()) {
        let writes = [get("a"), get("b"), get("c"), get("d"), write::Kind::Put(put(&key, ""))];
        calls.push(enqueue_write!(fixture, commit, with_idempotency_key(&key, commit(writes))));
    }
    syncs.finish_sync(Ok(()));
    let batch_size = syncs.wait_for_sync().await;
    assert!(batch_size * 4 <= 256, "{batch_size} commits could replay over 256 MiB");
    drop(syncs);
    join_all(calls).await.into_iter().for_each(|result| result.unwrap().unwrap());
}

#[tokio::test]
async fn write_is_invisible_until_synced() {
    let (fixture, mut syncs, first) = start_stalled_store(Limits::default()).await;
    let lock_request =
        || with_idempotency_key("k", PutRequest { if_revision: Some(0), ..put("lock", "mine") });
    let delete = || DeleteRequest { key: "first".into(), if_revision: None };
    let batch = [
        enqueue_write!(fixture, put, lock_request()),
        enqueue_write!(fixture, put, lock_request()),
        enqueue_write!(fixture, put, lock_request().into_inner()),
        enqueue_write!(fixture, delete, delete()),
        enqueue_write!(fixture, delete, delete()),
    ];
    assert!(!first.is_finished());
    syncs.finish_sync(Ok(()));
    first.await.unwrap().unwrap();
    assert_eq!(syncs.wait_for_sync().await, 2, "all queued writes share one sync");

    let wait = WaitRequest { key: "lock".into(), max_wait_millis: 100, ..WaitRequest::default() };
    assert!(!fixture.store.wait(wait).await.unwrap().changed);
    assert_eq!(fixture.get_text("lock").await, None);
    let page = fixture.store.list(ListRequest::default()).await.unwrap();
    assert!(matches!(&page.entries[..], [only] if only.revision == page.revision));
    // This includes the duplicate, the failed condition and the delete of an absent key.
    assert!(!batch.iter().any(JoinHandle::is_finished));

    syncs.finish_sync(Ok(()));
    let codes = join_all(batch)
        .await
        .into_iter()
        .map(|result| result.unwrap().err().map(|status| status.code()));
    assert!(codes.eq([None, None, Some(Code::FailedPrecondition), None, None]));
}

#[tokio::test]
async fn failed_sync_blocks_later_writes_and_stops_server() {
    let (fixture, mut syncs, _) = start_stalled_store(Limits::default()).await;
    let without_key = enqueue_write!(fixture, put, put("a", ""));
    let with_key = enqueue_write!(fixture, put, with_idempotency_key("k", put("b", "")));
    syncs.finish_sync(Ok(()));
    syncs.wait_for_sync().await;
    // `enqueue_write` counts calls, so the first put must have completed before it starts.
    wait_until(async || fixture.control.stats().in_flight == 2).await;
    let later = enqueue_write!(fixture, put, put("c", ""));
    assert!(fixture.control.is_serving());
    syncs.finish_sync(Err(EngineError::Write("No space left on device".into())));
    drop(syncs);

    assert_eq!(without_key.await.unwrap().unwrap_err().code(), Code::Unknown);
    assert_eq!(with_key.await.unwrap().unwrap_err().code(), Code::Unavailable);
    let later = later.await.unwrap().unwrap_err();
    assert_eq!(later.code(), Code::Unavailable);
    assert!(later.message().ends_with("No space left on device"));
    fixture.control.set_serving(true);
    assert!(!fixture.control.is_serving());
    let error = with_timeout(fixture.server).await.unwrap().unwrap_err();
    assert!(error.to_string().ends_with("No space left on device"));
}

#[tokio::test]
async fn retry_after_transient_failure_is_applied() {
    let (fixture, syncs, _) = start_stalled_store(Limits::default()).await;
    let failed = enqueue_write!(fixture, increment, with_idempotency_key("k", increment("n", 1)));
    syncs.finish_sync(Ok(()));
    syncs.finish_sync(Err(EngineError::Read("Too many open files".into())));
    drop(syncs);
    assert_eq!(failed.await.unwrap().unwrap_err().code(), Code::Unavailable);
    fixture.raw_client().increment(with_idempotency_key("k", increment("n", 1))).await.unwrap();
    assert_eq!(fixture.get_text("n").await.unwrap(), "1");
}

#[tokio::test]
async fn timed_out_writes_hold_capacity_and_are_not_applied() {
    let (fixture, syncs, _) =
        start_stalled_store(Limits { max_in_flight: 5, ..Limits::default() }).await;
    wait_until(async || {
        let mut request = Request::new(put("late", ""));
        request.set_timeout(SETTLE_DELAY);
        let status = fixture.raw_client().put(request).await.unwrap_err();
        status.metadata().contains_key("raincheck-refused")
            && status.never_ran()
            && fixture.control.stats().in_flight == 5
    })
    .await;
    sleep(SETTLE_DELAY).await;
    assert_eq!(fixture.control.stats().in_flight, 5);

    drop(syncs);
    wait_until(async || fixture.control.stats().in_flight == 0).await;
    assert_eq!(fixture.get_text("late").await, None);
}

#[tokio::test]
async fn queued_write_bytes_are_limited() {
    let (fixture, _syncs, _) = start_stalled_store(Limits::default()).await;
    let large = put("large", vec![0; 1 << 20]);
    let mut calls = Vec::new();
    for _ in 0..128 {
        let mut client = fixture.raw_client();
        let large = large.clone();
        calls.push(tokio::spawn(async move { client.put(large).await }));
    }
    let (refused, _, waiting) = futures_util::future::select_all(calls).await;
    let refused = refused.unwrap().unwrap_err();
    assert_eq!(refused.message(), r#"overloaded: the queue of the batcher "rc-committer" is full"#);
    assert!(refused.metadata().contains_key("grpc-retry-pushback-ms"));
    waiting.iter().for_each(JoinHandle::abort);
}

#[tokio::test]
async fn non_reading_client_does_not_block_commits() {
    let fixture = Fixture::start().await;
    let socket = tokio::net::TcpStream::connect(&fixture.address).await.unwrap();
    let (mut sender, connection) = h2::client::Builder::new()
        .initial_window_size(0)
        .handshake::<_, bytes::Bytes>(socket)
        .await
        .unwrap();
    tokio::spawn(connection);
    let message = prost::Message::encode_to_vec(&increment("n", 1));
    let body = [&[0, 0, 0, 0, message.len() as u8][..], &message].concat();
    let uri = format!("http://{}/raincheck.store.v1.StoreService/Increment", fixture.address);
    let mut unread = Vec::new();
    for sent in 1..=50 {
        let request = http::Request::post(&uri).header("content-type", "application/grpc");
        let (response, mut stream) = sender.send_request(request.body(()).unwrap(), false).unwrap();
        stream.send_data(body.clone().into(), true).unwrap();
        unread.push(response);
        wait_until(async || fixture.get_text("n").await == Some(sent.to_string())).await;
    }
    assert_eq!(fixture.store.increment("n", 1).await.unwrap().value, 51);
}
