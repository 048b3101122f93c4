//! Starts the calls that are due, and accounts for those that cannot start.
//!
//! A blocked call uses no memory, because the scheduler does not advance past it. Retries are older
//! than new calls, so they start first.

use std::time::Duration;

use raincheck_wire::{refusal::write_attempt_counts, status::Code, timeout, trace};

use super::state::Worker;
use crate::{
    engine::{
        attempt::Attempt,
        call::{AttemptKind, AttemptParams, Call, Next, State},
        outcome::AttemptOutcome,
    },
    load::{Nanos, ScheduledCall},
    report::BlockReason,
    request::CallSeed,
};

/// The maximum number of calls that start before responses are read again.
const MAX_BATCH_CALLS: usize = 256;

/// An open loop switches to the next connection after this many calls of a batch.
const CALLS_PER_WRITE: usize = 32;

/// The minimum time between batches that a timer triggers.
const MIN_BATCH_INTERVAL: Nanos = 50_000;

/// A generator that lags by this much, this long after the scheduled end, skips the remaining
/// calls.
const MAX_OVERRUN: Nanos = 1_000_000_000;

/// After an interrupt, only a call that has been due for less than this still starts.
const INTERRUPT_TOLERANCE: Nanos = 10_000_000;

/// A closed loop without a duration stops waiting for the server after an outage of this length.
const MAX_OUTAGE: Duration = Duration::from_secs(10);

/// The remaining time in `grpc-timeout` is rounded up to 1/`TIMEOUT_STEPS` of the timeout, or to a
/// millisecond. A call that starts on time then sends the constant value, which HPACK indexes.
const TIMEOUT_STEPS: u64 = 100;
const MIN_TIMEOUT_STEP: Nanos = 1_000_000;

/// An in-flight attempt, or the outcome of one that failed before it was sent.
type StartResult = Result<Attempt, AttemptOutcome>;

impl Worker<'_> {
    /// Starts a batch of calls. Returns when to run again, or `None` once the load has ended.
    pub(super) fn dispatch_calls(&mut self) -> Option<Nanos> {
        let mut now = self.now();
        let mut started = 0;
        self.start_queued(now);
        // Skipping a call is much cheaper than starting one, but also needs a limit per batch.
        for _ in 0..MAX_BATCH_CALLS * 64 {
            if started % CALLS_PER_WRITE == 0 {
                self.dispatcher.current_connection = None;
                now = if started == 0 { now } else { self.now() };
            }
            let due = match self.scheduler.peek(now, self.calls.len()) {
                Next::Start(_) if started == MAX_BATCH_CALLS => break,
                Next::Start(due) => due,
                Next::Wait(until) => {
                    self.clear_blocked_if_idle(now);
                    return Some(until.max(self.dispatcher.last_batch_at + MIN_BATCH_INTERVAL));
                }
                Next::Done => {
                    self.clear_blocked_if_idle(now);
                    return None;
                }
            };
            let (method_index, call_seed) =
                self.dispatcher.method_selector.select_method(self.config.first_index + due.index);
            if let Some(block_reason) = self.find_skip_reason(due, now) {
                self.recorder.record_unsent(due, method_index, block_reason);
            } else if let Err(block_reason) = self.start_call(due, method_index, call_seed, now) {
                self.set_blocked(block_reason, now);
                return Some(due.at.saturating_add(self.timeout));
            } else {
                self.dispatcher.last_batch_at = now;
                started += 1;
            }
            self.scheduler.advance(due);
        }
        Some(now)
    }

    /// As with a real client, each caller of a closed loop fails once per failed connect.
    pub(super) fn record_connect_failure(&mut self) {
        let is_outage_too_long = self.config.load.profile.seconds().is_infinite()
            && self.pool.outage().is_some_and(|(since, _)| since.elapsed() > MAX_OUTAGE);
        self.dispatcher.pending_outage_failures = if is_outage_too_long {
            usize::MAX
        } else {
            self.scheduler.caller_count().unwrap_or(0)
        };
    }

    fn find_skip_reason(&self, due: ScheduledCall, now: Nanos) -> Option<BlockReason> {
        let (last_block_reason, unblocked_at) = match self.dispatcher.blocked {
            Some((block_reason, _)) => (block_reason, now),
            None => self.dispatcher.unblocked,
        };
        let waited = now - due.at;
        let lag = now - due.at.max(unblocked_at);
        if self.cancel_at.is_some() && waited > INTERRUPT_TOLERANCE {
            Some(BlockReason::Interrupt)
        } else if waited >= self.timeout {
            Some(if lag > waited / 2 { BlockReason::Generator } else { last_block_reason })
        } else {
            (lag > MAX_OVERRUN && now > self.scheduler.end().saturating_add(MAX_OVERRUN))
                .then_some(BlockReason::Generator)
        }
    }

    fn start_call(
        &mut self,
        due: ScheduledCall,
        method_index: usize,
        call_seed: CallSeed,
        now: Nanos,
    ) -> Result<(), BlockReason> {
        if self.scheduler.caller_count().is_none() {
            self.dispatcher.check_in_flight_limits(self.calls.len(), now)?;
            if matches!(self.dispatcher.blocked, Some((BlockReason::Concurrency, _))) {
                self.dispatcher.concurrency_unblocked_at = now;
            }
        }
        // Otherwise a backlog would send every call just before its deadline.
        let blocked_time = self.dispatcher.concurrency_unblocked_at.saturating_sub(due.at);
        let timeout = self.timeout.saturating_add(blocked_time);
        let params = AttemptParams::new(due, method_index, call_seed, timeout);
        let start_result = self.start_attempt(self.calls.vacant_key(), params, now)?;
        self.clear_blocked(now);
        self.recorder.record_call_start(due, now - due.at.max(self.dispatcher.unblocked.1));
        let call = Call { params, sent_at: now, state: State::Queued, variables: Vec::new() };
        let key = self.calls.insert(call);
        self.deadlines.push(key, params.deadline);
        self.apply_start_result(key, start_result, now);
        Ok(())
    }

    fn start_queued(&mut self, now: Nanos) {
        while let Some(&key) = self.dispatcher.queued.front() {
            if let Some(&Call { params, state: State::Queued, .. }) = self.calls.get(key) {
                match self.start_attempt(key, params, now) {
                    Ok(start_result) => {
                        if params.kind == AttemptKind::First {
                            self.calls[key].sent_at = now;
                        }
                        self.apply_start_result(key, start_result, now);
                    }
                    Err(block_reason) => return self.set_blocked(block_reason, now),
                }
            }
            self.dispatcher.queued.pop_front();
        }
    }

    fn apply_start_result(&mut self, key: usize, start_result: StartResult, now: Nanos) {
        match start_result {
            Ok(attempt) => {
                self.calls[key].state = State::Running(attempt);
                self.advance_call(key, now);
            }
            Err(outcome) => self.finish_attempt(key, outcome, now),
        }
    }

    /// Returns the outcome of a call during an outage, or `None` if the call should wait.
    fn take_outage_failure(&mut self) -> Option<AttemptOutcome> {
        let (_, cause) = self.pool.outage()?;
        if self.scheduler.caller_count().is_some() {
            self.dispatcher.pending_outage_failures =
                self.dispatcher.pending_outage_failures.checked_sub(1)?;
        }
        Some(AttemptOutcome::new(Code::Unavailable, cause.clone()))
    }

    fn set_blocked(&mut self, block_reason: BlockReason, now: Nanos) {
        if self.dispatcher.blocked.is_none_or(|(current, _)| current != block_reason) {
            self.clear_blocked(now);
            self.dispatcher.blocked = Some((block_reason, now));
        }
    }

    fn clear_blocked_if_idle(&mut self, now: Nanos) {
        if self.dispatcher.queued.is_empty() {
            self.clear_blocked(now);
        }
    }

    fn clear_blocked(&mut self, now: Nanos) {
        if let Some((block_reason, since)) = self.dispatcher.blocked.take() {
            self.recorder.record_blocked_time(block_reason, since, now);
            self.dispatcher.unblocked = (block_reason, now);
        }
    }

    /// Starts the next attempt of the call `key`, or returns why it must wait.
    fn start_attempt(
        &mut self,
        key: usize,
        params: AttemptParams,
        now: Nanos,
    ) -> Result<StartResult, BlockReason> {
        self.send_attempt(key, params, now)
            .or_else(|block_reason| self.take_outage_failure().map(Err).ok_or(block_reason))
    }

    fn send_attempt(
        &mut self,
        key: usize,
        params: AttemptParams,
        now: Nanos,
    ) -> Result<StartResult, BlockReason> {
        let AttemptParams { due, call_seed, deadline, attempts, executed_attempts, kind, .. } =
            params;
        let method = &self.config.workload.methods()[params.method_index];
        // After an outage all callers are on the first connection that recovered, so rebalance
        // them.
        let caller_count = self.scheduler.caller_count().unwrap_or(0);
        let freed_connection = self.dispatcher.freed_connections.pop();
        let freed_connection = freed_connection
            .filter(|connection_key| self.pool.is_underloaded(*connection_key, caller_count));
        let preferred = freed_connection.or(self.dispatcher.current_connection);
        let connection_key = self.pool.select_connection(preferred)?;
        let variables = self.calls.get(key).map_or(&[][..], |call| &call.variables);
        let inputs = self.dispatcher.build_inputs(key, call_seed, variables);
        let single_message = (!method.client_streams).then(|| method.build_message(inputs, 0));
        let single_message = match single_message.transpose() {
            Ok(message) => message,
            Err(error) => return Ok(Err(AttemptOutcome::encode_failed(&error))),
        };
        let elapsed = self.timeout.saturating_sub(deadline.saturating_sub(now));
        let elapsed = elapsed - elapsed % MIN_TIMEOUT_STEP.max(self.timeout / TIMEOUT_STEPS);
        let context =
            self.recorder.traces.get_context(due, &method.name, kind != AttemptKind::First);
        let attempt_headers = &mut self.dispatcher.attempt_headers;
        if !attempt_headers.is_empty() {
            attempt_headers.clear();
        }
        if let Err(error) = method.metadata.add_templated(inputs, &method.scope, attempt_headers) {
            return Ok(Err(AttemptOutcome::encode_failed(&error)));
        }
        if elapsed > 0 {
            let time_left = timeout::encode(Duration::from_nanos(self.timeout - elapsed));
            attempt_headers.insert(timeout::HEADER, time_left);
        }
        write_attempt_counts(attempt_headers, attempts, executed_attempts);
        context.inspect(|context| trace::inject(context, attempt_headers));
        let session = self.pool.session(connection_key);
        let head = method.to_head(params.method_index, attempt_headers);
        let stream_id = match session.open_stream(head, key) {
            Ok(stream_id) => stream_id,
            // The connection has capacity, so the request is invalid.
            Err(error) => return Ok(Err(AttemptOutcome::encode_failed(&error.into()))),
        };
        self.dispatcher.current_connection =
            self.scheduler.caller_count().is_none().then_some(connection_key);
        self.recorder.record_attempt_start(due, params.method_index, kind, now);
        Ok(Ok(Attempt::start(session, (connection_key, stream_id), method, single_message, now)))
    }
}
