//! Decides whether the tables and the journals together hold every acknowledged batch.

use std::{
    collections::BTreeMap,
    path::{Path, PathBuf},
};

use super::{
    findings::Findings,
    journal::{Batch, Segment},
};
use crate::engine::embedded::{layout::ENTRIES_ID, watermark::Watermark};

/// The start of bytes in a journal that hold no intact batch.
pub(crate) struct CorruptRegion {
    pub(crate) path: PathBuf,
    pub(crate) offset: usize,
}

/// Consumes the segments of all journals in order, and records gaps and corruption.
pub(super) struct ContinuityCheck {
    findings: Findings,
    /// The highest sequence number in the tables and batches so far, for each existing keyspace.
    seqnos: BTreeMap<u64, Option<u64>>,
    /// The regions after the last intact batch.
    corrupt_regions: Vec<CorruptRegion>,
    /// The sequence number of the last intact batch that wrote to `entries`.
    last_seqno: Option<u64>,
    /// The batch count after the last intact batch, unless that batch has format 1.
    batch_count: Option<u64>,
    revision: Option<u64>,
}

impl ContinuityCheck {
    pub(super) fn new(table_seqnos: BTreeMap<u64, Option<u64>>) -> Self {
        Self {
            findings: Findings::default(),
            seqnos: table_seqnos,
            corrupt_regions: Vec::new(),
            last_seqno: None,
            batch_count: None,
            revision: None,
        }
    }

    pub(super) fn add_segment(&mut self, path: &Path, segment: Segment<'_>) {
        match segment {
            Segment::Intact(batch) => self.add_batch(path, &batch),
            Segment::Corrupt { offset } => {
                self.corrupt_regions.push(CorruptRegion { path: path.into(), offset });
            }
        }
    }

    /// Checks the end of the last journal against the `watermark` file at `path`. Also returns
    /// the regions that hold no acknowledged data: those of a torn batch.
    pub(super) fn finish(
        mut self,
        path: &Path,
        watermark: Option<&Watermark>,
    ) -> (Findings, Vec<CorruptRegion>) {
        // After a power failure the file may be older than the last intact batch.
        if let Some(watermark) = watermark
            && self.batch_count <= Some(watermark.batch_count)
        {
            if !self.contains_batches(watermark) {
                self.report_corrupt_regions("in acknowledged writes");
            }
            self.check_watermark(path, watermark);
        }
        (self.findings, self.corrupt_regions)
    }

    fn add_batch(&mut self, path: &Path, batch: &Batch<'_>) {
        let follows_corruption = !self.corrupt_regions.is_empty();
        self.report_corrupt_regions("before intact batches");
        match &batch.previous {
            Some(previous) => self.check_watermark(path, previous),
            None if follows_corruption => self.report_loss(batch.revision),
            None => {}
        }
        // In format 1, a batch without entries can share its number with one after a restart.
        if batch.items.iter().any(|item| item.keyspace_id == ENTRIES_ID) {
            if self.last_seqno >= Some(batch.seqno) {
                self.findings.add_corruption(path, "has batch sequence numbers out of order");
            }
            self.last_seqno = Some(batch.seqno);
        }
        for item in &batch.items {
            if let Some(seqno) = self.seqnos.get_mut(&item.keyspace_id) {
                *seqno = Some(batch.seqno).max(*seqno);
            }
        }
        self.batch_count = batch.previous.as_ref().map(|previous| previous.batch_count + 1);
        self.revision = batch.revision.or(self.revision);
    }

    /// Checks that the batches so far lead to `watermark`, which the file at `path` holds.
    fn check_watermark(&mut self, path: &Path, watermark: &Watermark) {
        if self.batch_count == Some(watermark.batch_count) {
            let expected_seqno = watermark.seqnos.get(&ENTRIES_ID).copied();
            if self.last_seqno != expected_seqno {
                let cause = format!(
                    "disagrees with the sequence number of the journal's batch at revision {}",
                    watermark.revision
                );
                self.findings.add_corruption(path, cause);
                self.last_seqno = expected_seqno;
            }
        } else if !self.contains_batches(watermark) {
            let cause = format!(
                "records acknowledged writes up to revision {}, and some are in no journal or table",
                watermark.revision
            );
            self.findings.add_corruption(path, cause);
            self.report_loss(Some(watermark.revision));
            for (keyspace_id, seqno) in &mut self.seqnos {
                *seqno = watermark.seqnos.get(keyspace_id).copied().max(*seqno);
            }
        }
    }

    fn contains_batches(&self, watermark: &Watermark) -> bool {
        self.batch_count == Some(watermark.batch_count)
            || watermark.seqnos.iter().all(|(keyspace_id, &expected)| {
                self.seqnos.get(keyspace_id).is_none_or(|&seqno| seqno >= Some(expected))
            })
    }

    fn report_corrupt_regions(&mut self, position: &str) {
        for CorruptRegion { path, offset } in self.corrupt_regions.drain(..) {
            self.findings.add_corruption(&path, format!("is corrupt at byte {offset}, {position}"));
        }
    }

    fn report_loss(&mut self, last_revision: Option<u64>) {
        let start = self.revision.map(|revision| format!(" after revision {revision}"));
        let end = last_revision.map(|revision| format!(" up to revision {revision}"));
        self.findings.losses.push(format!(
            "the writes and idempotency records{}{} that no table holds",
            start.unwrap_or_default(),
            end.unwrap_or_default(),
        ));
    }
}
