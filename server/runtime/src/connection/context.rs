//! The handles that a connection uses.

use std::{future::poll_fn, sync::Arc, task::Poll};

use foldhash::HashMap;
use tokio::runtime::Handle;

use super::inline_policy::RunTimes;
use crate::{
    admission::AdmissionController,
    call::{Dispatch, UnaryMethod},
    config::{Hooks, HttpConfig, SharedTlsConfig, TransportConfig},
    memory::MemoryBudget,
    pool::{HandlerPool, ThreadSettings},
    registry::ConnectionRegistry,
    telemetry::{ServerMetrics, SlowLog},
    types::{AtomicServerPhase, ServerPhase},
};

/// The documented log target for connection events.
pub(crate) const CONNECTION_LOG_TARGET: &str = "raincheck::connections";

/// Built once when the server starts, and shared by all of its connections.
pub(crate) struct ConnectionContext {
    pub(crate) admission: Arc<AdmissionController>,
    pub(crate) memory_budget: Arc<MemoryBudget>,
    /// For requests to the built-in services.
    pub(crate) builtin_memory_budget: Arc<MemoryBudget>,
    pub(crate) handler_pool: Arc<HandlerPool>,
    pub(crate) critical_pool: Arc<HandlerPool>,
    pub(crate) connections: Arc<ConnectionRegistry>,
    pub(crate) metrics: Arc<ServerMetrics>,
    pub(crate) run_times: Arc<RunTimes>,
    pub(crate) runs_short_handlers_inline: bool,
    pub(crate) slow_log: SlowLog,
    pub(crate) phase: Arc<AtomicServerPhase>,
    pub(crate) tls: Arc<SharedTlsConfig>,
    pub(crate) transport: TransportConfig,
    pub(crate) http: HttpConfig,
    pub(crate) thread_settings: ThreadSettings,
    pub(crate) hooks: Hooks,
    /// The user's services and layers.
    pub(crate) dispatch: Arc<dyn Dispatch>,
    /// The methods that are dispatched directly, by path.
    pub(crate) unary_methods: HashMap<&'static str, UnaryMethod>,
    /// The user's runtime, in whose context handlers are polled.
    pub(crate) runtime: Handle,
}

impl ConnectionContext {
    /// Only a connection may await this. It registers no waker, since a change of phase wakes every
    /// connection.
    pub(super) async fn wait_for_phase(&self, is_expected: impl Fn(ServerPhase) -> bool) {
        poll_fn(|_| if is_expected(self.phase.get()) { Poll::Ready(()) } else { Poll::Pending })
            .await;
    }
}
