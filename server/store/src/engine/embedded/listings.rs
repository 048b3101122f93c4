//! The snapshots of the listings in progress.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    time::{Duration, Instant},
};

use foldhash::HashMap;
use lsm_tree::MemtableId;

use super::{gaps::Gaps, view::View};
use crate::engine_api::{SNAPSHOT_IDLE_TIMEOUT, SnapshotId};

const MAX_SNAPSHOTS: usize = 16_384;

/// Snapshots of similar age share their memtables. This limits the memory that all of them retain.
const MAX_MEMTABLE_SETS: usize = 8;

/// Limits how long a snapshot prevents the deletion of obsolete files.
const MAX_SNAPSHOT_AGE: Duration = Duration::from_secs(600);

/// At either limit, the least recently used snapshots are evicted.
#[derive(Default)]
pub(super) struct Listings {
    snapshots: HashMap<SnapshotId, RetainedSnapshot>,
    /// Each snapshot's `used_at` and id.
    use_order: BTreeSet<(Instant, SnapshotId)>,
    /// How many snapshots retain each set of memtables.
    memtable_counts: BTreeMap<(MemtableId, Option<MemtableId>), usize>,
}

struct RetainedSnapshot {
    view: Arc<View>,
    gaps: Gaps,
    created_at: Instant,
    used_at: Instant,
}

impl Listings {
    pub(super) fn retain_snapshot(
        &mut self,
        id: SnapshotId,
        view: Arc<View>,
        gaps: Gaps,
        now: Instant,
    ) {
        self.remove_snapshot(id);
        self.insert_snapshot(id, RetainedSnapshot { view, gaps, created_at: now, used_at: now });
        self.evict_snapshots(now);
    }

    pub(super) fn use_snapshot(
        &mut self,
        id: SnapshotId,
        now: Instant,
    ) -> Option<(Arc<View>, Gaps)> {
        self.evict_snapshots(now);
        let snapshot = self.remove_snapshot(id)?;
        if now.saturating_duration_since(snapshot.created_at) > MAX_SNAPSHOT_AGE {
            return None;
        }
        let found = (snapshot.view.clone(), snapshot.gaps.clone());
        self.insert_snapshot(id, RetainedSnapshot { used_at: now, ..snapshot });
        Some(found)
    }

    pub(super) fn evict_snapshots(&mut self, now: Instant) {
        while let Some(&(used_at, id)) = self.use_order.first()
            && (now.saturating_duration_since(used_at) > SNAPSHOT_IDLE_TIMEOUT
                || self.snapshots.len() > MAX_SNAPSHOTS
                || self.memtable_counts.len() > MAX_MEMTABLE_SETS)
        {
            self.remove_snapshot(id);
        }
    }

    fn insert_snapshot(&mut self, id: SnapshotId, snapshot: RetainedSnapshot) {
        *self.memtable_counts.entry(snapshot.view.memtable_ids()).or_default() += 1;
        self.use_order.insert((snapshot.used_at, id));
        self.snapshots.insert(id, snapshot);
    }

    fn remove_snapshot(&mut self, id: SnapshotId) -> Option<RetainedSnapshot> {
        let snapshot = self.snapshots.remove(&id)?;
        self.use_order.remove(&(snapshot.used_at, id));
        *self.memtable_counts.entry(snapshot.view.memtable_ids()).or_insert(1) -= 1;
        self.memtable_counts.retain(|_, count| *count > 0);
        Some(snapshot)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{engine::Embedded, engine_api::Range};

    #[test]
    fn snapshots_are_limited_by_idle_time_age_and_count() {
        let directory = tempfile::tempdir().unwrap();
        let engine = Embedded::open(&directory).unwrap();
        let (_, view, _) = engine.read_page(&Range::full_range(String::new(), 1)).unwrap();
        let create_id = |revision| SnapshotId { revision, settled_millis: 0 };
        let mut listings = Listings::default();
        let start = Instant::now();
        for revision in 0..=MAX_SNAPSHOTS as u64 {
            listings.retain_snapshot(create_id(revision), view.clone(), Gaps::default(), start);
        }
        let mut is_retained =
            |revision, age| listings.use_snapshot(create_id(revision), start + age).is_some();
        assert!(!is_retained(0, Duration::ZERO) && is_retained(1, SNAPSHOT_IDLE_TIMEOUT));
        assert!(!is_retained(2, SNAPSHOT_IDLE_TIMEOUT * 2));
        let last_step =
            (2..100).take_while(|step| is_retained(1, SNAPSHOT_IDLE_TIMEOUT * *step)).last();
        assert_eq!(SNAPSHOT_IDLE_TIMEOUT * last_step.unwrap(), MAX_SNAPSHOT_AGE);
    }
}
