//! The PostgreSQL engine, which any number of replicas can share.
//!
//! No session state outlives a transaction, not even a prepared statement, so the engine works
//! through a connection pooler in transaction mode.

mod change_poller;
mod connection;
pub(crate) mod connection_url;
mod connector;
mod continuity;
mod error;
mod head;
mod hosts;
mod pages;
mod password_file;
mod pool;
mod reads;
mod row;
mod schema;
mod writes;

use std::{io::Read, sync::Arc, thread, time::Duration};

use futures_util::future::BoxFuture;
use parking_lot::Mutex;
use tokio::{
    runtime::Runtime,
    sync::{Semaphore, mpsc, oneshot},
    time::Instant,
};

pub use self::connector::UrlSource;
use self::{
    change_poller::ChangePoller,
    connection::{Connection, Schema, with_timeout},
    connector::{Connector, read_hosts},
    continuity::Continuity,
    error::task_stopped_error,
    head::Head,
    pool::{Pool, run_detached},
    reads::SnapshotTransaction,
};
use crate::{
    backup::{RestoreError, Restored},
    clock::{StoreClock, compute_revision_floor},
    engine_api::{
        ChangeFeed, Engine, EngineError, ExpiredKeys, Lookup, Page, Range, ReadPoint, ReadResults,
        ReadSet, Snapshot, SnapshotId, WriteSet,
    },
};

/// The number of connections that Get, List and Wait may use concurrently.
const MAX_READ_CONNECTIONS: usize = 4;

const MAX_QUEUED_GETS: usize = 1024;

/// The timeout for connecting and migrating at startup.
const START_TIMEOUT: Duration = Duration::from_secs(15);

/// An engine that keeps its data in a PostgreSQL database.
pub struct Postgres {
    pool: Arc<Pool>,
    gets: mpsc::Sender<reads::GetJob>,
    read_permits: Arc<Semaphore>,
    /// A count may take seconds, so it has a separate permit from `read_permits`.
    count_permit: Arc<Semaphore>,
    /// The revision from which the poller loads the change log.
    history_start_revision: u64,
    clock: Arc<StoreClock>,
    continuity: Arc<Mutex<Continuity>>,
    /// The transaction between `lock` and `transact`.
    open_transaction: Mutex<Option<(Connection, Head)>>,
    _runtime: BackgroundRuntime,
}

/// Which database and schema a store uses.
#[derive(Clone)]
pub struct PostgresOptions {
    /// The database URL, in libpq's format. libpq's `PG*` variables supply omitted parameters.
    pub url: UrlSource,
    /// The schema of the store's tables, created if it is missing. By default `search_path`
    /// applies.
    pub schema: Option<String>,
}

/// Why a database cannot be used.
#[derive(Debug, thiserror::Error)]
#[error("cannot use the PostgreSQL database: {0}")]
pub struct ConnectError(String);

/// A runtime that can be dropped inside another runtime, since its shutdown does not block.
struct BackgroundRuntime(Option<Runtime>);

impl Drop for BackgroundRuntime {
    fn drop(&mut self) {
        self.0.take().into_iter().for_each(Runtime::shutdown_background);
    }
}

impl Postgres {
    /// Connects to the database at `url`, and creates or migrates the store's tables. It blocks.
    pub fn connect(url: &str) -> Result<Self, ConnectError> {
        Self::connect_with(PostgresOptions { url: UrlSource::Text(url.into()), schema: None })
    }

    /// Like [`connect`](Self::connect), with more options.
    pub fn connect_with(options: PostgresOptions) -> Result<Self, ConnectError> {
        let schema = Schema::new(options.schema.as_deref()).map_err(ConnectError)?;
        let connector = Connector::new(options.url, schema);
        let hosts = connector.read_url().and_then(|url| read_hosts(&url));
        let hosts = hosts.map_err(|error| ConnectError(error.into_cause()))?;
        if hosts.iter().any(|host| host.tls.skip_verify && !host.is_local()) {
            tracing::warn!("the database's identity is not checked; use sslmode=verify-full");
        }
        let needs_search_path = options.schema.is_none()
            && hosts[0].driver.get_options().is_some_and(|options| options.contains("search_path"));
        let mut runtime = tokio::runtime::Builder::new_multi_thread();
        let runtime = runtime.worker_threads(1).thread_name("rc-postgres").enable_all().build();
        let runtime = runtime.map_err(|error| ConnectError(error.to_string()))?;
        let pool = Arc::new(Pool::new(connector, runtime.handle().clone()));
        let runtime = BackgroundRuntime(Some(runtime));

        let start_deadline = Instant::now() + START_TIMEOUT;
        let migrated = block_on(
            &pool,
            with_timeout(START_TIMEOUT, async {
                let connection = pool.connect().await?;
                if needs_search_path {
                    schema::check_search_path(&connection).await?;
                }
                let head = schema::migrate(&connection, start_deadline).await?;
                let clock = StoreClock::new(head.checkpoint.extrapolate(head.wall_millis));
                let start_revision = change_poller::read_start_revision(&connection).await?;
                pool.release_connection(connection);
                Ok((start_revision, Arc::new(clock)))
            }),
        );
        let (history_start_revision, clock) =
            migrated.map_err(|error| ConnectError(error.into_cause()))?;
        let read_permits = Arc::new(Semaphore::new(MAX_READ_CONNECTIONS));
        let count_permit = Arc::new(Semaphore::new(1));
        let (gets, get_receiver) = mpsc::channel(MAX_QUEUED_GETS);
        pool.runtime.spawn(reads::serve_gets(
            pool.clone(),
            clock.clone(),
            read_permits.clone(),
            get_receiver,
        ));
        Ok(Self {
            pool,
            gets,
            read_permits,
            count_permit,
            history_start_revision,
            clock,
            continuity: Arc::default(),
            open_transaction: Mutex::default(),
            _runtime: runtime,
        })
    }

    /// Loads `backup` into this store, which must hold no keys. On failure the store is unchanged.
    pub fn restore(self, backup: impl Read + Send) -> Result<Restored, RestoreError> {
        block_on(&self.pool, async {
            writes::restore(&self.pool.acquire_connection().await?, &self.clock, backup).await
        })
    }

    fn get_revision_floor(&self, head: &Head) -> u64 {
        let continuity = self.continuity.lock();
        match continuity.may_be_rewound(head.revision, head.server_start) {
            true => compute_revision_floor(head.wall_millis).max(continuity.highest_revision()),
            false => 0,
        }
    }

    async fn scan_and_retain(
        &self,
        range: &Range,
        snapshot: Option<SnapshotId>,
    ) -> Result<Option<Page>, EngineError> {
        let permit = self.read_permits.clone().acquire_owned().await;
        let range = range.clone();
        let clock = self.clock.clone();
        self.spawn_read(permit, move |connection| {
            Box::pin(
                async move { pages::scan_and_retain(connection, &clock, &range, snapshot).await },
            )
        })
        .await
    }

    /// Runs `query` in a task that holds `permit` until the query ends, even if the call is
    /// cancelled.
    async fn spawn_read<T: Send + 'static>(
        &self,
        permit: impl Send + 'static,
        query: impl FnOnce(&Connection) -> BoxFuture<'_, Result<T, EngineError>> + Send + 'static,
    ) -> Result<T, EngineError> {
        let pool = self.pool.clone();
        let read = async move {
            let _permit = permit;
            pool.with_connection(async |connection| query(connection).await).await
        };
        self.pool.runtime.spawn(read).await.map_err(task_stopped_error)?
    }
}

#[tonic::async_trait]
impl Engine for Postgres {
    fn subscribe_changes(&self, feed: ChangeFeed) {
        feed.skip_to(self.history_start_revision);
        let poller = ChangePoller {
            pool: self.pool.clone(),
            feed,
            clock: self.clock.clone(),
            continuity: self.continuity.clone(),
        };
        self.pool.runtime.spawn(poller.run());
        self.pool
            .runtime
            .spawn(change_poller::run_trim_loop(self.pool.clone(), self.clock.clone()));
    }

    async fn revision(&self) -> Result<u64, EngineError> {
        Ok(self.get("").await?.read_point.revision)
    }

    async fn get(&self, key: &str) -> Result<Lookup, EngineError> {
        let (sender, receiver) = oneshot::channel();
        self.gets.send((key.into(), sender)).await.map_err(task_stopped_error)?;
        receiver.await.map_err(task_stopped_error)?
    }

    async fn scan(&self, range: &Range) -> Result<Page, EngineError> {
        let page = self.scan_and_retain(range, None).await?;
        page.ok_or_else(|| EngineError::Database("raincheck_head has no row".into()))
    }

    async fn scan_at(
        &self,
        range: &Range,
        snapshot: SnapshotId,
    ) -> Result<Option<Page>, EngineError> {
        self.scan_and_retain(range, Some(snapshot)).await
    }

    async fn count(&self, prefix: &str) -> Result<u64, EngineError> {
        let busy_error = |_| EngineError::Read("another count is running".into());
        let permit = self.count_permit.clone().try_acquire_owned().map_err(busy_error)?;
        let prefix = prefix.to_owned();
        self.spawn_read(permit, |connection| {
            Box::pin(async move { reads::count(connection, &prefix).await })
        })
        .await
    }

    async fn snapshot(&self, range: Range) -> Result<Box<dyn Snapshot>, EngineError> {
        let begin = SnapshotTransaction::begin(self.pool.clone(), self.clock.clone(), range);
        Ok(Box::new(run_detached(&self.pool, begin).await?))
    }

    fn lock(&self) -> Result<(), EngineError> {
        self.pool.runtime.block_on(self.pool.run_with_timeout(async {
            let connection = self.pool.acquire_connection().await?;
            let head = writes::lock(&connection, &self.clock).await?;
            *self.open_transaction.lock() = Some((connection, head));
            Ok(())
        }))
    }

    fn transact(
        &self,
        read_set: &ReadSet<'_>,
        decide: &mut dyn FnMut(ReadResults) -> WriteSet,
    ) -> Result<WriteSet, EngineError> {
        let (connection, head) =
            self.open_transaction.lock().take().expect("lock comes before transact");
        let mut is_outcome_unknown = false;
        let committed = self.pool.runtime.block_on(self.pool.run_with_timeout(async {
            let read_point =
                ReadPoint { revision: head.revision, now_millis: self.clock.now_millis() };
            let revision_floor = self.get_revision_floor(&head);
            let changes = decide(
                writes::read(&connection, &self.clock, read_point, revision_floor, read_set)
                    .await?,
            );
            writes::write_and_commit(
                &connection,
                &head,
                &self.clock,
                &changes,
                &mut is_outcome_unknown,
            )
            .await?;
            if changes.revision > head.revision {
                if revision_floor > 0 {
                    tracing::debug!(
                        previous_revision = head.revision,
                        revision = changes.revision,
                        "revisions continue from the clock"
                    );
                }
                self.continuity.lock().record_commit(changes.revision, head.server_start);
            }
            self.pool.release_connection(connection);
            Ok(changes)
        }));
        // A COMMIT without a response is never retried: it may have been executed.
        committed.map_err(|error| {
            if is_outcome_unknown { EngineError::Unconfirmed(error.into_cause()) } else { error }
        })
    }

    fn run_maintenance(&self) -> Result<ExpiredKeys, EngineError> {
        let find_expired = async |connection: &_| {
            reads::find_expired_keys(connection, self.clock.now_millis()).await
        };
        self.pool.runtime.block_on(self.pool.with_connection(find_expired))
    }
}

/// Blocks on `operation` from a new thread, since the current one may be inside another runtime.
fn block_on<T: Send>(pool: &Pool, operation: impl Future<Output = T> + Send) -> T {
    let joined = thread::scope(|scope| scope.spawn(|| pool.runtime.block_on(operation)).join());
    joined.unwrap_or_else(|panic| std::panic::resume_unwind(panic))
}
