//! Publishes the snapshot that serves reads, together with the gaps that are valid for it.

use std::sync::Arc;

use fjall::Slice;
use parking_lot::{Mutex, RwLock};

use super::{
    gaps::{Gap, Gaps},
    read_snapshot::ReadSnapshot,
};
use crate::engine_api::{Change, Range, compute_prefix_end};

pub(super) struct Publisher {
    /// Taken between batches. fjall's own reads, and even new snapshots, can see part of a batch
    /// while it is being applied.
    snapshot: RwLock<Arc<ReadSnapshot>>,
    /// Locked while `snapshot` is replaced.
    scans: Mutex<ScanState>,
}

#[derive(Default)]
struct ScanState {
    gaps: Gaps,
    active_scans: Vec<ActiveScan>,
    next_scan_id: u64,
}

struct ActiveScan {
    id: u64,
    start: Vec<u8>,
    /// Lowered to each key that is put after the scan's snapshot. The gaps that the scan finds are
    /// still valid below it.
    valid_end: Vec<u8>,
}

/// A scan in progress, which may report the gaps that it finds.
pub(super) struct ScanGuard<'a> {
    publisher: &'a Publisher,
    id: u64,
    pub(super) found_gaps: Vec<Gap>,
}

impl Publisher {
    pub(super) fn new(snapshot: ReadSnapshot) -> Self {
        Self { snapshot: RwLock::new(Arc::new(snapshot)), scans: Mutex::default() }
    }

    pub(super) fn current_snapshot(&self) -> Arc<ReadSnapshot> {
        self.snapshot.read().clone()
    }

    /// Publishes `snapshot`, which differs from the current one by `changes` and by deletes.
    pub(super) fn publish(&self, snapshot: ReadSnapshot, changes: &[Change]) {
        let snapshot = Arc::new(snapshot);
        let mut scans = self.scans.lock();
        if !scans.gaps.is_empty() || !scans.active_scans.is_empty() {
            for key in changes
                .iter()
                .filter(|change| change.value.is_some())
                .map(|change| change.key.as_bytes())
            {
                scans.gaps.exclude_key(key);
                for scan in &mut scans.active_scans {
                    if (&scan.start[..]..&scan.valid_end[..]).contains(&key) {
                        scan.valid_end = key.into();
                    }
                }
            }
        }
        let _previous = std::mem::replace(&mut *self.snapshot.write(), snapshot);
        drop(scans);
    }

    /// Returns the current snapshot and its gaps, for a scan of `range`.
    pub(super) fn begin_scan(&self, range: &Range) -> (Arc<ReadSnapshot>, Gaps, ScanGuard<'_>) {
        let (start, valid_end) = (range.compute_start(), compute_prefix_end(&range.prefix));
        let mut scans = self.scans.lock();
        let id = scans.next_scan_id;
        scans.next_scan_id += 1;
        scans.active_scans.push(ActiveScan { id, start, valid_end });
        (
            self.current_snapshot(),
            scans.gaps.clone(),
            ScanGuard { publisher: self, id, found_gaps: Vec::new() },
        )
    }
}

impl Drop for ScanGuard<'_> {
    fn drop(&mut self) {
        let ScanState { gaps, active_scans, .. } = &mut *self.publisher.scans.lock();
        let Some(scan) = active_scans.extract_if(.., |scan| scan.id == self.id).next() else {
            return;
        };
        for gap in self.found_gaps.drain(..) {
            let end = gap.end.min(Slice::from(&scan.valid_end[..]));
            if gap.start < end {
                gaps.insert(Gap { end, ..gap });
            }
        }
    }
}
