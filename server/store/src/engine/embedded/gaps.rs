//! A cache of key ranges that hold no live key, but many deleted or expired ones.
//!
//! An LSM tree iterates over tombstones until a compaction evicts them, so the head of a queue would
//! cost as much as all its recently finished jobs. With this cache, one scan pays for them and later
//! scans seek past them.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use fjall::Slice;

use crate::engine_api::compute_successor;

/// A range that is cheaper to scan is not worth a seek.
pub(super) const MIN_GAP_COST: Duration = Duration::from_micros(50);

const MAX_GAPS: usize = 64;

/// A full cache evicts older gaps first, so that unused ones do not fill it permanently.
const MAX_GAP_AGE: Duration = Duration::from_secs(60);

/// The keys from `start` up to, but excluding, `end`.
#[derive(Clone, Debug)]
pub(super) struct Gap {
    pub(super) start: Slice,
    pub(super) end: Slice,
    /// The time that scanning the range took.
    pub(super) cost: Duration,
    pub(super) found_at: Instant,
}

/// Sorted and disjoint gaps. A clone is a snapshot.
#[derive(Clone, Default)]
pub(super) struct Gaps(Arc<Vec<Gap>>);

impl Gaps {
    pub(super) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Returns the first gap that contains `key` or follows it.
    pub(super) fn find_next(&self, key: &[u8]) -> Option<&Gap> {
        self.0.get(self.find_index(key))
    }

    /// Adds `gap`, merged with the gaps that it touches.
    pub(super) fn insert(&mut self, mut gap: Gap) {
        let gaps = Arc::make_mut(&mut self.0);
        let first_index = gaps.partition_point(|other| other.end < gap.start);
        let end_index = gaps.partition_point(|other| other.start <= gap.end);
        for other in gaps.drain(first_index..end_index) {
            gap.start = gap.start.min(other.start);
            gap.end = gap.end.max(other.end);
            gap.cost += other.cost;
        }
        let now = gap.found_at;
        gaps.insert(first_index, gap);
        let get_priority =
            |gap: &Gap| (now.saturating_duration_since(gap.found_at) < MAX_GAP_AGE, gap.cost);
        if gaps.len() > MAX_GAPS
            && let Some(index) = (0..gaps.len()).min_by_key(|&index| get_priority(&gaps[index]))
        {
            gaps.remove(index);
        }
    }

    /// Splits the gap that contains `key`, which is now live.
    pub(super) fn exclude_key(&mut self, key: &[u8]) {
        let index = self.find_index(key);
        if self.0.get(index).is_none_or(|gap| *gap.start > *key) {
            return;
        }
        let gap = Arc::make_mut(&mut self.0).remove(index);
        let before = Gap { end: key.into(), ..gap.clone() };
        // Appends split the last part repeatedly, and halving its cost limits how often.
        let after = Gap { start: compute_successor(key).into(), cost: gap.cost / 2, ..gap };
        for part in [before, after] {
            if part.start < part.end && part.cost >= MIN_GAP_COST {
                self.insert(part);
            }
        }
    }

    fn find_index(&self, key: &[u8]) -> usize {
        self.0.partition_point(|gap| *gap.end <= *key)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn create_gap(start: &str, end: &str, cost_millis: u64) -> Gap {
        let cost = Duration::from_millis(cost_millis);
        Gap { start: start.into(), end: end.into(), cost, found_at: Instant::now() }
    }

    fn list_bounds(gaps: &Gaps) -> Vec<(&[u8], &[u8])> {
        gaps.0.iter().map(|gap| (&*gap.start, &*gap.end)).collect()
    }

    #[test]
    fn adjacent_gaps_merge_and_a_put_splits_them() {
        let mut gaps = Gaps::default();
        for (start, end) in [("b", "d"), ("f", "h"), ("d", "f")] {
            gaps.insert(create_gap(start, end, 1));
        }
        let snapshot = gaps.clone();
        ["a", "b", "e", "h"].iter().for_each(|key| gaps.exclude_key(key.as_bytes()));
        assert_eq!(list_bounds(&snapshot), [(&b"b"[..], &b"h"[..])]);
        assert_eq!(list_bounds(&gaps), [(&b"b\0"[..], &b"e"[..]), (b"e\0", b"h")]);
    }

    #[test]
    fn full_cache_evicts_cheapest_gap() {
        let mut gaps = Gaps::default();
        gaps.insert(create_gap("a", "b", 100));
        (0..200).for_each(|index| {
            gaps.insert(create_gap(&format!("k{index:03}a"), &format!("k{index:03}b"), 1))
        });
        assert_eq!((gaps.0.len(), &*gaps.0[0].start), (MAX_GAPS, &b"a"[..]));
    }
}
