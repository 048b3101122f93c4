//! Reads a backup for an engine to restore.

use std::io::Read;

use raincheck_proto::store::Entry;
use raincheck_store_common::backup::{Reader, compute_remaining_ttl};

use crate::{
    clock::{compute_expiry_millis, compute_revision_floor},
    engine_api::{Change, EngineError, ReadPoint, WriteSet},
    idempotency::import_record,
};

/// The result of a successful restore.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Restored {
    /// How many keys the store now holds.
    pub keys: u64,
    /// The store's revision.
    pub revision: u64,
}

/// Why a restore failed. The store is unchanged.
#[derive(Debug, thiserror::Error)]
pub enum RestoreError {
    /// The backup file is unreadable, truncated or corrupt.
    #[error(transparent)]
    Backup(#[from] raincheck_store_common::backup::Error),
    /// The store holds keys.
    #[error("the store already holds keys; restore into a new directory or database")]
    NotEmpty,
    /// The wall clock cannot supply a revision above those already issued.
    #[error("the clock, in microseconds, is behind the last revision; correct the clock")]
    ClockBehind,
    /// An idempotency record has a valid checksum but cannot be decoded.
    #[error("the backup holds an invalid idempotency record: {0}")]
    InvalidRecord(#[from] prost::DecodeError),
    /// The engine failed.
    #[error(transparent)]
    Engine(#[from] EngineError),
}

/// Converts the messages of a backup into write sets for an empty store.
pub(crate) struct Backup<R> {
    reader: Reader<R>,
    now_millis: u64,
    wall_millis: u64,
    last_revision: u64,
    key_count: u64,
}

impl<R: Read> Backup<R> {
    /// `read_point` is the target store's revision and clock, and `wall_millis` the wall clock at
    /// the same instant.
    pub(crate) fn open(
        source: R,
        read_point: ReadPoint,
        wall_millis: u64,
    ) -> Result<Self, RestoreError> {
        let ReadPoint { revision: last_revision, now_millis } = read_point;
        Ok(Self {
            reader: Reader::new(source)?,
            now_millis,
            wall_millis,
            last_revision,
            key_count: 0,
        })
    }

    /// Returns the next keys and records, without those that have expired since the export. The
    /// result's `revision` is 0.
    pub(crate) fn read(&mut self) -> Result<Option<WriteSet>, RestoreError> {
        let Some(message) = self.reader.read()? else { return Ok(None) };
        self.last_revision = self.last_revision.max(message.revision);
        let age_millis = self.wall_millis.saturating_sub(message.time_millis);
        let compute_expiry = |ttl_millis: u64| {
            compute_remaining_ttl(ttl_millis, age_millis)
                .map(|ttl_millis| compute_expiry_millis(self.now_millis, ttl_millis))
        };
        let mut changes = WriteSet::default();
        for Entry { key, value, revision, ttl_remaining_millis } in message.entries {
            if let Some(expires_at_millis) = compute_expiry(ttl_remaining_millis) {
                let value = Some(value);
                changes.entries.push(Change { key, revision, value, expires_at_millis });
            }
        }
        for record in message.idempotency_records {
            if let Some(expires_at_millis) = compute_expiry(record.ttl_remaining_millis) {
                changes.records.push(import_record(record, expires_at_millis)?);
            }
        }
        self.key_count += changes.entries.len() as u64;
        Ok(Some(changes))
    }

    /// The old store may have issued any number of revisions after its backup, and the backup may
    /// have been restored before, so revisions continue from the clock.
    pub(crate) fn finish(self) -> Result<Restored, RestoreError> {
        let revision = compute_revision_floor(self.wall_millis);
        if revision <= self.last_revision {
            return Err(RestoreError::ClockBehind);
        }
        Ok(Restored { keys: self.key_count, revision })
    }
}
