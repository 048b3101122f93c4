//! Commits batches and advances the watermark. Every write to the database uses this module.

use std::path::Path;

use bytes::{Buf, Bytes};
use fjall::{AbstractTree, Database, Keyspace, OwnedWriteBatch, PersistMode};
use prost::Message;

use super::{
    error::OpenErrorKind,
    keyspace::open_keyspace,
    layout::{
        MAX_INLINE_BYTES, REVISION_KEY, SEPARATED_BYTES_KEY, VALUES_SENTINEL_KEY, decode, encode,
        encode_expiry_key, encode_header, encode_marker_key, encode_parts, encode_value_key,
        to_read_error,
    },
    packer::Packer,
    watermark::{Watermark, WatermarkFile},
};
use crate::engine_api::{Change, StoredValue};

const VALUES_NAME: &str = "values";

pub(super) struct Batch {
    pub(super) items: OwnedWriteBatch,
    /// The entries that are yet to be added to `items`.
    packer: Packer,
    /// Follows the watermark in the value of `REVISION_KEY`. See [`history`](super::history).
    pub(super) encoded_events: Vec<u8>,
    /// The keyspaces besides `entries` that `items` writes to.
    keyspace_ids: Vec<u64>,
    added_value_bytes: u64,
    removed_value_bytes: u64,
    deleted_entry_bytes: u64,
}

impl Batch {
    /// Creates a batch whose commit syncs the journal.
    ///
    /// With one unsynced batch at a time, a power failure can tear only the journal's last batch.
    pub(super) fn new(database: &Database) -> Self {
        Self {
            items: database.batch().durability(Some(PersistMode::SyncData)),
            packer: Packer::default(),
            encoded_events: Vec::new(),
            keyspace_ids: Vec::new(),
            added_value_bytes: 0,
            removed_value_bytes: 0,
            deleted_entry_bytes: 0,
        }
    }

    pub(super) fn is_empty(&self) -> bool {
        self.items.is_empty() && self.packer.is_empty()
    }

    /// Inserts an item into a keyspace other than `entries`.
    pub(super) fn insert_item(&mut self, keyspace: &Keyspace, key: &[u8], value: &[u8]) {
        self.items.insert(keyspace, key, value);
        if !self.keyspace_ids.contains(&keyspace.id()) {
            self.keyspace_ids.push(keyspace.id());
        }
    }
}

/// The sizes from which the [reclaimer](super::reclaimer) estimates the dead data.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct SpaceUsage {
    /// The total size of the live separated values.
    pub(super) separated_bytes: u64,
    /// The approximate size of the entries that were deleted since the database was opened.
    pub(super) deleted_entry_bytes: u64,
}

pub(super) struct BatchWriter {
    entries: Keyspace,
    /// Created for the first separated value.
    values: Option<Keyspace>,
    space_usage: SpaceUsage,
    watermark: Watermark,
    file: WatermarkFile,
    database: Database,
}

impl BatchWriter {
    /// Derives the watermark from the recovered `database` at `path`, and stores it.
    pub(super) fn open(
        path: &Path,
        database: &Database,
        entries: &Keyspace,
    ) -> Result<Self, OpenErrorKind> {
        let last_batch = entries.get(REVISION_KEY)?.map(decode).transpose()?;
        let previous =
            last_batch.as_ref().and_then(|last| Watermark::from_batch_value(&last.value));
        let mut watermark = match previous {
            Some(previous) => Watermark { batch_count: previous.batch_count + 1, ..previous },
            None => Watermark { database_id: fastrand::u64(1..), ..Watermark::default() },
        };
        watermark.revision = last_batch.map_or(0, |last| last.revision);
        watermark.seqnos.clear();
        for name in database.list_keyspace_names() {
            let keyspace = database.keyspace(&name, Default::default)?;
            watermark.seqnos.extend(get_last_seqno(&keyspace).map(|seqno| (keyspace.id(), seqno)));
        }
        let values =
            database.keyspace_exists(VALUES_NAME).then(|| open_keyspace(database, VALUES_NAME));
        let separated_bytes = match entries.get(SEPARATED_BYTES_KEY)?.as_deref() {
            Some(mut encoded) => encoded.try_get_u64().map_err(to_read_error)?,
            None => 0,
        };
        Ok(Self {
            entries: entries.clone(),
            values: values.transpose()?,
            space_usage: SpaceUsage { separated_bytes, deleted_entry_bytes: 0 },
            file: WatermarkFile::open(path, &watermark)?,
            watermark,
            database: database.clone(),
        })
    }

    /// The revision that the last batch stored.
    pub(super) fn revision(&self) -> u64 {
        self.watermark.revision
    }

    pub(super) fn values(&self) -> Option<&Keyspace> {
        self.values.as_ref()
    }

    pub(super) fn space_usage(&self) -> SpaceUsage {
        self.space_usage
    }

    /// Adds `change` to `batch`, and removes the index entry and the separated value of the `old`
    /// entry. For a put without a TTL, `old` may be `None` unless it is separated.
    pub(super) fn stage_change(
        &mut self,
        batch: &mut Batch,
        change: &Change,
        old: Option<&StoredValue>,
    ) -> fjall::Result<()> {
        let &Change { ref key, revision, ref value, expires_at_millis } = change;
        self.stage_expiry(
            batch,
            key,
            old.map_or(0, |old| old.expires_at_millis),
            expires_at_millis,
        );
        let key = key.as_bytes();
        let is_separated = value.as_ref().is_some_and(|value| value.len() > MAX_INLINE_BYTES);
        if let Some(old) = old.filter(|old| old.is_value_omitted())
            && let Some(values) = &self.values
        {
            batch.items.remove(values, encode_value_key(old.revision, key));
            batch.removed_value_bytes += (key.len() + old.value_bytes) as u64;
            if !is_separated {
                batch.items.remove(&self.entries, encode_marker_key(key));
            }
        }
        match value {
            None => {
                batch.items.remove(&self.entries, key);
                batch.deleted_entry_bytes +=
                    old.map_or(0, |old| key.len() + encode(old).len()) as u64;
            }
            Some(value) if is_separated => {
                let values = match &self.values {
                    Some(values) => values,
                    None => self.values.insert(open_keyspace(&self.database, VALUES_NAME)?),
                };
                batch.insert_item(values, &encode_value_key(revision, key), value);
                batch.added_value_bytes += (key.len() + value.len()) as u64;
                let value_bytes = value.len();
                let stored =
                    StoredValue { revision, value: Bytes::new(), value_bytes, expires_at_millis };
                batch.items.insert(&self.entries, key, encode(&stored));
                batch.items.insert(&self.entries, encode_marker_key(key), &[][..]);
            }
            Some(value) => {
                batch.packer.push_entry(key, [&encode_header(revision, expires_at_millis), value]);
                if batch.packer.is_full() {
                    batch.packer.drain_into(&mut batch.items, &self.entries);
                }
            }
        }
        Ok(())
    }

    /// Adds a new expiry time for the entry `old` to `batch`. A separated value is not rewritten.
    pub(super) fn stage_renewal(
        &self,
        batch: &mut Batch,
        key: &str,
        old: StoredValue,
        expires_at_millis: u64,
    ) {
        self.stage_expiry(batch, key, old.expires_at_millis, expires_at_millis);
        batch.items.insert(&self.entries, key, encode(&StoredValue { expires_at_millis, ..old }));
    }

    fn stage_expiry(&self, batch: &mut Batch, key: &str, old_millis: u64, new_millis: u64) {
        if old_millis > 0 && old_millis != new_millis {
            batch.items.remove(&self.entries, encode_expiry_key(old_millis, key));
        }
        if new_millis > 0 {
            batch.items.insert(&self.entries, encode_expiry_key(new_millis, key), &[][..]);
        }
    }

    /// Commits `batch`, after which the store is at `revision`.
    pub(super) fn commit(&mut self, mut batch: Batch, revision: u64) -> fjall::Result<()> {
        batch.packer.drain_into(&mut batch.items, &self.entries);
        let SpaceUsage { separated_bytes, deleted_entry_bytes } = &mut self.space_usage;
        *deleted_entry_bytes += batch.deleted_entry_bytes;
        if batch.added_value_bytes != batch.removed_value_bytes {
            *separated_bytes = (*separated_bytes + batch.added_value_bytes)
                .saturating_sub(batch.removed_value_bytes);
            batch.items.insert(&self.entries, SEPARATED_BYTES_KEY, separated_bytes.to_be_bytes());
        }
        if let Some(values) = self.values.as_ref().filter(|_| batch.removed_value_bytes > 0) {
            batch.insert_item(values, VALUES_SENTINEL_KEY, &[]);
        }
        let mut previous = self.watermark.encode_to_vec();
        previous.append(&mut batch.encoded_events);
        batch.items.insert(&self.entries, REVISION_KEY, encode_parts(revision, 0, &previous));
        batch.items.commit()?;

        let seqno = get_last_seqno(&self.entries).expect("the batch wrote REVISION_KEY");
        let keyspace_ids = batch.keyspace_ids.into_iter().chain([self.entries.id()]);
        self.watermark.seqnos.extend(keyspace_ids.map(|id| (id, seqno)));
        self.watermark.batch_count += 1;
        self.watermark.revision = revision;
        Ok(self.file.write(&self.watermark)?)
    }

    pub(super) fn sync_watermark(&self) -> std::io::Result<()> {
        self.file.sync()
    }

    /// Omits a dropped keyspace from later watermarks.
    pub(super) fn remove_keyspace(&mut self, keyspace_id: u64) {
        self.watermark.seqnos.remove(&keyspace_id);
    }
}

/// Tries the memtables first, since reading the tables' sequence numbers takes linear time.
fn get_last_seqno(keyspace: &Keyspace) -> Option<u64> {
    let tree = &keyspace.tree;
    tree.get_highest_memtable_seqno().or_else(|| tree.get_highest_persisted_seqno())
}
