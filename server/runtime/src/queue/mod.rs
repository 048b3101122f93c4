//! The call queue: one FIFO for each flow, served so that each gets a fair share of time.
//!
//! It is a state machine that takes the current time as a parameter. The handler pool has one, and
//! so does each method that is at its concurrency limit. `fair_tree.rs` selects the flow to serve,
//! and `forecast.rs` predicts a call's wait from the rate that `service_rate.rs` measures.

mod fair_tree;
mod forecast;
mod service_rate;

use std::{
    collections::VecDeque,
    time::{Duration, Instant},
};

pub(crate) use self::forecast::Forecast;
use self::{
    fair_tree::{FairTree, LeafIndex},
    forecast::{LinearWait, compute_max_wait, is_wait_significant},
    service_rate::ServiceRateEstimator,
};
use crate::{
    thresholds::SHED_INTERVAL_FRACTION,
    types::{Flow, FlowKey, RefusalReason},
};

pub(crate) struct QueueEntry<T> {
    pub(crate) call: T,
    pub(crate) flow: Flow,
    pub(crate) arrival: Instant,
    /// `None` for a call that is exempt from latency control.
    pub(crate) timeout: Option<Duration>,
}

/// The handler pool's queue, as admission uses it. Each method takes the pool's lock.
pub(crate) trait SharedQueue: Send + Sync {
    fn forecast_wait(&self, flow: Flow, now: Instant) -> Forecast;
    fn update_cost(&self, flow: Flow);
}

/// A copy of the queue's totals. The default is that of an empty queue.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct QueueSnapshot {
    pub(crate) len: usize,
    oldest_arrival: Option<Instant>,
}

impl QueueSnapshot {
    /// The longest wait in the flows that were used last, which are probably the busiest.
    pub(crate) fn longest_wait(&self, now: Instant) -> Duration {
        self.oldest_arrival.map_or(Duration::ZERO, |arrival| now.saturating_duration_since(arrival))
    }
}

#[derive(Default)]
struct FlowState {
    /// The latest estimate, which replaces those with which older calls were queued.
    cost: Duration,
    /// The shortest timeout since the flow was last empty.
    min_timeout: Option<Duration>,
    scanned_at: Option<Instant>,
    service_rate: ServiceRateEstimator,
}

pub(crate) struct CallQueue<T> {
    flows: FairTree<QueueEntry<T>, FlowState>,
    service_rate: ServiceRateEstimator,
    /// Calls that were removed without being served. The queue's owner must refuse them.
    pub(crate) shed: Vec<(T, RefusalReason)>,
}

impl<T> CallQueue<T> {
    pub(crate) fn new() -> Self {
        Self {
            flows: FairTree::new(),
            service_rate: ServiceRateEstimator::default(),
            shed: Vec::new(),
        }
    }

    pub(crate) fn len(&self) -> usize {
        self.flows.len()
    }

    pub(crate) fn snapshot(&self) -> QueueSnapshot {
        let oldest_entries =
            self.flows.list_recent_leaves().filter_map(|leaf| self.flows.values(leaf).front());
        QueueSnapshot {
            len: self.len(),
            oldest_arrival: oldest_entries.map(|entry| entry.arrival).min(),
        }
    }

    pub(crate) fn forecast_wait(&self, flow: Flow, now: Instant) -> Forecast {
        let leaf = self.flows.find_leaf(flow.key);
        Forecast {
            measured: leaf.and_then(|leaf| self.measure_wait(leaf)),
            extrapolated: self.extrapolate_wait(flow.key, leaf).filter(|_| flow.has_high_usage),
            oldest_wait: leaf.map_or(Duration::ZERO, |leaf| self.compute_oldest_wait(leaf, now)),
            service_time: flow.cost(),
        }
    }

    fn measure_wait(&self, leaf: LeafIndex) -> Option<LinearWait> {
        let call_count = self.flows.values(leaf).len();
        let interval_seconds = self.flows.state(leaf).service_rate.estimate_interval_seconds()?;
        let first_seconds = call_count as f64 * interval_seconds;
        (call_count > 0).then_some(LinearWait { first_seconds, interval_seconds })
    }

    fn extrapolate_wait(&self, key: FlowKey, leaf: Option<LeafIndex>) -> Option<LinearWait> {
        let shared_interval_seconds = self.service_rate.estimate_interval_seconds()?;
        let ahead_count = self.flows.count_values_ahead(key) as f64;
        let own_count = leaf.map_or(0, |leaf| self.flows.values(leaf).len()) as f64;
        Some(LinearWait {
            first_seconds: shared_interval_seconds * ahead_count,
            interval_seconds: shared_interval_seconds * (ahead_count + 1.0) / (own_count + 1.0),
        })
    }

    fn compute_oldest_wait(&self, leaf: LeafIndex, now: Instant) -> Duration {
        let oldest = self.flows.values(leaf).front();
        oldest.map_or(Duration::ZERO, |entry| now.saturating_duration_since(entry.arrival))
    }

    pub(crate) fn update_cost(&mut self, flow: Flow) {
        if let Some(leaf) = self.flows.find_leaf(flow.key) {
            self.flows.state_mut(leaf).cost = flow.cost();
        }
    }

    /// At `limit`, the newest call of the longest flow is shed, which may be this one.
    pub(crate) fn push(&mut self, entry: QueueEntry<T>, limit: usize) {
        let QueueEntry { flow, timeout, .. } = entry;
        if self.len() == 0 {
            self.service_rate.pause();
        }
        // Many high-usage flows that keep becoming empty must not overtake each other.
        let is_charged = flow.has_high_usage && self.len() > 0;
        let initial_cost = if is_charged { flow.cost_micros.into() } else { 0 };
        let leaf = self.flows.push(flow.key, initial_cost, entry);
        let was_empty = self.flows.values(leaf).len() == 1;
        let state = self.flows.state_mut(leaf);
        if was_empty {
            state.service_rate.pause();
            state.min_timeout = None;
        }
        state.cost = flow.cost();
        state.min_timeout = state.min_timeout.into_iter().chain(timeout).min();
        if self.len() > limit {
            let longest = self.flows.find_longest_leaf();
            let evicted = self.flows.update_values(longest, VecDeque::pop_back);
            self.shed.extend(evicted.map(|entry| (entry.call, RefusalReason::QueueFull)));
        }
    }

    /// Returns the next call to start, shedding those that cannot meet their deadline.
    pub(crate) fn pop(&mut self, now: Instant) -> Option<T> {
        loop {
            let leaf = self.flows.select_leaf()?;
            let entry = self.flows.update_values(leaf, VecDeque::pop_front)?;
            let has_more_calls = !self.flows.values(leaf).is_empty();
            let state = self.flows.state_mut(leaf);
            let cost = state.cost;
            let waited = now.saturating_duration_since(entry.arrival);
            // An expired call is returned, not shed, so that starting it reports DEADLINE_EXCEEDED.
            if entry
                .timeout
                .is_some_and(|timeout| waited < timeout && waited > compute_max_wait(timeout, cost))
            {
                self.shed.push((entry.call, RefusalReason::QueueDelay));
                continue;
            }
            state.service_rate.record_dequeue(has_more_calls, now);
            self.service_rate.record_dequeue(self.len() > 0, now);
            self.flows.charge_selected(leaf, cost.as_micros() as u64);
            return Some(entry.call);
        }
    }

    /// Sheds the calls that were admitted, but are now predicted to miss their deadline.
    pub(crate) fn shed_infeasible(&mut self, now: Instant) {
        for leaf in self.flows.list_non_empty_leaves() {
            let oldest_wait = self.compute_oldest_wait(leaf, now);
            let call_count = self.flows.values(leaf).len();
            let state = self.flows.state_mut(leaf);
            let is_scan_due = state.min_timeout.is_some_and(|timeout| {
                is_wait_significant(oldest_wait, timeout)
                    && state
                        .scanned_at
                        .is_none_or(|time| now >= time + SHED_INTERVAL_FRACTION.of(timeout))
            });
            if !is_scan_due {
                continue;
            }
            state.scanned_at = Some(now);
            let cost = state.cost;
            let interval_seconds = state.service_rate.estimate_interval_seconds().unwrap_or(0.0);
            let is_infeasible = |waited: Duration, ahead_count: usize, timeout| {
                is_wait_significant(oldest_wait, timeout)
                    && waited.as_secs_f64() + ahead_count as f64 * interval_seconds
                        > compute_max_wait(timeout, cost).as_secs_f64()
            };
            self.flows.update_values(leaf, |entries| {
                let mut ahead_count = 0;
                for _ in 0..call_count {
                    let Some(entry) = entries.pop_front() else { break };
                    let waited = now.saturating_duration_since(entry.arrival);
                    if entry
                        .timeout
                        .is_some_and(|timeout| is_infeasible(waited, ahead_count, timeout))
                    {
                        self.shed.push((entry.call, RefusalReason::QueueDelay));
                    } else {
                        ahead_count += 1;
                        entries.push_back(entry);
                    }
                }
            });
            let timeouts = self.flows.values(leaf).iter().filter_map(|entry| entry.timeout);
            self.flows.state_mut(leaf).min_timeout = timeouts.min();
        }
    }

    /// Removes the calls for which `should_retain` is false, to free the capacity of cancelled
    /// calls.
    pub(crate) fn retain(&mut self, mut should_retain: impl FnMut(&T) -> bool) {
        for leaf in self.flows.list_non_empty_leaves() {
            self.flows
                .update_values(leaf, |entries| entries.retain(|entry| should_retain(&entry.call)));
        }
    }
}
