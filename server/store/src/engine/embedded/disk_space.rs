//! Refuses a batch before the disk is full.
//!
//! After a failed write, fjall rejects all writes until it is reopened. Refusing the batch first
//! keeps it usable: reads and exports continue, and writes resume once space is available.

use std::path::Path;

use super::layout::to_read_error;
use crate::engine_api::{EngineError, WriteSet};

/// Free space reserved for flushes and compactions. A small file system reserves an eighth of its
/// size instead.
const MAX_RESERVE_BYTES: u64 = 256 << 20;

const RESERVE_DIVISOR: u64 = 8;

pub(super) fn check_disk_space(path: &Path, changes: &WriteSet) -> Result<(), EngineError> {
    if changes.events.encoded.is_empty()
        && changes.renewals.is_empty()
        && changes.records.is_empty()
    {
        return Ok(());
    }
    let entries = changes.entries.iter();
    let entry_bytes = entries
        .map(|change| change.key.len() + change.value.as_ref().map_or(0, |value| value.len()));
    let record_bytes = changes.records.iter().map(|record| record.id.len() + record.body.len());
    check_free_bytes(path, entry_bytes.chain(record_bytes).sum::<usize>() as u64)
}

/// Checks that writing `write_bytes` to the file system of `path` leaves its reserve free.
pub(super) fn check_free_bytes(path: &Path, write_bytes: u64) -> Result<(), EngineError> {
    let file_system = rustix::fs::statvfs(path).map_err(to_read_error)?;
    let available_bytes = file_system.f_bavail.saturating_mul(file_system.f_frsize);
    let total_bytes = file_system.f_blocks.saturating_mul(file_system.f_frsize);
    let required_bytes = write_bytes + MAX_RESERVE_BYTES.min(total_bytes / RESERVE_DIVISOR);
    // A tmpfs without a limit reports a size of 0.
    if total_bytes > 0 && available_bytes < required_bytes {
        return Err(EngineError::DiskFull { available_bytes, required_bytes });
    }
    Ok(())
}
