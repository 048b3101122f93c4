//! One thread's callers in a closed loop.
//!
//! A call is due when its caller becomes idle, not when a stream becomes available. Otherwise 1,000
//! callers of a server that allows 100 streams would report the latency of 100.

use std::{
    collections::VecDeque,
    sync::atomic::{AtomicU64, Ordering::Relaxed},
};

use super::{call::Next, config::ThreadShard};
use crate::load::{Load, Nanos, ScheduledCall, to_nanos, to_seconds};

/// How often the target caller count is read from the profile.
const LEVEL_CHECK_INTERVAL: Nanos = 10_000_000;

/// Allocates call indexes to all threads. `--total` is not divided in advance, because a thread may
/// have no caller left to make its part.
pub(super) struct CallIndexAllocator {
    next_index: AtomicU64,
    remaining_measured_calls: Option<AtomicU64>,
}

impl CallIndexAllocator {
    pub(super) fn new(total: Option<u64>) -> Self {
        Self { next_index: AtomicU64::new(0), remaining_measured_calls: total.map(AtomicU64::new) }
    }

    fn take(&self, at: Nanos, is_measured: bool) -> Option<ScheduledCall> {
        if let Some(left) = self.remaining_measured_calls.as_ref().filter(|_| is_measured) {
            left.try_update(Relaxed, Relaxed, |left| left.checked_sub(1)).ok()?;
        }
        Some(ScheduledCall { index: self.next_index.fetch_add(1, Relaxed), at, is_measured })
    }

    fn is_exhausted(&self) -> bool {
        self.remaining_measured_calls.as_ref().is_some_and(|left| left.load(Relaxed) == 0)
    }
}

pub(super) struct ClosedLoop<'a> {
    load: &'a Load,
    shard: ThreadShard,
    index_allocator: &'a CallIndexAllocator,
    /// The target caller count, and when to update it next.
    target_count: usize,
    check_at: Nanos,
    /// The current caller count. When the level falls, a caller is removed only after its call
    /// ends.
    pub(super) count: usize,
    /// The call of the longest-idle caller, and when each of the other callers became idle.
    next: Option<ScheduledCall>,
    idle_since: VecDeque<Nanos>,
    last_due_at: Nanos,
}

impl<'a> ClosedLoop<'a> {
    pub(super) fn new(
        load: &'a Load,
        shard: ThreadShard,
        index_allocator: &'a CallIndexAllocator,
    ) -> Self {
        Self {
            load,
            shard,
            index_allocator,
            target_count: 0,
            check_at: 0,
            count: 0,
            next: None,
            idle_since: VecDeque::new(),
            last_due_at: 0,
        }
    }

    /// Records the callers that have become idle before `end`, and returns the next call.
    pub(super) fn peek(&mut self, now: Nanos, in_flight: usize, end: Nanos) -> Next {
        self.count = in_flight + usize::from(self.next.is_some()) + self.idle_since.len();
        if now < end {
            self.update_target_count(now, end);
            while self.count < self.target_count {
                self.idle_since.push_back(now);
                self.count += 1;
            }
        }
        if self.next.is_none()
            && let Some(at) = self.idle_since.pop_front()
        {
            self.next = self.index_allocator.take(at, at >= to_nanos(self.load.warmup));
        }
        match self.next {
            Some(due) => Next::Start(due),
            None if now >= end || self.index_allocator.is_exhausted() => Next::Done,
            None => Next::Wait(self.check_at),
        }
    }

    pub(super) fn advance(&mut self, due: ScheduledCall) {
        self.next = None;
        self.last_due_at = due.at;
    }

    /// The due time of this thread's last call, once `--total` is reached.
    pub(super) fn ended_at(&self) -> Option<Nanos> {
        self.index_allocator.is_exhausted().then_some(self.last_due_at)
    }

    fn update_target_count(&mut self, now: Nanos, end: Nanos) {
        if now >= self.check_at {
            let level = match now.checked_sub(to_nanos(self.load.warmup)) {
                Some(time) => self.load.profile.level_at(to_seconds(time)).unwrap_or(0.0),
                None => self.load.profile.first_level(),
            };
            self.target_count = self.shard.portion_of(level.round() as u64) as usize;
            self.check_at = end.min(now + LEVEL_CHECK_INTERVAL);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::load::Model;

    #[test]
    fn call_is_due_when_caller_became_idle() {
        let profile = "3:1s".parse().unwrap();
        let load = Load::new(Model::Closed, profile);
        let index_allocator = CallIndexAllocator::new(None);
        let mut closed_loop = ClosedLoop::new(
            &load,
            ThreadShard { thread_index: 0, thread_count: 1 },
            &index_allocator,
        );
        // The server handles one call at a time, in 10 ns each.
        let start = |step: u64| match closed_loop.peek(step * 10, 0, 35) {
            Next::Start(due) => {
                closed_loop.advance(due);
                Some(due.at)
            }
            _ => None,
        };
        assert_eq!((0..9).map_while(start).collect::<Vec<_>>(), [0, 0, 0, 10, 20, 30]);
    }
}
