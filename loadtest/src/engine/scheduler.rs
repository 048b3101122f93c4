//! Decides when one thread's next call starts, under either load model.

use super::{
    call::Next,
    closed_loop::{CallIndexAllocator, ClosedLoop},
    config::ThreadShard,
};
use crate::load::{Load, Model, Nanos, Schedule, ScheduledCall, to_nanos};

pub(super) struct CallScheduler<'a> {
    shard: ThreadShard,
    state: State<'a>,
    /// The current estimate of when the load ends.
    end: Nanos,
    stopped_at: Nanos,
    skipped_count: u64,
}

enum State<'a> {
    Open { schedule: Schedule, next: Option<ScheduledCall> },
    Closed(ClosedLoop<'a>),
}

impl<'a> CallScheduler<'a> {
    pub(super) fn new(
        load: &'a Load,
        shard: ThreadShard,
        seed: u64,
        index_allocator: &'a CallIndexAllocator,
    ) -> Self {
        let (end, state) = match load.model {
            Model::Open(arrivals) => {
                let mut schedule = Schedule::new(load, arrivals, seed);
                (schedule.end(), State::Open { next: schedule.nth(shard.thread_index), schedule })
            }
            Model::Closed => {
                let end = to_nanos(load.warmup).saturating_add((load.profile.seconds() * 1e9) as _);
                (end, State::Closed(ClosedLoop::new(load, shard, index_allocator)))
            }
        };
        Self { shard, state, end, stopped_at: Nanos::MAX, skipped_count: load.skipped_count }
    }

    /// Returns the same call until [`advance`](Self::advance) is called.
    pub(super) fn peek(&mut self, now: Nanos, in_flight: usize) -> Next {
        let mut next = match &mut self.state {
            State::Open { next, .. } => match next.filter(|due| due.at <= self.stopped_at) {
                Some(due) if due.at <= now => Next::Start(due),
                Some(due) => Next::Wait(due.at),
                None => Next::Done,
            },
            State::Closed(closed_loop) => {
                closed_loop.peek(now, in_flight, self.end.min(self.stopped_at))
            }
        };
        if let Next::Start(due) = &mut next {
            due.is_measured &= due.index >= self.skipped_count;
        }
        next
    }

    /// Advances past `due`, the call that [`peek`](Self::peek) returned.
    pub(super) fn advance(&mut self, due: ScheduledCall) {
        match &mut self.state {
            State::Open { schedule, next } => {
                *next = schedule.nth(self.shard.thread_count - 1);
                // Poisson arrivals may reach `--total` later than expected.
                self.end = self.end.max(due.at);
            }
            State::Closed(closed_loop) => closed_loop.advance(due),
        }
    }

    /// Schedules no call after `now`.
    pub(super) fn stop(&mut self, now: Nanos) {
        self.stopped_at = self.stopped_at.min(now);
    }

    pub(super) fn end(&self) -> Nanos {
        let ended_at = match &self.state {
            State::Open { .. } => None,
            State::Closed(closed_loop) => closed_loop.ended_at(),
        };
        ended_at.unwrap_or(self.end).min(self.stopped_at)
    }

    /// The current caller count of a closed loop, or `None` for an open loop.
    pub(super) fn caller_count(&self) -> Option<usize> {
        match &self.state {
            State::Open { .. } => None,
            State::Closed(closed_loop) => Some(closed_loop.count),
        }
    }
}
