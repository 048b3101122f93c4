//! [`Embedded`] and its implementation of [`Engine`].

use std::{collections::VecDeque, path::Path, sync::Arc, time::Instant};

use bytes::Bytes;
use parking_lot::Mutex;

use super::{
    cursor::{Cursor, EmbeddedSnapshot},
    directory::Directory,
    error::{OpenError, OpenErrorKind},
    gaps::Gaps,
    layout::to_read_error,
    listings::Listings,
    publisher::Publisher,
    read_snapshot::ReadSnapshot,
    reclaimer::Reclaimer,
    startup::open_directory,
    view::View,
    writer::Writer,
};
use crate::{
    clock::{StoreClock, read_wall_millis},
    engine_api::{
        ChangeFeed, Engine, EngineError, EventLog, ExpiredKeys, Lookup, MAX_BATCH_READ_BYTES,
        MAX_COUNTER_BYTES, Page, Range, ReadPoint, ReadResults, ReadSet, Snapshot, SnapshotId,
        StoredValue, WriteSet,
    },
};

/// An engine that keeps its data in a directory, which one process at a time can use.
pub struct Embedded {
    _reclaimer: Reclaimer,
    listings: Mutex<Listings>,
    pub(super) publisher: Arc<Publisher>,
    pub(super) writer: Mutex<Writer>,
    /// The batches that the journals held at startup, until they are published.
    recovered_history: Mutex<VecDeque<EventLog>>,
    clock: StoreClock,
    /// Last, so that it stays locked until the database is closed.
    directory: Directory,
}

impl Embedded {
    /// Opens the data directory at `path`, creating it if it is missing. If it is corrupt, fails
    /// without changing it.
    pub fn open(path: impl AsRef<Path>) -> Result<Self, OpenError> {
        let path = path.as_ref();
        Self::try_open(path).map_err(|kind| OpenError::new(path, kind))
    }

    fn try_open(path: &Path) -> Result<Self, OpenErrorKind> {
        let (directory, storage, history) = open_directory(path)?;
        let writer = Writer::new(storage, directory.database_path())?;
        let clock = StoreClock::new(writer.checkpoint.extrapolate(read_wall_millis()));
        let publisher = Arc::new(Publisher::new(writer.create_snapshot(clock.now_millis())));
        Ok(Self {
            _reclaimer: Reclaimer::start(writer.storage.database.clone(), publisher.clone())?,
            listings: Mutex::default(),
            publisher,
            writer: Mutex::new(writer),
            recovered_history: Mutex::new(history),
            clock,
            directory,
        })
    }

    /// Closes the database, and returns its directory, which is still locked.
    pub(super) fn into_directory(self) -> Directory {
        self.directory
    }

    /// Reads the first page of `range`. Also returns what reading its next pages needs.
    pub(super) fn read_page(&self, range: &Range) -> Result<(Page, Arc<View>, Gaps), EngineError> {
        let (read_snapshot, gaps, mut scan) = self.publisher.begin_scan(range);
        let view = read_snapshot.view().clone();
        let mut cursor = self.create_cursor(read_snapshot, gaps.clone(), range.clone());
        let page = cursor.read_page()?;
        scan.found_gaps = cursor.found_gaps;
        Ok((page, view, gaps))
    }

    fn create_cursor(&self, read_snapshot: Arc<ReadSnapshot>, gaps: Gaps, range: Range) -> Cursor {
        let view = read_snapshot.view().clone();
        Cursor::new(view, gaps, range, self.clock.now_millis(), read_snapshot.settled_millis)
    }
}

#[tonic::async_trait]
impl Engine for Embedded {
    fn subscribe_changes(&self, feed: ChangeFeed) {
        let history = std::mem::take(&mut *self.recovered_history.lock());
        let revision = self.publisher.current_snapshot().revision;
        feed.skip_to(history.front().map_or(revision, |first| first.previous_revision));
        history.into_iter().for_each(|batch| feed.publish_changes(batch));
        if feed.revision() != revision {
            feed.skip_to(revision);
        }
    }

    async fn revision(&self) -> Result<u64, EngineError> {
        Ok(self.publisher.current_snapshot().revision)
    }

    async fn get(&self, key: &str) -> Result<Lookup, EngineError> {
        let read_snapshot = self.publisher.current_snapshot();
        let read_point =
            ReadPoint { revision: read_snapshot.revision, now_millis: self.clock.now_millis() };
        let mut stored = read_snapshot.get(key)?;
        if let Some(stored) = &mut stored {
            read_snapshot.load_value(key, stored)?;
        }
        Ok(Lookup { read_point, stored })
    }

    async fn scan(&self, range: &Range) -> Result<Page, EngineError> {
        let (page, view, gaps) = self.read_page(range)?;
        if page.has_more {
            self.listings.lock().retain_snapshot(page.snapshot_id(), view, gaps, Instant::now());
        }
        Ok(page)
    }

    async fn scan_at(
        &self,
        range: &Range,
        snapshot: SnapshotId,
    ) -> Result<Option<Page>, EngineError> {
        let retained = self.listings.lock().use_snapshot(snapshot, Instant::now());
        let Some((view, gaps)) = retained else { return Ok(None) };
        let now_millis = self.clock.now_millis();
        Cursor::new(view, gaps, range.clone(), now_millis, snapshot.settled_millis)
            .read_page()
            .map(Some)
    }

    async fn count(&self, prefix: &str) -> Result<u64, EngineError> {
        let range = Range::full_range(prefix.into(), 0);
        self.create_cursor(self.publisher.current_snapshot(), Gaps::default(), range).count().await
    }

    async fn snapshot(&self, range: Range) -> Result<Box<dyn Snapshot>, EngineError> {
        // The lock prevents a batch from adding a generation between these two reads.
        let writer = self.writer.lock();
        let record_keyspaces = writer.storage.generations.keyspaces().cloned().collect();
        let read_snapshot = self.publisher.current_snapshot();
        let entries = self.create_cursor(read_snapshot.clone(), Gaps::default(), range);
        Ok(Box::new(EmbeddedSnapshot::new(
            entries,
            record_keyspaces,
            read_snapshot.snapshot.seqno(),
        )))
    }

    fn transact(
        &self,
        read_set: &ReadSet<'_>,
        decide: &mut dyn FnMut(ReadResults) -> WriteSet,
    ) -> Result<WriteSet, EngineError> {
        let mut writer = self.writer.lock();
        let read_snapshot = self.publisher.current_snapshot();
        let now_millis = self.clock.now_millis();
        let read_record = |id| {
            let body = writer.storage.generations.get(id).map_err(to_read_error)?;
            Ok::<_, EngineError>(body.map(Bytes::from_owner))
        };
        let read_prefix =
            |prefix| Ok::<_, EngineError>(self.read_page(&Range::for_prefix_delete(prefix))?.0);
        let changes = decide(ReadResults {
            revision: read_snapshot.revision,
            now_millis,
            revision_floor: writer.get_revision_floor(),
            values: read_values(&read_snapshot, read_set)?,
            prefix_pages: read_set
                .prefixes
                .iter()
                .copied()
                .map(read_prefix)
                .collect::<Result<_, _>>()?,
            records: read_set.records.iter().copied().map(read_record).collect::<Result<_, _>>()?,
        });
        writer.write_changes(&changes, &read_snapshot, now_millis)?;
        self.publisher.publish(writer.create_snapshot(now_millis), &changes.entries);
        Ok(changes)
    }

    fn run_maintenance(&self) -> Result<ExpiredKeys, EngineError> {
        self.listings.lock().evict_snapshots(Instant::now());
        let mut writer = self.writer.lock();
        let now_millis = self.clock.now_millis();
        let expired = writer.run_maintenance(&self.publisher.current_snapshot(), now_millis)?;
        self.publisher.publish(writer.create_snapshot(now_millis), &[]);
        Ok(expired)
    }
}

fn read_values(
    read_snapshot: &ReadSnapshot,
    read_set: &ReadSet<'_>,
) -> Result<Vec<Option<StoredValue>>, EngineError> {
    let mut returned_bytes = 0;
    let values = read_set.keys.iter().map(|key| {
        let Some(mut stored) = read_snapshot.get(key)? else { return Ok(None) };
        let is_returned = read_set.returned_keys.binary_search(key).is_ok();
        returned_bytes += if is_returned { stored.value_bytes } else { 0 };
        if is_returned && returned_bytes <= MAX_BATCH_READ_BYTES {
            read_snapshot.load_value(key, &mut stored)?;
        } else if stored.value_bytes > MAX_COUNTER_BYTES {
            stored.value = Bytes::new();
        }
        Ok(Some(stored))
    });
    values.collect()
}
