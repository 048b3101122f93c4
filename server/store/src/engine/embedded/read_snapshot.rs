//! The snapshot that serves reads in the embedded engine.

use std::sync::{Arc, OnceLock};

use fjall::{Keyspace, Readable};

use super::{
    batch::SpaceUsage,
    layout::{decode, encode_marker_key, encode_value_key, to_read_error},
    view::{TreeView, View, is_deleted, require_value},
};
use crate::engine_api::{DeletedPrefix, EngineError, StoredValue};

/// The state of the database between two batches. It must be short-lived; see [`View`].
pub(super) struct ReadSnapshot {
    pub(super) snapshot: fjall::Snapshot,
    pub(super) entries: Keyspace,
    pub(super) values: Option<Keyspace>,
    pub(super) deleted_prefixes: Arc<Vec<DeletedPrefix>>,
    pub(super) revision: u64,
    /// The time at which the snapshot was taken.
    pub(super) settled_millis: u64,
    pub(super) space_usage: SpaceUsage,
    pub(super) view: OnceLock<Arc<View>>,
}

impl ReadSnapshot {
    /// Returns the entry of `key`, without a separated value.
    pub(super) fn get(&self, key: &str) -> Result<Option<StoredValue>, EngineError> {
        let stored = self.get_unpurged(key)?;
        Ok(stored.filter(|stored| !is_deleted(&self.deleted_prefixes, key.as_bytes(), stored)))
    }

    /// Like [`get`](Self::get), but also returns an entry that a bulk delete has removed.
    pub(super) fn get_unpurged(&self, key: &str) -> Result<Option<StoredValue>, EngineError> {
        self.snapshot.get(&self.entries, key).map_err(to_read_error)?.map(decode).transpose()
    }

    pub(super) fn is_separated(&self, key: &str) -> Result<bool, EngineError> {
        if self.space_usage.separated_bytes == 0 {
            return Ok(false);
        }
        self.snapshot
            .contains_key(&self.entries, encode_marker_key(key.as_bytes()))
            .map_err(to_read_error)
    }

    /// Reads the value of `stored`, the entry of `key`, if it is separated.
    pub(super) fn load_value(
        &self,
        key: &str,
        stored: &mut StoredValue,
    ) -> Result<(), EngineError> {
        if stored.is_value_omitted() {
            let value_key = encode_value_key(stored.revision, key.as_bytes());
            let value = self.values.as_ref().map(|values| self.snapshot.get(values, value_key));
            stored.value = require_value(value.transpose().map_err(to_read_error)?.flatten())?;
        }
        Ok(())
    }

    pub(super) fn view(&self) -> &Arc<View> {
        self.view.get_or_init(|| {
            let create_view = |keyspace| TreeView::new(keyspace, self.snapshot.seqno());
            Arc::new(View {
                entries: create_view(&self.entries),
                values: self.values.as_ref().map(create_view),
                deleted_prefixes: self.deleted_prefixes.clone(),
                revision: self.revision,
            })
        })
    }
}
