//! Removes the keys of bulk deletes, a few at a time.
//!
//! A bulk delete commits only its prefix and revision, by which reads hide the deleted keys. So it
//! is atomic, and takes constant time and memory.

use std::sync::Arc;

use fjall::Readable;

use super::{
    batch::{Batch, BatchWriter},
    layout::{
        DELETED_PREFIXES_KEY, decode, encode_deleted_prefixes, to_read_error, to_write_error,
    },
    read_snapshot::ReadSnapshot,
};
use crate::engine_api::{
    Change, DeletedPrefix, EngineError, compute_prefix_end, compute_successor,
};

/// Limits how long one step delays writes.
const KEYS_PER_STEP: usize = 2048;

#[derive(Default)]
pub(super) struct Purge {
    /// Where the purge of the oldest bulk delete continues. After a restart it starts over.
    next_key: Option<Vec<u8>>,
}

impl Purge {
    /// Adds the next step to `batch`, which must then be committed. Returns the bulk deletes that
    /// remain after it.
    pub(super) fn stage_step(
        &mut self,
        batches: &mut BatchWriter,
        batch: &mut Batch,
        read_snapshot: &ReadSnapshot,
    ) -> Result<Arc<Vec<DeletedPrefix>>, EngineError> {
        let ReadSnapshot { snapshot, entries, deleted_prefixes, .. } = read_snapshot;
        let Some((deleted, later)) = deleted_prefixes.split_first() else {
            return Ok(deleted_prefixes.clone());
        };
        let start = self.next_key.take().unwrap_or_else(|| deleted.prefix.clone().into());
        let items = snapshot.range(entries, start..compute_prefix_end(&deleted.prefix));
        for (item, count) in items.zip(1..) {
            let (key, encoded) = item.into_inner().map_err(to_read_error)?;
            let old = decode(encoded)?;
            if deleted.covers(&key, old.revision) {
                let key = String::from_utf8(key.to_vec()).map_err(to_read_error)?;
                let change =
                    Change { key, revision: deleted.revision, value: None, expires_at_millis: 0 };
                batches.stage_change(batch, &change, Some(&old)).map_err(to_write_error)?;
            }
            if count == KEYS_PER_STEP {
                self.next_key = Some(compute_successor(&key));
                return Ok(deleted_prefixes.clone());
            }
        }
        batch.items.insert(entries, DELETED_PREFIXES_KEY, encode_deleted_prefixes(later));
        Ok(Arc::new(later.into()))
    }
}
