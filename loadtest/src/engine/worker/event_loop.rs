//! One thread's event loop, and the lifecycle of a call from its first attempt to its end.

use std::{
    cmp::Reverse,
    future::poll_fn,
    io,
    task::{Context, Poll},
    time::Duration,
};

use raincheck_http2::FieldBuffer;
use raincheck_wire::{
    connect::SessionEvent,
    status::{Code, code_name},
};
use tracing::debug;

use super::state::Worker;
use crate::{
    engine::{
        attempt::{Attempt, AttemptContext},
        call::{AttemptKind, AttemptParams, Call, State},
        outcome::AttemptOutcome,
    },
    load::{Nanos, to_nanos},
    report::Measurements,
};

/// How often a worker publishes progress and checks for a stop request.
const PROGRESS_INTERVAL: Nanos = 100_000_000;

/// How long calls may take to finish once the run is interrupted.
const INTERRUPT_GRACE: Nanos = 2_000_000_000;

impl Worker<'_> {
    pub(super) async fn run(mut self) -> Measurements {
        // An iteration limits its own work. Tokio's budget would starve the last of many
        // connections.
        tokio::task::unconstrained(poll_fn(|cx| self.run_iteration(cx))).await;
        self.control.publish(self.recorder.take_progress());
        let load_end = self.scheduler.end();
        let is_unreachable = self.pool.outage().is_some();
        let concurrency = self
            .scheduler
            .caller_count()
            .or_else(|| self.dispatcher.get_concurrency_limit(load_end));
        self.recorder.check_liveness(load_end, concurrency, is_unreachable);
        self.recorder.finish(load_end, self.pool.lost_count)
    }

    fn run_iteration(&mut self, cx: &mut Context<'_>) -> Poll<()> {
        if self.pool.poll_reconnects(cx) {
            self.record_connect_failure();
        }
        // Each connection is refilled before the next is read, so that the server is never idle.
        let woken = self.pool.take_woken();
        for &connection_key in &woken {
            self.serve_connection(connection_key);
            self.dispatch_calls();
            self.pool.flush();
        }
        self.pool.recycle(woken);

        let now = self.now();
        self.publish_progress(now);
        self.process_timers(now);
        let next_start = self.dispatch_calls();
        self.pool.flush();
        if next_start.is_none() && self.calls.is_empty() {
            return Poll::Ready(());
        }
        let next_deadline = self.deadlines.first().map(|(_, deadline)| deadline);
        let next_call_timer = self.call_timers.peek().map(|Reverse((at, _))| *at);
        let times = [next_start, next_deadline, next_call_timer].into_iter().flatten();
        self.timer.wake_at(times.fold(self.next_progress_at, Nanos::min), self.now(), cx);
        self.pool.register_waker(cx.waker());
        Poll::Pending
    }

    /// Processes the input of a connection that was woken, and resumes its blocked uploads.
    fn serve_connection(&mut self, connection_key: usize) {
        let Some(input) = self.pool.read(connection_key) else { return };
        let now = self.now();
        if let Err(error) = input.and_then(|input| self.receive(connection_key, &input, now)) {
            for (key, error) in self.pool.abort(connection_key, &error) {
                self.finish_attempt_by_deadline(key, error.into(), now);
            }
            return;
        }
        while let Some(key) = self.pool.session(connection_key).poll_writable() {
            self.advance_call(key, now);
        }
        self.pool.retire_if_exhausted(connection_key);
    }

    fn receive(&mut self, connection_key: usize, mut input: &[u8], now: Nanos) -> io::Result<()> {
        while let Some(event) =
            self.pool.session(connection_key).receive(&mut input, &mut self.fields)?
        {
            if let SessionEvent::Stream(key, event) = event {
                self.update_attempt(key, now, |attempt, fields, context| {
                    attempt.handle_event(event, fields, context)
                });
            }
        }
        Ok(())
    }

    /// Once per `PROGRESS_INTERVAL`, publishes progress and applies stop requests.
    fn publish_progress(&mut self, now: Nanos) {
        if now < self.next_progress_at {
            return;
        }
        if now >= self.next_progress_at + PROGRESS_INTERVAL {
            self.recorder.record_stall(self.next_progress_at, now.min(self.scheduler.end()));
        }
        self.next_progress_at = now - now % PROGRESS_INTERVAL + PROGRESS_INTERVAL;
        self.control.publish(self.recorder.take_progress());
        if self.control.is_stopping() {
            self.apply_stop_request(now);
        }
    }

    /// Stops scheduling calls. Cancels those in flight after `INTERRUPT_GRACE` or a second request.
    fn apply_stop_request(&mut self, now: Nanos) {
        self.scheduler.stop(now);
        let cancel_at = *self.cancel_at.get_or_insert(now + INTERRUPT_GRACE);
        if now >= cancel_at || self.control.is_cancelling() {
            while let Some((key, _)) = self.deadlines.first() {
                self.finish_attempt(key, AttemptOutcome::new(Code::Cancelled, "interrupted"), now);
            }
        }
    }

    /// Times out the calls past their deadline, and advances those whose timer has expired.
    fn process_timers(&mut self, now: Nanos) {
        while let Some((key, _)) = self.deadlines.first().filter(|(_, at)| *at <= now) {
            self.finish_attempt(key, AttemptOutcome::timed_out(), now);
        }
        while let Some(&Reverse((_, key))) =
            self.call_timers.peek().filter(|timer| timer.0.0 <= now)
        {
            self.call_timers.pop();
            self.advance_call(key, now);
        }
    }

    /// Does what is due for the call `key`, if it still exists.
    pub(super) fn advance_call(&mut self, key: usize, now: Nanos) {
        let Some(call) = self.calls.get_mut(key) else { return };
        match call.state {
            State::Running(_) => {
                self.update_attempt(key, now, |attempt, _, context| attempt.advance(context));
            }
            State::BackingOff(until) if until <= now => {
                call.state = State::Queued;
                self.dispatcher.queue(key);
            }
            State::BackingOff(_) | State::Queued => {}
        }
    }

    /// Applies `update` to the running attempt of the call `key`. An outcome ends the attempt.
    fn update_attempt(
        &mut self,
        key: usize,
        now: Nanos,
        update: impl FnOnce(&mut Attempt, &FieldBuffer, AttemptContext) -> Option<AttemptOutcome>,
    ) {
        let Call { params, state: State::Running(attempt), variables, .. } = &mut self.calls[key]
        else {
            unreachable!("a call with an open stream is running")
        };
        let AttemptParams { due, method_index, call_seed, deadline, .. } = *params;
        let context = AttemptContext {
            session: self.pool.session(attempt.connection_key),
            method: &self.config.workload.methods()[method_index],
            inputs: self.dispatcher.build_inputs(key, call_seed, variables),
            due_at: due.at,
            now,
            stats: self.recorder.get_measured_stats(due, method_index),
        };
        let previous_wake_at = attempt.wake_at;
        match update(attempt, &self.fields, context) {
            Some(outcome) => self.finish_attempt_by_deadline(key, outcome, now),
            None if attempt.wake_at != previous_wake_at && attempt.wake_at < deadline => {
                self.call_timers.push(Reverse((attempt.wake_at, key)));
            }
            None => {}
        }
    }

    /// After the call's deadline a real client would have timed out, whatever `outcome` is.
    fn finish_attempt_by_deadline(&mut self, key: usize, outcome: AttemptOutcome, now: Nanos) {
        let is_late = now >= self.calls[key].params.deadline;
        self.finish_attempt(key, if is_late { AttemptOutcome::timed_out() } else { outcome }, now);
    }

    /// Ends the call's attempt, and also the call unless it is retried or has another step.
    pub(super) fn finish_attempt(&mut self, key: usize, mut outcome: AttemptOutcome, now: Nanos) {
        let AttemptParams { due, method_index, .. } = self.calls[key].params;
        let method = &self.config.workload.methods()[method_index];
        if !method.expectations.is_default || outcome.code != Code::Ok {
            self.apply_expectations(key, method, &mut outcome);
        }
        let call = &self.calls[key];
        let sent_at = call.sent_at;
        let mut may_retry = !outcome.is_success() && self.cancel_at.is_none();
        if let State::Running(attempt) = &call.state {
            may_retry &= !attempt.is_committed();
            self.pool.cancel_stream(attempt.connection_key, attempt.stream_id);
            self.dispatcher.record_freed_connection(attempt.connection_key, &self.scheduler);
            self.recorder.record_attempt_end(due, method_index, attempt.streamed_at, &outcome);
        }
        if outcome.is_encode_failure() {
            self.recorder.record_encode_failure(due, method_index, &outcome.message());
        } else if may_retry && let Some(at) = self.schedule_next_attempt(key, &outcome, now) {
            debug!(
                call_index = due.index,
                code = code_name(outcome.code),
                kind = ?self.calls[key].params.kind,
                delay = ?Duration::from_nanos(at - now),
                "retry scheduled"
            );
            self.calls[key].state = State::BackingOff(at);
            return self.call_timers.push(Reverse((at, key)));
        } else {
            self.recorder.record_call_end(due, method_index, sent_at, now, &outcome);
            if method.has_next_step && outcome.is_success() && self.queue_next_step(key, now) {
                return;
            }
        }
        self.deadlines.remove(key);
        self.calls.remove(key);
    }

    /// Returns when to start the attempt after a failed one, or `None` if there is none.
    fn schedule_next_attempt(
        &mut self,
        key: usize,
        outcome: &AttemptOutcome,
        now: Nanos,
    ) -> Option<Nanos> {
        let Call { params, state, .. } = &mut self.calls[key];
        // gRPC clients make one transparent retry, regardless of their retry policy.
        if outcome.is_not_processed() && !params.had_transparent_retry {
            params.kind = AttemptKind::TransparentRetry;
            params.had_transparent_retry = true;
            return Some(now);
        }
        params.kind = AttemptKind::Retry;
        params.attempts += 1;
        let was_sent = matches!(state, State::Running(_));
        params.executed_attempts += u32::from(was_sent && outcome.may_have_executed());
        let at =
            now.saturating_add(to_nanos(self.config.retry.get_delay(params.attempts, outcome)?));
        if outcome.code == Code::DeadlineExceeded {
            params.deadline = at.saturating_add(self.timeout);
            self.deadlines.postpone(key, params.deadline);
        }
        (at < params.deadline).then_some(at)
    }
}
