//! Range reads of a [`View`].

use std::{iter::Peekable, sync::Arc, time::Instant};

use bytes::Bytes;
use fjall::{Keyspace, SeqNo, Slice};
use lsm_tree::{AbstractTree, Guard};
use tokio::sync::oneshot;

use super::{
    gaps::{Gap, Gaps, MIN_GAP_COST},
    layout::{decode, to_read_error},
    view::{Items, View, is_deleted},
};
use crate::engine_api::{
    ENTRY_OVERHEAD_BYTES, EngineError, Page, RECORD_PAGE_BYTES, Range, ReadPoint, Snapshot,
    StoredRecord, StoredValue, compute_prefix_end, compute_successor,
};

/// A scan of uncached blocks is slow at every step, so only its most expensive gaps are reported.
const MAX_FOUND_GAPS: usize = 4;

pub(super) struct Cursor {
    view: Arc<View>,
    gaps: Gaps,
    range: Range,
    now_millis: u64,
    settled_millis: u64,
    /// The items up to the next gap.
    items: Items,
    /// Where the range continues after `items`, if it does.
    next_start: Option<Slice>,
    /// The key of the last live entry that was read.
    last_key: Option<Slice>,
    /// An entry that did not fit in the previous page.
    peeked: Option<(Slice, StoredValue)>,
    pub(super) found_gaps: Vec<Gap>,
}

impl Cursor {
    /// The cursor skips `gaps`, and the keys that expired by `settled_millis`.
    pub(super) fn new(
        view: Arc<View>,
        gaps: Gaps,
        range: Range,
        now_millis: u64,
        settled_millis: u64,
    ) -> Self {
        Self {
            view,
            gaps,
            now_millis,
            settled_millis,
            items: Box::new(std::iter::empty()),
            next_start: Some(range.compute_start().into()),
            range,
            last_key: None,
            peeked: None,
            found_gaps: Vec::new(),
        }
    }

    pub(super) fn read_page(&mut self) -> Result<Page, EngineError> {
        let Range { keys_only, max_entries, max_bytes, .. } = self.range;
        let read_point = ReadPoint { revision: self.view.revision, now_millis: self.now_millis };
        let mut page = Page { read_point, settled_millis: self.settled_millis, ..Page::default() };
        let mut bytes = 0;
        while let Some((key, mut stored)) = self.read_entry()? {
            bytes +=
                key.len() + ENTRY_OVERHEAD_BYTES + if keys_only { 0 } else { stored.value_bytes };
            if page.entries.len() == max_entries || bytes > max_bytes {
                self.peeked = Some((key, stored));
                return Ok(Page { has_more: true, ..page });
            }
            if keys_only {
                stored.value = Bytes::new();
            } else if stored.is_value_omitted() {
                self.view.load_value(&key, &mut stored)?;
            }
            page.entries.push((String::from_utf8(key.to_vec()).map_err(to_read_error)?, stored));
        }
        Ok(page)
    }

    /// Counts the remaining keys on a blocking thread, which stops if the future is dropped.
    pub(super) async fn count(mut self) -> Result<u64, EngineError> {
        let (sender, receiver) = oneshot::channel();
        tokio::task::spawn_blocking(move || {
            let entries = std::iter::from_fn(|| self.read_entry().transpose());
            let count = entries
                .take_while(|_| !sender.is_closed())
                .try_fold(0, |count, entry| entry.map(|_| count + 1));
            let _ = sender.send(count);
        });
        receiver.await.map_err(to_read_error)?
    }

    /// Returns the next live entry, without a separated value. Records a gap if that was slow.
    fn read_entry(&mut self) -> Result<Option<(Slice, StoredValue)>, EngineError> {
        if self.peeked.is_some() {
            return Ok(self.peeked.take());
        }
        let found_at = Instant::now();
        let entry = self.skip_to_live_entry()?;
        let cost = found_at.elapsed();
        let key = entry.as_ref().map(|(key, _)| key.clone());
        if cost >= MIN_GAP_COST {
            let start = self
                .last_key
                .as_deref()
                .map_or_else(|| self.range.compute_start(), compute_successor);
            let end = key.clone().unwrap_or_else(|| compute_prefix_end(&self.range.prefix).into());
            let index = self.found_gaps.partition_point(|gap| gap.cost > cost);
            self.found_gaps.insert(index, Gap { start: start.into(), end, cost, found_at });
            self.found_gaps.truncate(MAX_FOUND_GAPS);
        }
        self.last_key = key.or(self.last_key.take());
        Ok(entry)
    }

    fn skip_to_live_entry(&mut self) -> Result<Option<(Slice, StoredValue)>, EngineError> {
        loop {
            for item in &mut self.items {
                let (key, encoded) = item.map_err(to_read_error)?;
                let stored = decode(encoded)?;
                if !stored.has_expired(self.settled_millis)
                    && !is_deleted(&self.view.deleted_prefixes, &key, &stored)
                {
                    return Ok(Some((key, stored)));
                }
            }
            let Some(start) = self.next_start.take() else { return Ok(None) };
            let range_end = compute_prefix_end(&self.range.prefix);
            let gap = self.gaps.find_next(&start).filter(|gap| *gap.start < *range_end);
            self.next_start = gap.map(|gap| gap.end.clone()).filter(|end| **end < *range_end);
            let end = gap.map_or(&*range_end, |gap| &gap.start);
            if *start < *end {
                self.items = self.view.entries.read_range(&start, end);
            }
        }
    }
}

/// The entries of a range and all idempotency records, at one revision.
pub(super) struct EmbeddedSnapshot {
    entries: Cursor,
    records: Peekable<Items>,
    /// Keeps the files of a dropped keyspace on disk, since fjall deletes them with the last
    /// handle.
    _record_keyspaces: Vec<Keyspace>,
}

impl EmbeddedSnapshot {
    /// A fjall snapshot must be open at `seqno` during this call.
    pub(super) fn new(entries: Cursor, record_keyspaces: Vec<Keyspace>, seqno: SeqNo) -> Self {
        let iterators: Vec<_> =
            record_keyspaces.iter().map(|keyspace| keyspace.tree.iter(seqno, None)).collect();
        let records: Items = Box::new(iterators.into_iter().flatten().map(Guard::into_inner));
        Self { entries, records: records.peekable(), _record_keyspaces: record_keyspaces }
    }
}

#[tonic::async_trait]
impl Snapshot for EmbeddedSnapshot {
    async fn next_page(&mut self) -> Result<Page, EngineError> {
        self.entries.read_page()
    }

    async fn next_records(&mut self) -> Result<Vec<StoredRecord>, EngineError> {
        let mut records = Vec::new();
        let mut page_bytes = 0;
        while let Some(item) = self.records.next_if(|item| {
            page_bytes += item.as_ref().map_or(0, |(id, body)| id.len() + body.len());
            records.is_empty() || page_bytes <= RECORD_PAGE_BYTES
        }) {
            let (id, body) = item.map_err(to_read_error)?;
            records.push(StoredRecord { id: Bytes::from_owner(id), body: Bytes::from_owner(body) });
        }
        Ok(records)
    }

    fn blocks_garbage_collection(&self) -> bool {
        false
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::engine::{Change, Embedded, Engine, ReadSet, WriteSet};

    const KEY_COUNT: u64 = 50;

    fn overwrite_all(engine: &Embedded, round: u8) {
        let change = |revision| Change {
            key: format!("{:02}", revision % KEY_COUNT),
            revision,
            value: Some(vec![round; 4000].into()),
            expires_at_millis: 0,
        };
        let result = engine.transact(&ReadSet::default(), &mut |read_results| WriteSet {
            revision: read_results.revision + KEY_COUNT,
            entries: (1..=KEY_COUNT).map(|step| change(read_results.revision + step)).collect(),
            ..WriteSet::default()
        });
        result.unwrap();
    }

    fn write_keys(
        engine: &Embedded,
        keys: impl Iterator<Item = u32> + Clone,
        value: Option<Bytes>,
    ) {
        let result = engine.transact(&ReadSet::default(), &mut |read_results| {
            let revision = read_results.revision + 1;
            let create_change = |index| Change {
                key: format!("{index:05}"),
                revision,
                value: value.clone(),
                expires_at_millis: 0,
            };
            WriteSet {
                revision,
                entries: keys.clone().map(create_change).collect(),
                ..WriteSet::default()
            }
        });
        result.unwrap();
    }

    #[test]
    fn tombstones_become_a_gap_that_hides_no_later_put() {
        let directory = tempfile::tempdir().unwrap();
        let engine = Embedded::open(&directory).unwrap();
        let range = Range::full_range(String::new(), 10);
        let list_keys =
            || engine.read_page(&range).unwrap().0.entries.into_iter().map(|(key, _)| key);
        write_keys(&engine, [0, 20_000].into_iter(), Some(Bytes::new()));
        write_keys(&engine, 1..20_000, None);

        // This scan finds the gap in a snapshot that precedes a put into it.
        let (read_snapshot, gaps, mut scan) = engine.publisher.begin_scan(&range);
        write_keys(&engine, 15_000..15_001, Some(Bytes::new()));
        let mut cursor = Cursor::new(read_snapshot.view().clone(), gaps, range.clone(), 0, 0);
        assert_eq!(cursor.read_page().unwrap().entries.len(), 2);
        scan.found_gaps = cursor.found_gaps;
        drop(scan);
        let (_, _, gaps) = engine.read_page(&range).unwrap();
        assert_eq!(&*gaps.find_next(b"00001").unwrap().end, b"15000");

        write_keys(&engine, 7000..7001, Some(Bytes::new()));
        assert_eq!(list_keys().collect::<Vec<_>>(), ["00000", "07000", "15000", "20000"]);
    }

    #[tokio::test]
    async fn snapshot_survives_compaction_without_retaining_later_memtables() {
        const ROUND_COUNT: u8 = 20;
        let directory = tempfile::tempdir().unwrap();
        let engine = Embedded::open(&directory).unwrap();
        overwrite_all(&engine, 0);
        let entries = engine.writer.lock().storage.entries.clone();
        entries.rotate_memtable_and_wait().unwrap();
        engine.run_maintenance().unwrap();
        let mut snapshot = engine.snapshot(Range::full_range(String::new(), 100)).await.unwrap();
        for round in 1..=ROUND_COUNT {
            overwrite_all(&engine, round);
            entries.rotate_memtable_and_wait().unwrap();
            entries.major_compact().unwrap();
        }
        // Each retained version of the tree keeps its memtables in memory.
        let retained_version_count = entries.tree.version_free_list_len();
        assert!(retained_version_count < ROUND_COUNT.into(), "{retained_version_count}");
        let page = snapshot.next_page().await.unwrap();
        assert_eq!((page.entries.len() as u64, page.read_point.revision), (KEY_COUNT, KEY_COUNT));
        assert!(page.entries.iter().all(|(_, stored)| stored.value[0] == 0));
    }
}
