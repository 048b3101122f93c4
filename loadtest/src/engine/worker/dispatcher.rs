//! The state that dispatching calls retains between batches.

use std::collections::VecDeque;

use http::HeaderMap;

use crate::{
    engine::{
        config::{RunConfig, ThreadShard},
        scheduler::CallScheduler,
    },
    expression::Value,
    load::{Load, Nanos, to_nanos, to_seconds},
    report::BlockReason,
    request::{CallInputs, CallSeed, MethodSelector},
};

pub(super) struct Dispatcher<'a> {
    pub(super) method_selector: MethodSelector<'a>,
    /// The keys of the queued calls. Some may have timed out since they were queued.
    pub(super) queued: VecDeque<usize>,
    max_in_flight: usize,
    load: &'a Load,
    shard: ThreadShard,
    /// The connections on which a closed loop's callers have just become idle.
    pub(super) freed_connections: Vec<usize>,
    /// The connection on which an open loop starts its current batch.
    pub(super) current_connection: Option<usize>,
    /// Why due calls are blocked, and since when.
    pub(super) blocked: Option<(BlockReason, Nanos)>,
    /// Why calls were last blocked, and until when. Delay before that time is not send lag.
    pub(super) unblocked: (BlockReason, Nanos),
    /// When `--concurrency` last stopped blocking calls. No timeout starts before that.
    pub(super) concurrency_unblocked_at: Nanos,
    pub(super) last_batch_at: Nanos,
    /// How many more calls of a closed loop fail because of an outage before calls wait again.
    pub(super) pending_outage_failures: usize,
    /// Reused for the headers that are specific to an attempt.
    pub(super) attempt_headers: HeaderMap,
}

impl<'a> Dispatcher<'a> {
    pub(super) fn new(config: &'a RunConfig, shard: ThreadShard) -> Self {
        let mut method_selector = MethodSelector::new(&config.workload, config.seed);
        // Counting the calls of earlier probes takes time, so do it before lag is measured.
        method_selector.select_method(config.first_index);
        Self {
            method_selector,
            queued: VecDeque::new(),
            max_in_flight: shard.portion_of(config.max_in_flight as u64).max(1) as usize,
            load: &config.load,
            shard,
            freed_connections: Vec::new(),
            current_connection: None,
            blocked: None,
            unblocked: (BlockReason::Generator, 0),
            concurrency_unblocked_at: 0,
            last_batch_at: 0,
            pending_outage_failures: 0,
            attempt_headers: HeaderMap::new(),
        }
    }

    /// Returns this thread's share of an open loop's `--concurrency` at `now`.
    #[inline]
    pub(super) fn get_concurrency_limit(&self, now: Nanos) -> Option<usize> {
        let limit = self.load.concurrency_limit.as_ref()?;
        let seconds = to_seconds(now.saturating_sub(to_nanos(self.load.warmup)));
        let last_level = || limit.stages().last().map(|stage| stage.to);
        let level = limit.level_at(seconds).or_else(last_level).unwrap_or_default();
        Some(self.shard.portion_of(level.round() as u64).max(1) as usize)
    }

    /// Returns the limit that prevents an open loop with `in_flight` calls from starting another.
    pub(super) fn check_in_flight_limits(
        &self,
        in_flight: usize,
        now: Nanos,
    ) -> Result<(), BlockReason> {
        if self.get_concurrency_limit(now).is_some_and(|limit| in_flight >= limit) {
            return Err(BlockReason::Concurrency);
        }
        if in_flight >= self.max_in_flight { Err(BlockReason::InFlightCap) } else { Ok(()) }
    }

    pub(super) fn build_inputs<'call>(
        &self,
        call_key: usize,
        seed: CallSeed,
        variables: &'call [Value<'static>],
    ) -> CallInputs<'call> {
        CallInputs { seed, variables, call_key, thread_index: self.shard.thread_index }
    }

    pub(super) fn queue(&mut self, key: usize) {
        self.queued.push_back(key);
    }

    pub(super) fn record_freed_connection(
        &mut self,
        connection_key: usize,
        scheduler: &CallScheduler,
    ) {
        if scheduler.caller_count().is_some_and(|callers| self.freed_connections.len() < callers) {
            self.freed_connections.push(connection_key);
        }
    }
}
