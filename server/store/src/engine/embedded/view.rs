//! A version of the data that can stay open for a long time.
//!
//! While a fjall snapshot or iterator exists, every memtable that is flushed later stays in memory.
//! A version of the underlying LSM tree retains only the memtables and files that existed when it
//! was current, so views use those.

use std::sync::Arc;

use bytes::Bytes;
use fjall::{Keyspace, KvPair, SeqNo};
use lsm_tree::{AbstractTree, MemtableId, Tree};

use super::layout::{encode_value_key, to_read_error};
use crate::engine_api::{DeletedPrefix, EngineError, StoredValue, compute_successor};

pub(super) type Items = Box<dyn Iterator<Item = lsm_tree::Result<KvPair>> + Send>;

type ReadRange = dyn Fn(&[u8], &[u8]) -> Items + Send + Sync;

/// One keyspace at one sequence number.
pub(super) struct TreeView {
    /// A closure, since `lsm_tree` does not export the type of the version that it captures.
    read_range: Box<ReadRange>,
    memtable_id: MemtableId,
}

impl TreeView {
    /// A fjall snapshot must be open at `seqno` during this call.
    pub(super) fn new(keyspace: &Keyspace, seqno: SeqNo) -> Self {
        let version = keyspace.tree.get_version_history_lock().get_version_for_snapshot(seqno);
        let memtable_id = version.active_memtable.id();
        let read_range = move |start: &[u8], end: &[u8]| -> Items {
            let range = fjall::Slice::from(start)..end.into();
            let items = Tree::create_internal_range(version.clone(), &range, seqno, None);
            Box::new(items.map(|item| item.map(|item| (item.key.user_key, item.value))))
        };
        Self { read_range: Box::new(read_range), memtable_id }
    }

    /// Iterates over the keys from `start` up to, but excluding, `end`.
    pub(super) fn read_range(&self, start: &[u8], end: &[u8]) -> Items {
        (self.read_range)(start, end)
    }
}

/// The entries and values between two batches.
pub(super) struct View {
    pub(super) entries: TreeView,
    pub(super) values: Option<TreeView>,
    pub(super) deleted_prefixes: Arc<Vec<DeletedPrefix>>,
    pub(super) revision: u64,
}

impl View {
    /// Identifies the memtables that this view keeps in memory.
    pub(super) fn memtable_ids(&self) -> (MemtableId, Option<MemtableId>) {
        (self.entries.memtable_id, self.values.as_ref().map(|values| values.memtable_id))
    }

    /// Reads the separated value of `stored`, the entry of `key`.
    pub(super) fn load_value(
        &self,
        key: &[u8],
        stored: &mut StoredValue,
    ) -> Result<(), EngineError> {
        let value_key = encode_value_key(stored.revision, key);
        let item = self.values.as_ref().and_then(|values| {
            values.read_range(&value_key, &compute_successor(&value_key)).next()
        });
        stored.value =
            require_value(item.transpose().map_err(to_read_error)?.map(|(_, value)| value))?;
        Ok(())
    }
}

/// Converts the result of looking up a separated value.
pub(super) fn require_value(value: Option<fjall::Slice>) -> Result<Bytes, EngineError> {
    value
        .map(Bytes::from_owner)
        .ok_or_else(|| EngineError::Read("an entry's value is missing".into()))
}

/// Whether a bulk delete has removed `stored`, the entry of `key`, which is yet to be purged.
pub(super) fn is_deleted(
    deleted_prefixes: &[DeletedPrefix],
    key: &[u8],
    stored: &StoredValue,
) -> bool {
    deleted_prefixes.iter().any(|deleted| deleted.covers(key, stored.revision))
}
