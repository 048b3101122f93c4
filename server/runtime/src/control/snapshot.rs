//! [`ServerSnapshot`]: the data of the status page, copied out from under the server's locks.

use std::{
    cmp::Reverse,
    collections::BTreeMap,
    sync::Arc,
    time::{Duration, Instant},
};

use super::{
    state::{ServerState, StaticSettings},
    stats::Stats,
};
use crate::{
    admission::AdmissionSnapshot,
    pool::PoolStats,
    registry::{ConnectionInfo, ConnectionRegistry, InFlightCounts},
    telemetry::{HistoryBucket, MethodRates},
    types::{CallerId, MethodId, RefusalReason},
};

/// The number of callers, and of connections, that a snapshot lists.
const MAX_LISTED: usize = 10;

/// The components are read one after another, so their counts may differ slightly.
pub(crate) struct ServerSnapshot {
    pub(crate) is_serving: bool,
    pub(crate) has_tls: bool,
    pub(crate) uptime: Duration,
    pub(crate) stats: Stats,
    pub(crate) in_flight_counts: InFlightCounts,
    pub(crate) pool: PoolStats,
    pub(crate) admission: AdmissionSnapshot,
    /// Counts since the start, by refusal reason.
    pub(crate) refusals: BTreeMap<&'static str, u64>,
    pub(crate) methods: Vec<MethodRates>,
    /// The method with the most delayed calls, and whether they wait in its backlog.
    pub(super) most_delayed_method: Option<(Arc<str>, bool)>,
    /// The method with the most calls that are held or waiting.
    pub(super) most_waiting_method: Option<Arc<str>>,
    pub(crate) history: Vec<HistoryBucket>,
    /// The connections with the most calls in flight.
    pub(crate) connections: Vec<ConnectionSnapshot>,
    pub(crate) settings: StaticSettings,
}

pub(crate) struct ConnectionSnapshot {
    pub(crate) peer: String,
    pub(crate) age: Duration,
    pub(crate) call_count: usize,
    pub(crate) buffered_bytes: usize,
}

impl ServerSnapshot {
    pub(crate) fn capture(state: &ServerState) -> Self {
        let now = Instant::now();
        let uptime = state.metrics().compute_uptime(now);
        let mut metrics = state.metrics().collect_totals();
        let methods = metrics.compute_rates(uptime.as_secs());
        let history = metrics.list_history(uptime.as_secs());
        let refusals = metrics.refusals().collect();
        drop(metrics);
        let in_flight_counts = InFlightCounts::collect_counts(state.connections(), now);
        let InFlightCounts { delayed_by_caller, delayed_by_method, waiting_by_method, .. } =
            &in_flight_counts;
        let count_delayed_calls = |id: CallerId| delayed_by_caller.get(&id.0).copied().unwrap_or(0);
        let admission = state.admission().snapshot(MAX_LISTED, count_delayed_calls, now);
        let [most_delayed_method, most_waiting_method] = [delayed_by_method, waiting_by_method]
            .map(|counts| {
                let (id, _) = counts.iter().max_by_key(|(id, count)| (**count, **id))?;
                Some(state.admission().describe_method(MethodId(*id)))
            });
        Self {
            is_serving: state.is_serving(),
            has_tls: state.tls().get().is_some(),
            uptime,
            stats: state.collect_stats(),
            in_flight_counts,
            pool: state.handler_pool().collect_stats(),
            admission,
            refusals,
            methods,
            most_delayed_method,
            most_waiting_method: most_waiting_method.map(|(name, _)| name),
            history,
            connections: list_busiest_connections(state.connections(), now),
            settings: state.static_settings(),
        }
    }

    /// Returns the recent refusals per second for `reason`, over all methods.
    pub(crate) fn compute_refusal_rate(&self, reason: RefusalReason) -> f64 {
        self.methods.iter().fold(0.0, |sum, method| sum + method.refusal_rates[reason as usize])
    }
}

fn list_busiest_connections(
    registry: &ConnectionRegistry,
    now: Instant,
) -> Vec<ConnectionSnapshot> {
    let mut connections = registry.list_connections();
    connections.sort_by_cached_key(|connection| Reverse(connection.info().calls.lock().len()));
    let capture = |info: &ConnectionInfo| ConnectionSnapshot {
        peer: info.peer.clone(),
        age: now.saturating_duration_since(info.opened_at),
        call_count: info.calls.lock().len(),
        buffered_bytes: info.memory_budget.used(),
    };
    connections.iter().take(MAX_LISTED).map(|connection| capture(connection.info())).collect()
}
