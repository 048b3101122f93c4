//! Decides which entries form a batch, and when. A state machine without a clock or a lock.

use std::{
    collections::VecDeque,
    time::{Duration, Instant},
};

/// See the methods of [`Builder`](super::Builder).
#[derive(Clone, Copy, Debug)]
pub(super) struct QueueLimits {
    pub(super) max_items: usize,
    pub(super) max_bytes: usize,
    pub(super) max_queued_items: usize,
    pub(super) max_queued_bytes: usize,
    pub(super) linger: Duration,
}

impl Default for QueueLimits {
    fn default() -> Self {
        Self {
            max_items: 1024,
            max_bytes: 8 << 20,
            max_queued_items: 65_536,
            max_queued_bytes: 128 << 20,
            linger: Duration::ZERO,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Readiness {
    /// A batch can be taken.
    Ready,
    /// No batch is ready before this time, unless another entry arrives.
    Pending(Option<Instant>),
    /// The queue is closed and empty.
    Closed,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum PushError {
    Full,
    Closed,
}

struct Entry<E> {
    value: E,
    byte_count: usize,
    flush_at: Instant,
}

pub(super) struct BatchQueue<E> {
    limits: QueueLimits,
    entries: VecDeque<Entry<E>>,
    byte_count: usize,
    /// The earliest `flush_at` of the entries, whenever they are fewer than a full batch.
    flush_at: Option<Instant>,
    /// The longest recent batch.
    batch_duration: Duration,
    is_closed: bool,
}

impl<E> BatchQueue<E> {
    pub(super) fn new(limits: QueueLimits) -> Self {
        Self {
            limits,
            entries: VecDeque::new(),
            byte_count: 0,
            flush_at: None,
            batch_duration: Duration::ZERO,
            is_closed: false,
        }
    }

    /// Returns whether a batch is now ready sooner, so that a worker must be woken.
    pub(super) fn push(
        &mut self,
        value: E,
        byte_count: usize,
        deadline: Option<Instant>,
        now: Instant,
    ) -> Result<bool, (E, PushError)> {
        if self.is_closed {
            return Err((value, PushError::Closed));
        }
        // An empty queue accepts an entry of any size, which could otherwise never run.
        let free_bytes = self.limits.max_queued_bytes.checked_sub(self.byte_count);
        if self.entries.len() >= self.limits.max_queued_items
            || (free_bytes < Some(byte_count) && !self.entries.is_empty())
        {
            return Err((value, PushError::Full));
        }
        let was_full = self.has_full_batch();
        let flush_at = now + self.compute_linger(deadline, now);
        let is_earliest = self.flush_at.is_none_or(|earliest| flush_at < earliest);
        if is_earliest {
            self.flush_at = Some(flush_at);
        }
        self.entries.push_back(Entry { value, byte_count, flush_at });
        self.byte_count += byte_count;
        Ok(!was_full && (is_earliest || self.has_full_batch()))
    }

    /// An entry lingers for at most half of the time that its batch would leave before `deadline`.
    fn compute_linger(&self, deadline: Option<Instant>, now: Instant) -> Duration {
        let slack = deadline.map_or(Duration::MAX, |deadline| {
            deadline.saturating_duration_since(now).saturating_sub(self.batch_duration)
        });
        self.limits.linger.min(slack / 2)
    }

    /// A full queue counts too, since lingering could add nothing.
    fn has_full_batch(&self) -> bool {
        let QueueLimits { max_items, max_bytes, max_queued_items, max_queued_bytes, .. } =
            self.limits;
        self.entries.len() >= max_items.min(max_queued_items)
            || self.byte_count >= max_bytes.min(max_queued_bytes)
    }

    pub(super) fn get_readiness(&self, now: Instant) -> Readiness {
        match self.flush_at {
            None if self.is_closed => Readiness::Closed,
            Some(flush_at) if flush_at <= now || self.is_closed || self.has_full_batch() => {
                Readiness::Ready
            }
            flush_at => Readiness::Pending(flush_at),
        }
    }

    /// The number of entries in the next batch, if none is skipped and bytes do not limit it.
    pub(super) fn estimate_batch_items(&self) -> usize {
        self.entries.len().min(self.limits.max_items)
    }

    /// Passes the oldest entries to `accept` until a batch is full. An entry for which it returns
    /// `false` is removed without counting toward the batch.
    pub(super) fn take_batch(&mut self, mut accept: impl FnMut(E) -> bool) {
        let QueueLimits { max_items, max_bytes, .. } = self.limits;
        let (mut item_count, mut batch_bytes) = (0, 0);
        while item_count < max_items
            && let Some(entry) = self.entries.pop_front_if(|entry| {
                item_count == 0 || batch_bytes + entry.byte_count <= max_bytes
            })
        {
            self.byte_count -= entry.byte_count;
            if accept(entry.value) {
                item_count += 1;
                batch_bytes += entry.byte_count;
            }
        }
        self.flush_at = self.entries.iter().take(max_items).map(|entry| entry.flush_at).min();
    }

    pub(super) fn record_batch_duration(&mut self, duration: Duration) {
        self.batch_duration = duration.max(self.batch_duration * 7 / 8);
    }

    /// Refuses further entries. Those that are queued stop lingering.
    pub(super) fn close(&mut self) {
        self.is_closed = true;
    }

    /// Closes the queue, and removes every entry.
    pub(super) fn abort(&mut self) -> impl Iterator<Item = E> + use<E> {
        let aborted = std::mem::replace(self, Self { is_closed: true, ..Self::new(self.limits) });
        aborted.entries.into_iter().map(|entry| entry.value)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const MILLISECOND: Duration = Duration::from_millis(1);

    /// Skips negative entries.
    fn take_batch(queue: &mut BatchQueue<i32>) -> Vec<i32> {
        let mut batch = Vec::new();
        queue.take_batch(|value| (value >= 0).then(|| batch.push(value)).is_some());
        batch
    }

    fn new_lingering_queue(max_items: usize) -> BatchQueue<i32> {
        let linger = 100 * MILLISECOND;
        BatchQueue::new(QueueLimits { max_items, max_bytes: 100, linger, ..QueueLimits::default() })
    }

    #[test]
    fn without_linger_only_the_first_entry_wakes_a_worker() {
        let (mut queue, now) = (BatchQueue::new(QueueLimits::default()), Instant::now());
        assert_eq!(queue.get_readiness(now), Readiness::Pending(None));
        assert_eq!([1, 2].map(|value| queue.push(value, 0, None, now)), [Ok(true), Ok(false)]);
        assert_eq!(queue.get_readiness(now), Readiness::Ready);
        assert_eq!(take_batch(&mut queue), [1, 2]);
        assert_eq!(queue.get_readiness(now), Readiness::Pending(None));
    }

    #[test]
    fn batches_keep_order_and_limits_and_do_not_count_skipped_entries() {
        let (mut queue, now) = (new_lingering_queue(3), Instant::now());
        let entries = [(1, 0), (-1, 90), (2, 50), (3, 0), (4, 60), (5, 41), (6, 500), (7, 0)];
        for (value, byte_count) in entries {
            queue.push(value, byte_count, None, now).unwrap();
        }
        for expected in [&[1, 2, 3][..], &[4], &[5], &[6]] {
            assert_eq!(queue.get_readiness(now), Readiness::Ready);
            assert_eq!(take_batch(&mut queue), expected);
        }
        assert_eq!(queue.get_readiness(now), Readiness::Pending(Some(now + 100 * MILLISECOND)));
    }

    #[test]
    fn linger_runs_from_the_oldest_entry_and_ends_when_the_batch_is_full() {
        let (mut queue, now) = (new_lingering_queue(3), Instant::now());
        assert_eq!(queue.push(1, 0, None, now), Ok(true));
        assert_eq!(queue.push(2, 0, None, now + 50 * MILLISECOND), Ok(false));
        let flush_at = now + 100 * MILLISECOND;
        assert_eq!(queue.get_readiness(flush_at - MILLISECOND), Readiness::Pending(Some(flush_at)));
        assert_eq!(queue.get_readiness(flush_at), Readiness::Ready);
        assert_eq!(queue.push(3, 0, None, now + 60 * MILLISECOND), Ok(true));
        assert_eq!(queue.get_readiness(now + 60 * MILLISECOND), Readiness::Ready);
    }

    #[test]
    fn earliest_deadline_shortens_linger_by_the_batch_duration() {
        let (mut queue, now) = (new_lingering_queue(9), Instant::now());
        queue.record_batch_duration(20 * MILLISECOND);
        for (timeout_millis, linger_millis, is_sooner) in
            [(900, 100, true), (60, 20, true), (80, 20, false), (10, 0, true)]
        {
            let deadline = now + timeout_millis * MILLISECOND;
            assert_eq!(queue.push(1, 0, Some(deadline), now), Ok(is_sooner));
            assert_eq!(queue.flush_at, Some(now + linger_millis * MILLISECOND));
        }
    }

    #[test]
    fn full_queue_refuses_entries_and_does_not_linger() {
        let limits = new_lingering_queue(9).limits;
        let limits = QueueLimits { max_queued_items: 2, max_queued_bytes: 10, ..limits };
        let (mut queue, now) = (BatchQueue::new(limits), Instant::now());
        assert_eq!(queue.push(1, usize::MAX, None, now), Ok(true));
        assert_eq!(queue.push(2, 1, None, now), Err((2, PushError::Full)));
        assert_eq!(take_batch(&mut queue), [1]);
        let results = [3, 4, 5].map(|value| queue.push(value, 1, None, now));
        assert_eq!(results, [Ok(true), Ok(true), Err((5, PushError::Full))]);
        assert_eq!(queue.get_readiness(now), Readiness::Ready);
    }

    #[test]
    fn closed_queue_refuses_entries_and_flushes_the_rest() {
        let (mut queue, now) = (new_lingering_queue(9), Instant::now());
        queue.push(1, 0, None, now).unwrap();
        queue.close();
        assert_eq!(queue.push(2, 0, None, now), Err((2, PushError::Closed)));
        assert_eq!(queue.get_readiness(now), Readiness::Ready);
        assert_eq!(take_batch(&mut queue), [1]);
        assert_eq!(queue.get_readiness(now), Readiness::Closed);
    }
}
