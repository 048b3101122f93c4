//! Finds expired keys in the embedded engine, using an index ordered by expiry time.

use std::time::Duration;

use fjall::{OwnedWriteBatch, Readable};

use super::{
    layout::{decode_expiry_key, encode_expiry_key, to_read_error},
    read_snapshot::ReadSnapshot,
};
use crate::engine_api::{EngineError, ExpiredKeys, MAX_EXPIRED_KEYS, compute_successor};

/// How far ahead a scan reads. Renewed leases leave tombstones at future times, which are slow to
/// skip.
const LOOK_AHEAD_MILLIS: u64 = 1000;

/// The ranges of the index that may hold expired keys. Outside them, its past holds only tombstones.
#[derive(Default)]
pub(super) struct ExpiryScanner {
    /// In ascending order. A range stays until a scan finds it empty, since a batch may fail.
    pending_ranges: Vec<std::ops::Range<Vec<u8>>>,
    /// The index from this time on has not been scanned. Later batches add only later times.
    unscanned_millis: u64,
}

impl ExpiryScanner {
    /// Also adds deletes of outdated index entries to `cleanup_batch`.
    pub(super) fn find_expired_keys(
        &mut self,
        cleanup_batch: &mut OwnedWriteBatch,
        read_snapshot: &ReadSnapshot,
        now_millis: u64,
    ) -> Result<ExpiredKeys, EngineError> {
        let read_index = |range| read_snapshot.snapshot.range(&read_snapshot.entries, range);
        let future_start = encode_expiry_key(now_millis + 1, "");
        if self.unscanned_millis <= now_millis {
            self.pending_ranges
                .push(encode_expiry_key(self.unscanned_millis, "")..future_start.clone());
            self.unscanned_millis = now_millis + 1;
        }
        let mut expired = ExpiredKeys::default();
        let mut remaining_count = MAX_EXPIRED_KEYS;
        for range in self.pending_ranges.iter_mut().rev() {
            let mut new_end = None;
            for item in read_index(range.clone()).rev().take(remaining_count) {
                let index_key = item.key().map_err(to_read_error)?;
                new_end.get_or_insert_with(|| compute_successor(&index_key));
                remaining_count -= 1;
                let (expires_at_millis, key) = decode_expiry_key(&index_key)?;
                // A put without a TTL does not read the old value, and so leaves its index entry
                // behind.
                match read_snapshot.get(key)? {
                    Some(stored) if stored.expires_at_millis == expires_at_millis => {
                        expired.keys.push(key.into())
                    }
                    _ => cleanup_batch.remove(&read_snapshot.entries, index_key),
                }
            }
            range.end = new_end.unwrap_or_default();
            if remaining_count == 0 {
                expired.next_expiry_delay = Some(Duration::ZERO);
                break;
            }
        }
        self.pending_ranges.retain(|range| !range.is_empty());
        let future = future_start..encode_expiry_key(now_millis + LOOK_AHEAD_MILLIS, "");
        if remaining_count > 0
            && let Some(item) = read_index(future).next()
        {
            let (expires_at_millis, _) = decode_expiry_key(&item.key().map_err(to_read_error)?)?;
            expired.next_expiry_delay = Some(Duration::from_millis(expires_at_millis - now_millis));
        }
        Ok(expired)
    }
}
