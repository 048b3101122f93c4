//! Fills a new database, for a restore or a repair.

use std::path::Path;

use super::{batch::Batch, error::OpenErrorKind, storage::Storage};
use crate::engine_api::{Change, NewRecord};

const BATCH_BYTES: usize = 1 << 20;

/// Nothing is durable before `finish`.
pub(super) struct Loader {
    batch: Batch,
    batch_bytes: usize,
    storage: Storage,
}

impl Loader {
    pub(super) fn create(path: &Path) -> Result<Self, OpenErrorKind> {
        let storage = Storage::open(path)?;
        let batch = Batch::new(&storage.database);
        Ok(Self { batch, batch_bytes: 0, storage })
    }

    pub(super) fn add_entry(&mut self, change: &Change) -> Result<(), OpenErrorKind> {
        self.storage.batches.stage_change(&mut self.batch, change, None)?;
        self.commit_if_full(change.key.len() + change.value.as_ref().map_or(0, |value| value.len()))
    }

    pub(super) fn add_record(
        &mut self,
        record: &NewRecord,
        now_millis: u64,
    ) -> Result<(), OpenErrorKind> {
        let Storage { generations, database, .. } = &mut self.storage;
        let generation =
            generations.get_or_create_keyspace(database, record.expires_at_millis, now_millis)?;
        self.batch.insert_item(generation, &record.id, &record.body);
        self.commit_if_full(record.id.len() + record.body.len())
    }

    pub(super) fn add_metadata(&mut self, key: &[u8], value: &[u8]) {
        self.batch.items.insert(&self.storage.entries, key, value);
    }

    /// Sets the store's `revision`, syncs the database and closes it.
    pub(super) fn finish(mut self, revision: u64) -> Result<(), OpenErrorKind> {
        self.storage.batches.commit(self.batch, revision)?;
        Ok(self.storage.batches.sync_watermark()?)
    }

    fn commit_if_full(&mut self, added_bytes: usize) -> Result<(), OpenErrorKind> {
        self.batch_bytes += added_bytes;
        if self.batch_bytes >= BATCH_BYTES {
            let mut batch = std::mem::replace(&mut self.batch, Batch::new(&self.storage.database));
            batch.items = batch.items.durability(None);
            self.storage.batches.commit(batch, 0)?;
            self.batch_bytes = 0;
        }
        Ok(())
    }
}
