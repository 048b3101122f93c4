//! The most recent batches, from which a subscription resumes.

use std::collections::VecDeque;

use smallvec::SmallVec;

use crate::events::{EventLog, MAX_HISTORY_BYTES};

/// Limits the memory that one slow subscriber retains beyond the history, unless one batch is larger.
const MAX_READ_BYTES: usize = 256 << 10;

/// A subscription that keeps up reads one batch at a time, which then needs no allocation.
pub(crate) type Batches = SmallVec<EventLog, 1>;

#[derive(Default)]
pub(super) struct History {
    /// Each batch follows the previous one without a gap.
    batches: VecDeque<EventLog>,
    size_bytes: usize,
    revision: u64,
}

impl History {
    /// Creates an empty history that ends at `revision`.
    pub(super) fn new(revision: u64) -> Self {
        Self { revision, ..Self::default() }
    }

    pub(super) fn revision(&self) -> u64 {
        self.revision
    }

    /// The history is complete after this revision.
    pub(super) fn start_revision(&self) -> u64 {
        self.batches.front().map_or(self.revision, |batch| batch.previous_revision)
    }

    pub(super) fn push_batch(&mut self, batch: EventLog) {
        self.size_bytes += batch.size_bytes();
        while self.size_bytes > MAX_HISTORY_BYTES
            && let Some(evicted) = self.batches.pop_front()
        {
            self.size_bytes -= evicted.size_bytes();
        }
        self.revision = batch.revision;
        self.batches.push_back(batch);
    }

    /// Returns the first batches that have changes after `revision`. Returns `None` if `revision`
    /// is outside the history or was skipped, as a revision lost in a rewind is.
    pub(super) fn read_after(&self, revision: u64) -> Option<Batches> {
        if revision == self.revision {
            return Some(Batches::new());
        }
        let index = match self.batches.back() {
            Some(last) if last.previous_revision == revision => self.batches.len() - 1,
            _ => self.batches.partition_point(|batch| batch.revision <= revision),
        };
        self.batches.get(index).filter(|batch| batch.contains_revision(revision))?;
        let mut read_bytes = 0;
        let batches = self.batches.range(index..).take_while(|batch| {
            let is_first = read_bytes == 0;
            read_bytes += batch.size_bytes();
            is_first || read_bytes <= MAX_READ_BYTES
        });
        Some(batches.cloned().collect())
    }
}
