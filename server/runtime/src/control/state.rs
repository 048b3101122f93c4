//! [`ServerState`]: the components of a server, which outlive any connection.

use std::{
    sync::{Arc, OnceLock},
    time::Duration,
};

use tokio::sync::watch;
use tonic_health::pb::health_check_response::ServingStatus;

use super::{
    health::{HealthService, HealthStatuses},
    service_index::ServiceIndex,
    stats::Stats,
};
use crate::{
    admission::{AdmissionController, Limits, MAX_BUILTIN_REQUEST_BYTES, WallClock},
    clock,
    config::{SharedTlsConfig, read_connection_capacity},
    error::Error,
    memory::MemoryBudget,
    pool::HandlerPool,
    registry::{ConnectionRegistry, RegisteredConnection},
    telemetry::ServerMetrics,
    types::{AtomicServerPhase, LimitClass, ServerPhase},
};

pub(crate) struct ServerState {
    admission: Arc<AdmissionController>,
    memory_budget: Arc<MemoryBudget>,
    builtin_memory_budget: Arc<MemoryBudget>,
    handler_pool: Arc<HandlerPool>,
    critical_pool: Arc<HandlerPool>,
    connections: Arc<ConnectionRegistry>,
    metrics: Arc<ServerMetrics>,
    tls: Arc<SharedTlsConfig>,
    phase: Arc<AtomicServerPhase>,
    health: watch::Sender<HealthStatuses>,
    /// The first cause that was passed to [`Control::fail`](crate::Control::fail).
    failure: watch::Sender<Option<String>>,
    /// Set when the server starts, as is `static_settings`.
    service_index: OnceLock<ServiceIndex>,
    static_settings: OnceLock<StaticSettings>,
}

/// The settings on the status page that cannot change while the server runs.
#[derive(Clone, Copy, Default)]
pub(crate) struct StaticSettings {
    pub(crate) io_threads: usize,
    pub(crate) max_connection_age: Option<Duration>,
    pub(crate) keepalive_interval: Option<Duration>,
    pub(crate) slow_call: Duration,
    pub(crate) has_authentication: bool,
    pub(crate) has_tracing: bool,
}

impl ServerState {
    pub(crate) fn new() -> Arc<Self> {
        let now = clock::now();
        let handler_pool = HandlerPool::new("rc-handler");
        let state = Self {
            admission: Arc::new(AdmissionController::new(
                handler_pool.clone(),
                WallClock::new(now),
            )),
            memory_budget: Arc::default(),
            builtin_memory_budget: Arc::default(),
            handler_pool,
            critical_pool: HandlerPool::new("rc-critical"),
            connections: Arc::default(),
            metrics: Arc::new(ServerMetrics::new(now)),
            tls: Arc::default(),
            phase: Arc::default(),
            health: watch::Sender::default(),
            failure: watch::Sender::default(),
            service_index: OnceLock::new(),
            static_settings: OnceLock::new(),
        };
        state.set_limits(Limits::default());
        state.builtin_memory_budget.set_limit(MAX_BUILTIN_REQUEST_BYTES);
        Arc::new(state)
    }

    pub(crate) fn admission(&self) -> &Arc<AdmissionController> {
        &self.admission
    }

    pub(crate) fn memory_budget(&self) -> &Arc<MemoryBudget> {
        &self.memory_budget
    }

    pub(crate) fn builtin_memory_budget(&self) -> &Arc<MemoryBudget> {
        &self.builtin_memory_budget
    }

    pub(crate) fn handler_pool(&self) -> &Arc<HandlerPool> {
        &self.handler_pool
    }

    pub(crate) fn critical_pool(&self) -> &Arc<HandlerPool> {
        &self.critical_pool
    }

    pub(crate) fn connections(&self) -> &Arc<ConnectionRegistry> {
        &self.connections
    }

    pub(crate) fn metrics(&self) -> &Arc<ServerMetrics> {
        &self.metrics
    }

    pub(crate) fn tls(&self) -> &Arc<SharedTlsConfig> {
        &self.tls
    }

    pub(crate) fn phase(&self) -> &Arc<AtomicServerPhase> {
        &self.phase
    }

    /// Changes the phase and wakes every connection to act on it.
    pub(crate) fn set_phase(&self, phase: ServerPhase) {
        tracing::debug!(
            ?phase,
            connections = self.connections.open_count(),
            "server phase changed"
        );
        self.phase.set(phase);
        self.connections
            .list_connections()
            .into_iter()
            .for_each(RegisteredConnection::notify_phase_change);
    }

    pub(crate) fn init_service_index(&self, index: ServiceIndex) -> &ServiceIndex {
        self.service_index.get_or_init(|| index)
    }

    pub(crate) fn set_static_settings(&self, settings: StaticSettings) {
        self.static_settings.get_or_init(|| settings);
    }

    pub(super) fn static_settings(&self) -> StaticSettings {
        self.static_settings.get().copied().unwrap_or_default()
    }

    /// The methods that quotas name are checked only once the server has started.
    pub(crate) fn validate_limits(&self, limits: &Limits) -> Result<(), Error> {
        if let Some(name) = limits.find_zero_limit() {
            return Err(Error::InvalidSetting(format!("{name} must be greater than 0, got 0")));
        }
        let Some(index) = self.service_index.get() else { return Ok(()) };
        let mut selectors = limits.quotas.iter().filter_map(|quota| quota.selector());
        selectors.try_for_each(|selector| index.validate_selector(selector))
    }

    pub(crate) fn set_limits(&self, limits: Limits) {
        self.memory_budget.set_limit(limits.max_buffered_bytes);
        self.admission.set_limits(limits);
    }

    /// Returns `max_connections`, or less if the limit on open files requires it.
    pub(super) fn read_connection_limit(&self) -> usize {
        read_connection_capacity().min(self.admission.max_connections())
    }

    pub(crate) fn collect_stats(&self) -> Stats {
        let classes = [LimitClass::Regular, LimitClass::Critical, LimitClass::LongLived];
        let [regular, critical, long_lived] = self.admission.count_in_flight(classes);
        Stats {
            connections: self.connections.open_count(),
            queued: self.handler_pool.queue_len(),
            in_flight: regular + critical,
            long_lived,
            buffered_bytes: self.memory_budget.used(),
            handler_threads: self.handler_pool.thread_count(),
        }
    }
}

/// Health and failure.
impl ServerState {
    pub(crate) fn new_health_service(&self) -> HealthService {
        HealthService(self.health.subscribe())
    }

    /// Reports each of `services` as SERVING, unless the user has already set its status.
    pub(crate) fn add_health_statuses<'a>(&self, services: impl Iterator<Item = &'a str>) {
        for service in services {
            self.health.send_modify(|statuses| {
                _ = statuses.services.entry(service.into()).or_insert(true)
            });
        }
    }

    pub(super) fn set_service_serving(&self, service: &str, is_serving: bool) {
        self.health
            .send_modify(|statuses| _ = statuses.services.insert(service.into(), is_serving));
    }

    pub(crate) fn is_serving(&self) -> bool {
        self.health.borrow().get_status("") == ServingStatus::Serving
    }

    /// Permanently reports every service as NOT_SERVING.
    pub(crate) fn report_draining(&self) {
        self.health.send_modify(|statuses| statuses.is_draining = true);
    }

    pub(super) fn fail(&self, cause: String) {
        self.report_draining();
        self.failure.send_modify(|failure| _ = failure.get_or_insert(cause));
    }

    pub(crate) fn subscribe_failure(&self) -> watch::Receiver<Option<String>> {
        self.failure.subscribe()
    }
}
