//! Samples the calls in flight for the status page's history. Arrivals record the peaks, but calls
//! also stay in flight through seconds in which none arrives.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use super::state::ServerState;

/// Samples in the middle of each second, so that a late timer rarely skips one. Never returns.
pub(crate) async fn sample_depths(state: Arc<ServerState>) {
    let mut previous = (0, [0; 2]);
    loop {
        let stats = state.collect_stats();
        let queued = stats.queued + state.admission().count_backlogged_calls();
        let depths = [queued, stats.in_flight];
        let uptime = state.metrics().compute_uptime(Instant::now());
        let second = uptime.as_secs();
        if depths != [0; 2] {
            let (previous_second, [previous_queued, previous_in_flight]) = previous;
            let mut totals = state.metrics().collect_totals();
            let skipped_depths =
                [queued.min(previous_queued), stats.in_flight.min(previous_in_flight)];
            totals.record_depths(previous_second + 1..second, skipped_depths);
            totals.record_depths(second..second + 1, depths);
        }
        previous = (second, depths);
        tokio::time::sleep(Duration::from_millis(second * 1000 + 1500) - uptime).await;
    }
}
