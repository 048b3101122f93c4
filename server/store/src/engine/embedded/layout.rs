//! The encoding of the `entries` and `values` keyspaces.
//!
//! `entries` also holds the revision, the clock checkpoint and the expiry index. Sharing one keyspace
//! flushes them together, so rarely written data does not prevent the deletion of old journals.
//!
//! A large value is *separated*: its entry holds only its length, and `values` holds it under its
//! revision. Reading keys then reads no large value, and new values sort after all older ones, so
//! compactions move their tables without rewriting them.

use std::error::Error;

use bytes::{Buf, BufMut, Bytes};
use byteview::ByteView;
use fjall::Slice;

use crate::{
    clock::Checkpoint,
    engine_api::{DeletedPrefix, EngineError, StoredValue},
};

/// `entries` is the first keyspace that a database creates.
pub(super) const ENTRIES_ID: u64 = 1;

/// UTF-8 never contains this byte, so metadata keys that start with it sort after every user key.
pub(crate) const PAST_UTF8: &[u8] = &[0xff];

/// Every batch writes this key, as an entry whose value is the watermark before that batch.
pub(super) const REVISION_KEY: &[u8] = PAST_UTF8;

/// Index keys sort by expiry time, after [`REVISION_KEY`].
pub(crate) fn encode_expiry_key(expires_at_millis: u64, key: &str) -> Vec<u8> {
    [PAST_UTF8, &expires_at_millis.to_be_bytes(), key.as_bytes()].concat()
}

pub(crate) fn decode_expiry_key(encoded: &[u8]) -> Result<(u64, &str), EngineError> {
    let mut rest = &encoded[PAST_UTF8.len()..];
    Ok((rest.try_get_u64().map_err(to_read_error)?, str::from_utf8(rest).map_err(to_read_error)?))
}

/// An entry starts with its revision and expiry time.
pub(super) const HEADER_BYTES: usize = 16;

/// Longer values are separated. Separating 256-byte values doubles the committer's time per put,
/// and separating values of 2 to 4 KiB doubles the time to list them.
pub(super) const MAX_INLINE_BYTES: usize = 4096;

/// Marks a separated entry in its expiry time, which is below 2⁶³.
const SEPARATED_FLAG: u64 = 1 << 63;

/// Encodes an entry, with its value inline unless that is omitted.
pub(crate) fn encode(stored: &StoredValue) -> Slice {
    let length = (stored.value_bytes as u32).to_be_bytes();
    let (flag, body) = match stored.is_value_omitted() {
        true => (SEPARATED_FLAG, &length[..]),
        false => (0, &stored.value[..]),
    };
    encode_parts(stored.revision, stored.expires_at_millis | flag, body)
}

pub(super) fn encode_parts(revision: u64, expires_at_millis: u64, body: &[u8]) -> Slice {
    ByteView::fused(&encode_header(revision, expires_at_millis), body).into()
}

pub(super) fn encode_header(revision: u64, expires_at_millis: u64) -> [u8; HEADER_BYTES] {
    (u128::from(revision) << 64 | u128::from(expires_at_millis)).to_be_bytes()
}

/// Decodes an entry. A separated value is omitted.
pub(crate) fn decode(encoded: Slice) -> Result<StoredValue, EngineError> {
    let mut value = Bytes::from_owner(encoded);
    let revision = value.try_get_u64().map_err(to_read_error)?;
    let expiry = value.try_get_u64().map_err(to_read_error)?;
    let value_bytes = match expiry & SEPARATED_FLAG {
        0 => value.len(),
        _ => std::mem::take(&mut value).try_get_u32().map_err(to_read_error)? as usize,
    };
    Ok(StoredValue { revision, expires_at_millis: expiry & !SEPARATED_FLAG, value, value_bytes })
}

/// The key of a separated value. Its first byte distinguishes it from an idempotency record's id.
pub(super) fn encode_value_key(revision: u64, key: &[u8]) -> Vec<u8> {
    [PAST_UTF8, &revision.to_be_bytes(), key].concat()
}

/// Returns the revision in the key of a separated value, or `None` for any other key.
pub(super) fn decode_value_revision(value_key: &[u8]) -> Option<u64> {
    value_key.strip_prefix(PAST_UTF8)?.try_get_u64().ok()
}

/// A batch that removes values also writes this key to `values`. fjall and the watermark derive a
/// keyspace's position from its highest sequence number, which evicting tombstones would lower.
pub(super) const VALUES_SENTINEL_KEY: &[u8] = PAST_UTF8;

/// This key exists while `key` is separated. A put looks it up instead of the old entry, since a
/// Bloom filter rules it out without reading a block.
pub(super) fn encode_marker_key(key: &[u8]) -> Slice {
    [&[0xff, 0xfe], key].concat().into()
}

/// Sorts after the expiry index, whose times are below 2⁶³.
pub(super) const CLOCK_KEY: &[u8] = &[0xff, 0xff];

/// Holds the total size of the live separated values.
pub(super) const SEPARATED_BYTES_KEY: &[u8] = &[0xff, 0xff, 1];

/// Holds the bulk deletes whose keys have not all been purged.
pub(super) const DELETED_PREFIXES_KEY: &[u8] = &[0xff, 0xff, 2];

/// The keys that the engine reads when it starts.
pub(super) const METADATA_KEYS: [&[u8]; 4] =
    [REVISION_KEY, CLOCK_KEY, SEPARATED_BYTES_KEY, DELETED_PREFIXES_KEY];

pub(super) fn encode_deleted_prefixes(deleted_prefixes: &[DeletedPrefix]) -> Vec<u8> {
    let mut encoded = Vec::new();
    for DeletedPrefix { prefix, revision } in deleted_prefixes {
        encoded.put_u64(*revision);
        encoded.put_u16(prefix.len() as u16);
        encoded.put_slice(prefix.as_bytes());
    }
    encoded
}

pub(crate) fn decode_deleted_prefixes(
    mut encoded: &[u8],
) -> Result<Vec<DeletedPrefix>, EngineError> {
    let mut deleted_prefixes = Vec::new();
    while !encoded.is_empty() {
        let revision = encoded.try_get_u64().map_err(to_read_error)?;
        let mut prefix = vec![0; encoded.try_get_u16().map_err(to_read_error)?.into()];
        encoded.try_copy_to_slice(&mut prefix).map_err(to_read_error)?;
        let prefix = String::from_utf8(prefix).map_err(to_read_error)?;
        deleted_prefixes.push(DeletedPrefix { prefix, revision });
    }
    Ok(deleted_prefixes)
}

pub(super) fn encode_checkpoint(checkpoint: Checkpoint) -> Vec<u8> {
    [checkpoint.store_millis, checkpoint.wall_millis].map(u64::to_be_bytes).concat()
}

pub(super) fn decode_checkpoint(mut encoded: &[u8]) -> Result<Checkpoint, EngineError> {
    let store_millis = encoded.try_get_u64().map_err(to_read_error)?;
    Ok(Checkpoint { store_millis, wall_millis: encoded.try_get_u64().map_err(to_read_error)? })
}

/// Returns the innermost error's message. fjall's own errors display as debug output.
pub(super) fn format_root_cause(error: &(dyn Error + 'static)) -> String {
    error.source().map_or_else(|| error.to_string(), format_root_cause)
}

pub(super) fn to_read_error(error: impl Error + 'static) -> EngineError {
    EngineError::Read(format_root_cause(&error))
}

pub(super) fn to_write_error(error: fjall::Error) -> EngineError {
    EngineError::Write(format_root_cause(&error))
}
