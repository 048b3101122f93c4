//! The connection pool, and the database's outage state.
//!
//! A connection is reused only after its operation has succeeded. Otherwise it is closed, which
//! also rolls back any open transaction.

use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::Duration,
};

use parking_lot::Mutex;
use tokio::{runtime::Handle, sync::watch};

use super::{
    connection::{Connection, with_timeout},
    connector::Connector,
    error::task_stopped_error,
};
use crate::engine_api::EngineError;

/// Exceeds a transaction's `lock_timeout`, so that the database reports that error first.
const OPERATION_TIMEOUT: Duration = Duration::from_secs(15);

/// The pool has no size limit; its users limit their own concurrency. Its methods must run inside
/// `runtime`.
pub(super) struct Pool {
    connector: Connector,
    pub(super) runtime: Handle,
    idle: Mutex<Vec<Connection>>,
    /// The URL of the newest connection. Connections with a different URL are not reused.
    url: Mutex<Arc<str>>,
    has_connect_failed: AtomicBool,
    /// The cause of the current outage, if there is one.
    outage: watch::Sender<Option<EngineError>>,
}

impl Pool {
    pub(super) fn new(connector: Connector, runtime: Handle) -> Self {
        Self {
            connector,
            runtime,
            idle: Mutex::default(),
            url: Mutex::default(),
            has_connect_failed: AtomicBool::new(false),
            outage: watch::Sender::default(),
        }
    }

    pub(super) async fn connect(&self) -> Result<Connection, EngineError> {
        let connected = self.connector.connect().await;
        self.has_connect_failed.store(connected.is_err(), Relaxed);
        connected.inspect(|connection| self.url.lock().clone_from(&connection.url))
    }

    /// Whether `connection` is no longer a valid health probe: the URL has changed, or new
    /// connections fail, for example after a password change.
    pub(super) fn is_outdated(&self, connection: &Connection) -> bool {
        self.has_connect_failed.load(Relaxed)
            || self.connector.read_url().is_ok_and(|url| url != connection.url)
    }

    pub(super) async fn acquire_connection(&self) -> Result<Connection, EngineError> {
        let is_usable = |idle: &Connection| !idle.is_closed() && idle.url == *self.url.lock();
        match std::iter::from_fn(|| self.idle.lock().pop()).find(is_usable) {
            Some(connection) => Ok(connection),
            None => self.connect().await,
        }
    }

    pub(super) fn release_connection(&self, connection: Connection) {
        self.idle.lock().push(connection);
    }

    pub(super) fn close_idle(&self) {
        self.idle.lock().clear();
    }

    /// Runs `operation` on a pooled connection, under [`run_with_timeout`](Self::run_with_timeout).
    pub(super) async fn with_connection<T>(
        &self,
        operation: impl AsyncFnOnce(&Connection) -> Result<T, EngineError>,
    ) -> Result<T, EngineError> {
        self.run_with_timeout(async {
            let connection = self.acquire_connection().await?;
            let output = operation(&connection).await?;
            self.release_connection(connection);
            Ok(output)
        })
        .await
    }

    /// Cancels `operation` after [`OPERATION_TIMEOUT`], or immediately during an outage.
    pub(super) async fn run_with_timeout<T>(
        &self,
        operation: impl Future<Output = Result<T, EngineError>>,
    ) -> Result<T, EngineError> {
        let mut outage = self.outage.subscribe();
        let outage_error = async { outage.wait_for(Option::is_some).await.ok()?.clone() };
        tokio::select! {
            biased;
            Some(error) = outage_error => Err(error),
            result = with_timeout(OPERATION_TIMEOUT, operation) => result,
        }
    }

    /// Begins an outage, or ends it if `cause` is `None`. Returns whether availability changed.
    pub(super) fn set_outage(&self, cause: Option<EngineError>) -> bool {
        let is_unavailable = cause.is_some();
        if is_unavailable {
            self.close_idle();
        }
        let was_unavailable = self.outage.borrow().is_some();
        if is_unavailable || was_unavailable {
            self.outage.send_replace(cause);
        }
        is_unavailable != was_unavailable
    }
}

/// Runs `operation` to completion even if this future is dropped, since cancelling it would close
/// its connection.
pub(super) async fn run_detached<T: Send + 'static>(
    pool: &Arc<Pool>,
    operation: impl Future<Output = Result<T, EngineError>> + Send + 'static,
) -> Result<T, EngineError> {
    let task_pool = pool.clone();
    pool.runtime
        .spawn(async move { task_pool.run_with_timeout(operation).await })
        .await
        .map_err(task_stopped_error)?
}
