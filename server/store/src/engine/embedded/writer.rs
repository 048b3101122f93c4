//! The state that only the committer uses: it writes batches and runs maintenance.

use std::{
    path::PathBuf,
    sync::{Arc, OnceLock},
    time::Duration,
};

use super::{
    batch::Batch,
    disk_space::{check_disk_space, check_free_bytes},
    error::OpenErrorKind,
    expiries::ExpiryScanner,
    history::encode_outline,
    layout::{
        CLOCK_KEY, DELETED_PREFIXES_KEY, decode_checkpoint, decode_deleted_prefixes,
        encode_checkpoint, encode_deleted_prefixes, to_write_error,
    },
    purge::Purge,
    read_snapshot::ReadSnapshot,
    storage::Storage,
};
use crate::{
    clock::{Checkpoint, compute_revision_floor, read_wall_millis},
    engine_api::{DeletedPrefix, EngineError, ExpiredKeys, WriteSet},
};

/// A checkpoint is replaced once a restart would misread the store's clock by this much.
const MAX_CLOCK_ERROR_MILLIS: u64 = 500;

pub(super) struct Writer {
    pub(super) storage: Storage,
    pub(super) checkpoint: Checkpoint,
    database_path: PathBuf,
    deleted_prefixes: Arc<Vec<DeletedPrefix>>,
    expiries: ExpiryScanner,
    purge: Purge,
    /// Set until the first change, since the directory may be new or restored from an old copy.
    may_be_rewound: bool,
}

impl Writer {
    pub(super) fn new(storage: Storage, database_path: PathBuf) -> Result<Self, OpenErrorKind> {
        let checkpoint =
            storage.entries.get(CLOCK_KEY)?.as_deref().map(decode_checkpoint).transpose()?;
        let deleted_prefixes = storage.entries.get(DELETED_PREFIXES_KEY)?;
        Ok(Self {
            storage,
            checkpoint: checkpoint.unwrap_or_default(),
            database_path,
            deleted_prefixes: Arc::new(decode_deleted_prefixes(
                deleted_prefixes.as_deref().unwrap_or_default(),
            )?),
            expiries: ExpiryScanner::default(),
            purge: Purge::default(),
            may_be_rewound: true,
        })
    }

    pub(super) fn get_revision_floor(&self) -> u64 {
        if self.may_be_rewound { compute_revision_floor(read_wall_millis()) } else { 0 }
    }

    pub(super) fn create_snapshot(&self, now_millis: u64) -> ReadSnapshot {
        let Storage { batches, entries, database, .. } = &self.storage;
        ReadSnapshot {
            snapshot: database.snapshot(),
            entries: entries.clone(),
            values: batches.values().cloned(),
            deleted_prefixes: self.deleted_prefixes.clone(),
            revision: batches.revision(),
            settled_millis: now_millis,
            space_usage: batches.space_usage(),
            view: OnceLock::new(),
        }
    }

    pub(super) fn write_changes(
        &mut self,
        changes: &WriteSet,
        read_snapshot: &ReadSnapshot,
        now_millis: u64,
    ) -> Result<(), EngineError> {
        check_disk_space(&self.database_path, changes)?;
        let Storage { batches, generations, entries, database } = &mut self.storage;
        let mut batch = Batch::new(database);
        // In key order, consecutive inserts share the start of their search in the memtable.
        let mut sorted_changes = Vec::from_iter(&changes.entries);
        sorted_changes.sort_unstable_by_key(|change| &change.key);
        for change in sorted_changes {
            let needs_old = change.value.is_none()
                || change.expires_at_millis > 0
                || read_snapshot.is_separated(&change.key)?;
            let old = if needs_old { read_snapshot.get_unpurged(&change.key)? } else { None };
            batches.stage_change(&mut batch, change, old.as_ref()).map_err(to_write_error)?;
        }
        for (key, expires_at_millis) in &changes.renewals {
            if let Some(old) = read_snapshot.get(key)? {
                batches.stage_renewal(&mut batch, key, old, *expires_at_millis);
            }
        }
        for record in &changes.records {
            let keyspace =
                generations.get_or_create_keyspace(database, record.expires_at_millis, now_millis);
            batch.insert_item(keyspace.map_err(to_write_error)?, &record.id, &record.body);
        }
        if !changes.deleted_prefixes.is_empty() {
            Arc::make_mut(&mut self.deleted_prefixes).extend_from_slice(&changes.deleted_prefixes);
            batch.items.insert(
                entries,
                DELETED_PREFIXES_KEY,
                encode_deleted_prefixes(&self.deleted_prefixes),
            );
        }
        if batch.is_empty() {
            return Ok(());
        }
        batch.encoded_events = encode_outline(changes);
        batches.commit(batch, changes.revision).map_err(to_write_error)?;
        if self.may_be_rewound && changes.revision > read_snapshot.revision {
            self.may_be_rewound = false;
            tracing::debug!(
                previous_revision = read_snapshot.revision,
                revision = changes.revision,
                "revisions continue from the clock"
            );
        }
        Ok(())
    }

    pub(super) fn run_maintenance(
        &mut self,
        read_snapshot: &ReadSnapshot,
        now_millis: u64,
    ) -> Result<ExpiredKeys, EngineError> {
        self.update_checkpoint(now_millis)?;
        let Storage { batches, generations, database, .. } = &mut self.storage;
        for keyspace_id in generations.drop_expired(database, now_millis).map_err(to_write_error)? {
            batches.remove_keyspace(keyspace_id);
        }
        let mut batch = Batch::new(database);
        let mut expired =
            self.expiries.find_expired_keys(&mut batch.items, read_snapshot, now_millis)?;
        let has_free_space = || check_free_bytes(&self.database_path, 0).is_ok();
        if !self.deleted_prefixes.is_empty() && has_free_space() {
            self.deleted_prefixes = self.purge.stage_step(batches, &mut batch, read_snapshot)?;
            expired.next_expiry_delay = Some(Duration::ZERO);
        }
        if !batch.is_empty() {
            batches.commit(batch, read_snapshot.revision).map_err(to_write_error)?;
        }
        Ok(expired)
    }

    /// Records a step of the wall clock, so that a restart does not count it as downtime.
    fn update_checkpoint(&mut self, store_millis: u64) -> Result<(), EngineError> {
        let current = Checkpoint { store_millis, wall_millis: read_wall_millis() };
        let extrapolated_millis = self.checkpoint.extrapolate(current.wall_millis);
        if extrapolated_millis.abs_diff(store_millis) > MAX_CLOCK_ERROR_MILLIS {
            let Storage { batches, entries, database, .. } = &mut self.storage;
            let mut batch = Batch::new(database);
            batch.items.insert(entries, CLOCK_KEY, encode_checkpoint(current));
            batches.commit(batch, batches.revision()).map_err(to_write_error)?;
            self.checkpoint = current;
        }
        Ok(())
    }
}
