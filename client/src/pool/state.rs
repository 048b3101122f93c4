//! The pool's shared state, from which calls acquire streams.

use std::{
    sync::{Arc, atomic::Ordering::SeqCst},
    time::Duration,
};

use parking_lot::Mutex;
use tokio::{sync::Notify, time::Instant};
use tracing::debug;

use super::{
    balance::{EndpointScore, select_endpoint},
    connection::{CapacitySignal, EndpointId, PooledConnection, StreamPermit},
    settings::PoolSettings,
    wait_queue::{AcquireResult, WaitQueue},
};

/// Caps how long the pushback for one call diverts other calls from an endpoint.
const MAX_ENDPOINT_BACKOFF: Duration = Duration::from_secs(1);

/// An outage's message lists at most this many errors.
const MAX_REPORTED_ERRORS: usize = 3;

pub(crate) struct Pool {
    pub(super) settings: PoolSettings,
    state: Mutex<PoolState>,
    pub(super) capacity_signal: Arc<CapacitySignal>,
}

struct PoolState {
    endpoints: Vec<Endpoint>,
    /// Indexed by target.
    resolutions: Vec<ResolutionState>,
    next_id: u64,
    random: fastrand::Rng,
    wait_queue: WaitQueue,
}

/// Removes a cancelled call from the wait queue.
struct WaitGuard<'a> {
    pool: &'a Pool,
    key: u64,
}

#[derive(Clone)]
pub(super) enum ResolutionState {
    Resolving,
    Resolved,
    Failed(String),
}

/// One resolved address of a target.
struct Endpoint {
    id: EndpointId,
    /// The connections that accept new calls. They fill in order, so surplus ones become idle.
    connections: Vec<Arc<PooledConnection>>,
    /// Why the last connection attempt failed. A successful one clears it.
    connect_error: Option<String>,
    backoff_until: Option<Instant>,
    /// Wakes the task that opens this endpoint's connections.
    connector_notify: Arc<Notify>,
}

/// The state on which an endpoint's maintenance task acts.
pub(super) struct EndpointStatus {
    pub(super) needs_connection: bool,
    pub(super) has_failed: bool,
}

/// The operations of calls.
impl Pool {
    pub(crate) fn new(settings: PoolSettings, target_count: usize) -> Self {
        let state = PoolState {
            endpoints: Vec::new(),
            resolutions: vec![ResolutionState::Resolving; target_count],
            next_id: 0,
            random: fastrand::Rng::new(),
            wait_queue: WaitQueue::default(),
        };
        Self { settings, state: Mutex::new(state), capacity_signal: Arc::default() }
    }

    /// Acquires a stream, preferably on an endpoint not in `tried_endpoints`. While endpoints are
    /// connecting or at their stream limit, calls wait in order of arrival. If all are
    /// unavailable, fails with the cause unless `wait_for_ready` is set. Cancel-safe.
    pub(crate) async fn acquire_stream(
        &self,
        tried_endpoints: &[EndpointId],
        wait_for_ready: bool,
    ) -> AcquireResult {
        let (key, receiver) = {
            let state = &mut *self.state.lock();
            if state.wait_queue.is_empty()
                && let Some(permit) =
                    self.try_acquire_stream(&state.endpoints, tried_endpoints, &mut state.random)
            {
                return Ok(permit);
            }
            if !wait_for_ready && let Some(cause) = state.describe_outage() {
                return Err(cause);
            }
            let waiter = state.wait_queue.push(tried_endpoints, wait_for_ready);
            self.capacity_signal.has_waiters.store(true, SeqCst);
            self.assign_streams(state);
            waiter
        };
        let _guard = WaitGuard { pool: self, key };
        receiver.await.expect("a waiter is removed only with a result, or by its guard")
    }

    fn try_acquire_stream(
        &self,
        endpoints: &[Endpoint],
        tried_endpoints: &[EndpointId],
        random: &mut fastrand::Rng,
    ) -> Option<StreamPermit> {
        let max_connections = self.settings.max_connections;
        let compute_score = |index: usize| endpoints[index].compute_score(tried_endpoints);
        let Some(index) = select_endpoint(endpoints.len(), compute_score, random) else {
            // An idle connection may have been closed since the others reached their limit.
            endpoints.iter().for_each(|endpoint| endpoint.request_connection(max_connections));
            return None;
        };
        let endpoint = &endpoints[index];
        let permit = endpoint.find_available_connection()?.acquire_stream();
        endpoint.request_connection(max_connections);
        Some(permit)
    }

    fn assign_streams(&self, state: &mut PoolState) {
        let PoolState { endpoints, random, wait_queue, .. } = state;
        wait_queue.assign_streams(|tried| self.try_acquire_stream(endpoints, tried, random));
        self.capacity_signal.has_waiters.store(!wait_queue.is_empty(), SeqCst);
    }

    /// Serves the waiting calls whenever a stream ends, a limit increases or an endpoint changes.
    pub(crate) async fn run_wait_queue(self: Arc<Self>) {
        loop {
            self.capacity_signal.notify.notified().await;
            let state = &mut *self.state.lock();
            if let Some(cause) = state.describe_outage() {
                state.wait_queue.report_outage(&cause);
            }
            self.assign_streams(state);
        }
    }

    /// Returns the connection and resolution errors, if every endpoint has failed to connect.
    pub(crate) fn describe_outage(&self) -> Option<String> {
        self.state.lock().describe_outage()
    }

    /// Prefers other endpoints for `duration`. Otherwise an endpoint that fails fast would have the
    /// fewest open streams, and receive the most calls.
    pub(crate) fn back_off_endpoint(&self, id: EndpointId, duration: Duration) {
        let until = Instant::now() + duration.min(MAX_ENDPOINT_BACKOFF);
        if let Some(endpoint) = self.state.lock().find_endpoint(id) {
            endpoint.backoff_until = endpoint.backoff_until.max(Some(until));
        }
    }

    /// Starts no more calls on `connection`, which closes once its calls have ended.
    pub(crate) fn retire_connection(&self, connection: &PooledConnection) {
        let was_pooled = self.update_endpoint(connection.endpoint_id, |endpoint| {
            endpoint.connections.remove(endpoint.find_index(connection)?);
            endpoint.connect_error = connection.describe_early_close();
            endpoint.connector_notify.notify_one();
            Some(())
        });
        if was_pooled.flatten().is_some() {
            debug!(
                address = %connection.address,
                stream_count = connection.stream_count(),
                "connection retired after GOAWAY or close"
            );
        }
    }
}

/// The operations of the maintenance tasks.
impl Pool {
    pub(super) fn set_resolution(&self, target_index: usize, resolution: ResolutionState) {
        self.state.lock().resolutions[target_index] = resolution;
        self.capacity_signal.notify.notify_one();
    }

    pub(super) fn add_endpoint(&self, connector_notify: Arc<Notify>) -> EndpointId {
        let mut state = self.state.lock();
        let id = EndpointId(state.next_id);
        state.next_id += 1;
        state.endpoints.push(Endpoint {
            id,
            connections: Vec::new(),
            connect_error: None,
            backoff_until: None,
            connector_notify,
        });
        id
    }

    pub(super) fn remove_endpoint(&self, id: EndpointId) {
        self.state.lock().endpoints.retain(|endpoint| endpoint.id != id);
    }

    /// Returns `None` if the endpoint has been removed.
    pub(super) fn endpoint_status(&self, id: EndpointId) -> Option<EndpointStatus> {
        self.state.lock().find_endpoint(id).map(|endpoint| EndpointStatus {
            needs_connection: endpoint.needs_connection(self.settings.max_connections),
            has_failed: endpoint.connect_error.is_some(),
        })
    }

    pub(super) fn add_connection(&self, connection: Arc<PooledConnection>) {
        self.update_endpoint(connection.endpoint_id, |endpoint| {
            endpoint.connections.push(connection);
            endpoint.connect_error = None;
        });
    }

    pub(super) fn record_connect_error(&self, id: EndpointId, error: String) {
        self.update_endpoint(id, |endpoint| endpoint.connect_error = Some(error));
    }

    /// Removes `connection` unless it is its endpoint's first, which stays open while idle.
    pub(super) fn remove_idle_connection(&self, connection: &PooledConnection) {
        let removed = self.update_endpoint(connection.endpoint_id, |endpoint| {
            let index = endpoint.find_index(connection).filter(|index| *index > 0)?;
            Some(endpoint.connections.remove(index))
        });
        if removed.flatten().is_some() {
            debug!(address = %connection.address, "closing idle connection");
        }
    }

    /// Applies `update` if the endpoint exists, and has the wait queue served.
    fn update_endpoint<T>(
        &self,
        id: EndpointId,
        update: impl FnOnce(&mut Endpoint) -> T,
    ) -> Option<T> {
        let output = self.state.lock().find_endpoint(id).map(update);
        self.capacity_signal.notify.notify_one();
        output
    }
}

impl Drop for WaitGuard<'_> {
    fn drop(&mut self) {
        self.pool.state.lock().wait_queue.remove(self.key);
    }
}

impl PoolState {
    fn describe_outage(&self) -> Option<String> {
        let mut errors = Vec::new();
        for endpoint in &self.endpoints {
            let error = endpoint.connect_error.as_deref();
            errors.push(error.filter(|_| endpoint.connections.is_empty())?);
        }
        for resolution in &self.resolutions {
            match resolution {
                ResolutionState::Resolving => return None,
                ResolutionState::Resolved => {}
                ResolutionState::Failed(error) => errors.push(error),
            }
        }
        Some(errors[..errors.len().min(MAX_REPORTED_ERRORS)].join("; "))
    }

    fn find_endpoint(&mut self, id: EndpointId) -> Option<&mut Endpoint> {
        self.endpoints.iter_mut().find(|endpoint| endpoint.id == id)
    }
}

impl Endpoint {
    fn find_index(&self, connection: &PooledConnection) -> Option<usize> {
        self.connections.iter().position(|pooled| std::ptr::eq(&**pooled, connection))
    }

    fn find_available_connection(&self) -> Option<&Arc<PooledConnection>> {
        self.connections.iter().find(|connection| connection.has_stream_capacity())
    }

    fn has_stream_capacity(&self) -> bool {
        self.find_available_connection().is_some()
    }

    fn needs_connection(&self, max_connections: usize) -> bool {
        self.connections.len() < max_connections && !self.has_stream_capacity()
    }

    fn request_connection(&self, max_connections: usize) {
        if self.needs_connection(max_connections) {
            self.connector_notify.notify_one();
        }
    }

    /// Returns `None` if the endpoint cannot accept a call.
    fn compute_score(&self, tried_endpoints: &[EndpointId]) -> Option<EndpointScore> {
        self.has_stream_capacity().then(|| EndpointScore {
            was_tried: tried_endpoints.contains(&self.id),
            is_busy: self.backoff_until.is_some_and(|until| until > Instant::now()),
            load: self.connections.iter().map(|connection| connection.stream_count()).sum(),
        })
    }
}
