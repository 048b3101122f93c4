//! An in-process store, and constructors for its requests.

use std::time::Duration;

use bytes::Bytes;
use raincheck::{Control, Server};
use raincheck_client::{
    Channel,
    store::{Store, Update, Watch},
};
use raincheck_proto::store::{store_service_client::StoreServiceClient, write::Kind, *};
use raincheck_store::{
    Settings,
    engine::{Embedded, Engine},
};
use tempfile::TempDir;
use tokio::{
    net::TcpListener,
    task::JoinHandle,
    time::{sleep, timeout},
};
use tokio_stream::{StreamExt, wrappers::TcpListenerStream};
use tonic::Request;

use crate::storage::Storage;

pub(crate) struct Fixture {
    pub(crate) store: Store,
    pub(crate) address: String,
    pub(crate) control: Control,
    pub(crate) directory: TempDir,
    pub(crate) server: JoinHandle<Result<(), raincheck::Error>>,
    channel: Channel,
}

impl Fixture {
    pub(crate) async fn start() -> Self {
        Self::start_on(Server::builder()).await
    }

    pub(crate) async fn start_on(server: Server) -> Self {
        let storage = Storage::new().await;
        Self::serve(storage.add_to(server, Settings::default()), storage.directory).await
    }

    /// Always uses the embedded engine, which `wrap` can replace with a mock.
    pub(crate) async fn start_with<E: Engine>(
        server: Server,
        settings: Settings,
        wrap: impl FnOnce(Embedded) -> E,
    ) -> Self {
        let directory = tempfile::tempdir().unwrap();
        let engine = wrap(Embedded::open(&directory).unwrap());
        Self::serve(raincheck_store::add_to(server, engine, settings).unwrap(), directory).await
    }

    async fn serve(server: Server, directory: TempDir) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let address = listener.local_addr().unwrap().to_string();
        let control = server.control();
        let incoming = TcpListenerStream::new(listener);
        let server =
            tokio::spawn(server.serve_with_incoming_shutdown(incoming, std::future::pending()));
        let channel = Channel::builder(&address).attempt_limit(1).build().unwrap();
        Self { store: Store::new(&address).unwrap(), address, control, directory, server, channel }
    }

    /// A client that adds no idempotency key and does not retry.
    pub(crate) fn raw_client(&self) -> StoreServiceClient<Channel> {
        StoreServiceClient::new(self.channel.clone())
    }

    pub(crate) async fn get_text(&self, key: &str) -> Option<String> {
        let entry = self.store.get(key).await.unwrap()?;
        Some(String::from_utf8(entry.value.into()).unwrap())
    }
}

pub(crate) fn put(key: &str, value: impl Into<Bytes>) -> PutRequest {
    PutRequest { key: key.into(), value: value.into(), ..PutRequest::default() }
}

pub(crate) fn increment(key: &str, delta: i64) -> IncrementRequest {
    IncrementRequest { key: key.into(), delta, ..IncrementRequest::default() }
}

pub(crate) fn commit(writes: impl IntoIterator<Item = Kind>) -> CommitRequest {
    CommitRequest { writes: writes.into_iter().map(|kind| Write { kind: Some(kind) }).collect() }
}

pub(crate) fn get(key: &str) -> Kind {
    Kind::Get(GetRequest { key: key.into() })
}

pub(crate) fn delete_prefix(prefix: &str) -> DeletePrefixRequest {
    DeletePrefixRequest { prefix: prefix.into() }
}

pub(crate) fn renewal(key: &str, ttl_millis: u64) -> Renewal {
    Renewal { key: key.into(), if_revision: None, ttl_millis }
}

pub(crate) fn watch_request(prefix: &str) -> WatchRequest {
    WatchRequest { key: prefix.into(), prefix: true, ..WatchRequest::default() }
}

/// Returns `length` bytes that do not compress.
pub(crate) fn create_random_value(length: usize) -> Bytes {
    let mut value = vec![0; length];
    fastrand::fill(&mut value);
    value.into()
}

/// Reads `count` events from `watch`.
pub(crate) async fn read_events(watch: &mut Watch, count: usize) -> Vec<Event> {
    let mut events = Vec::new();
    while events.len() < count {
        match with_timeout(watch.next_update()).await.unwrap() {
            Update::Events(next_events) => events.extend(next_events),
            snapshot => panic!("expected events, but got {snapshot:?}"),
        }
    }
    events
}

pub(crate) fn list_request(prefix: &str) -> ListRequest {
    ListRequest { prefix: prefix.into(), ..ListRequest::default() }
}

pub(crate) fn export_request(prefix: &str) -> ExportRequest {
    ExportRequest { prefix: prefix.into(), ..ExportRequest::default() }
}

pub(crate) async fn export(
    mut client: StoreServiceClient<Channel>,
    prefix: &str,
) -> Vec<ExportResponse> {
    let stream = client.export(export_request(prefix)).await.unwrap();
    stream.into_inner().map(Result::unwrap).collect().await
}

/// The revision of a Commit's last write.
pub(crate) fn get_last_revision(results: &[WriteResult]) -> u64 {
    match results.last().and_then(|result| result.kind.as_ref()) {
        Some(write_result::Kind::Put(put)) => put.revision,
        Some(write_result::Kind::Increment(increment)) => increment.revision,
        other => panic!("expected a put or an increment, but got {other:?}"),
    }
}

pub(crate) fn with_header<M>(name: &'static str, value: &str, message: M) -> Request<M> {
    let mut request = Request::new(message);
    request.metadata_mut().insert(name, value.parse().unwrap());
    request
}

pub(crate) fn with_idempotency_key<M>(key: &str, message: M) -> Request<M> {
    with_header("idempotency-key", key, message)
}

/// Polls `condition` until it is true. The timeout is long enough for a slow machine.
pub(crate) async fn wait_until(mut condition: impl AsyncFnMut() -> bool) {
    let poll = async {
        while !condition().await {
            sleep(Duration::from_millis(2)).await;
        }
    };
    with_timeout(poll).await;
}

/// Awaits `future`, and fails the test instead of hanging.
pub(crate) async fn with_timeout<T>(future: impl Future<Output = T>) -> T {
    timeout(Duration::from_secs(60), future).await.expect("timed out after 60 s")
}
