//! The pool's background tasks: one for each target, each endpoint and each connection.

use std::{collections::HashMap, io, pin::pin, sync::Arc, time::Duration};

use raincheck_wire::connect::{Address, Backoff, Connection, Connector};
use tokio::{
    sync::Notify,
    task::AbortHandle,
    time::{sleep, timeout},
};
use tracing::debug;

use super::{
    connection::{EndpointId, PooledConnection, drive_connection},
    keepalive::{KeepaliveTimeout, run_keepalive},
    state::{Pool, ResolutionState},
};
use crate::multiplexer::{Driver, Pinger, split_connection};

/// A connection failure triggers an early resolution, but at most once in this interval.
const MIN_REFRESH_INTERVAL: Duration = Duration::from_secs(1);

/// Short enough to reconnect promptly to a server that restarts.
const INITIAL_CONNECT_BACKOFF: Duration = Duration::from_millis(50);

/// Limits how long a recovered server goes unnoticed.
const MAX_CONNECT_BACKOFF: Duration = Duration::from_secs(2);

/// What the tasks of one target share.
struct TargetContext {
    pool: Arc<Pool>,
    connector: Arc<Connector>,
    /// Requests an early resolution.
    refresh_notify: Notify,
}

/// Resolves the target at `target_index` periodically, and keeps one endpoint for each address.
pub(crate) async fn run_resolver(pool: Arc<Pool>, target_index: usize, connector: Connector) {
    let context = Arc::new(TargetContext {
        pool,
        connector: connector.into(),
        refresh_notify: Notify::new(),
    });
    let settings = &context.pool.settings;
    let target = context.connector.target();
    let mut endpoints = HashMap::new();
    loop {
        let resolution = match (settings.resolve)(target.clone()).await {
            Ok(addresses) if !addresses.is_empty() => {
                debug!(%target, address_count = addresses.len(), "name resolved");
                update_endpoints(&context, &mut endpoints, addresses);
                ResolutionState::Resolved
            }
            // Known endpoints stay in the pool, so calls survive a resolver outage.
            Ok(_) => ResolutionState::Failed(format!("{target} has no address")),
            Err(error) => ResolutionState::Failed(format!("cannot resolve {target}: {error}")),
        };
        let has_failed = matches!(resolution, ResolutionState::Failed(_));
        if let ResolutionState::Failed(error) = &resolution {
            debug!(%target, %error, endpoint_count = endpoints.len(), "name resolution failed");
        }
        context.pool.set_resolution(target_index, resolution);

        let min_interval = MIN_REFRESH_INTERVAL.min(settings.refresh_interval);
        sleep(min_interval).await;
        if !has_failed {
            let remaining = settings.refresh_interval - min_interval;
            let _ = timeout(remaining, context.refresh_notify.notified()).await;
        }
    }
}

/// Adds an endpoint for each new address, and then removes those not in `addresses`.
fn update_endpoints(
    context: &Arc<TargetContext>,
    endpoints: &mut HashMap<Address, EndpointGuard>,
    addresses: Vec<Address>,
) {
    let target = context.connector.target();
    let mut previous_endpoints = std::mem::take(endpoints);
    for address in addresses {
        endpoints.entry(address).or_insert_with_key(|address| {
            previous_endpoints.remove(address).unwrap_or_else(|| {
                debug!(%target, %address, "endpoint added");
                EndpointGuard::new(context, address.clone())
            })
        });
    }
    for address in previous_endpoints.keys() {
        debug!(%target, %address, "endpoint removed");
    }
}

/// Keeps an endpoint in the pool. Dropping it removes the endpoint, and lets its calls finish.
struct EndpointGuard {
    pool: Arc<Pool>,
    id: EndpointId,
    task: AbortHandle,
}

impl EndpointGuard {
    fn new(context: &Arc<TargetContext>, address: Address) -> Self {
        let connector_notify = Arc::new(Notify::new());
        let id = context.pool.add_endpoint(connector_notify.clone());
        let task =
            tokio::spawn(maintain_connections(context.clone(), id, address, connector_notify));
        Self { pool: context.pool.clone(), id, task: task.abort_handle() }
    }
}

impl Drop for EndpointGuard {
    fn drop(&mut self) {
        self.task.abort();
        self.pool.remove_endpoint(self.id);
    }
}

/// Opens a connection to `address` whenever the endpoint has no stream capacity.
async fn maintain_connections(
    context: Arc<TargetContext>,
    id: EndpointId,
    address: Address,
    connector_notify: Arc<Notify>,
) {
    let TargetContext { pool, connector, refresh_notify } = &*context;
    let mut backoff = Backoff::new(INITIAL_CONNECT_BACKOFF, MAX_CONNECT_BACKOFF);
    let mut random = fastrand::Rng::new();
    while let Some(status) = pool.endpoint_status(id) {
        if !status.needs_connection {
            connector_notify.notified().await;
            continue;
        }
        let connect = async {
            if status.has_failed {
                refresh_notify.notify_one();
                let delay = backoff.next_delay(&mut random);
                debug!(%address, ?delay, "backing off before reconnecting");
                sleep(delay).await;
            } else {
                backoff.reset();
            }
            debug!(%address, "connecting");
            connector.connect_to(&address).await
        };
        match refresh_while_pending(connect, refresh_notify).await {
            Ok(Connection { session, transport, plaintext_error }) => {
                debug!(%address, max_streams = session.max_streams(), "connected");
                let (sender, driver) = split_connection(session, transport);
                let pinger = sender.to_pinger();
                let connection = PooledConnection::new(
                    id,
                    address.clone(),
                    connector.clone(),
                    sender,
                    plaintext_error,
                    pool.capacity_signal.clone(),
                );
                spawn_connection(pool, connection.into(), driver, pinger);
            }
            Err(error) => {
                debug!(%address, %error, "connection attempt failed");
                pool.record_connect_error(id, error.to_string());
            }
        }
    }
}

/// Requests a resolution periodically until `connect` completes, since the address may be stale.
async fn refresh_while_pending<T>(connect: impl Future<Output = T>, refresh_notify: &Notify) -> T {
    let mut connect = pin!(connect);
    loop {
        match timeout(MIN_REFRESH_INTERVAL, &mut connect).await {
            Ok(output) => return output,
            Err(_) => refresh_notify.notify_one(),
        }
    }
}

/// Adds `connection` to `pool`, and spawns the task that drives it and retires it when it ends.
///
/// The task holds only weak references, so calls in flight can outlive the pool, and the connection
/// closes after the last of them.
fn spawn_connection(
    pool: &Arc<Pool>,
    connection: Arc<PooledConnection>,
    mut driver: Driver,
    pinger: Pinger,
) {
    let interval = pool.settings.keepalive_interval;
    let ping_timeout = pool.settings.keepalive_timeout;
    let address = connection.address.clone();
    let weak_pool = Arc::downgrade(pool);
    let weak_connection = Arc::downgrade(&connection);
    pool.add_connection(connection);
    tokio::spawn(async move {
        let on_idle = |connection: &PooledConnection| {
            if let Some(pool) = weak_pool.upgrade() {
                pool.remove_idle_connection(connection);
            }
        };
        let keepalive = run_keepalive(&weak_connection, pinger, interval, ping_timeout, on_idle);
        let result = tokio::select! {
            biased;
            result = drive_connection(&weak_connection, &mut driver) => result,
            Some(KeepaliveTimeout) = keepalive => {
                let message = format!("a keepalive ping timed out after {ping_timeout:?}");
                Err(io::Error::new(io::ErrorKind::TimedOut, message))
            }
        };
        if let (Some(pool), Some(connection)) = (weak_pool.upgrade(), weak_connection.upgrade()) {
            pool.retire_connection(&connection);
        }
        // Each call in flight receives the error from its own stream, so it is only logged here.
        match driver.close(result).await {
            Ok(()) => debug!(%address, "connection closed"),
            Err(error) => debug!(%address, %error, "connection failed"),
        }
    });
}
