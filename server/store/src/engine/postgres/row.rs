//! Decodes the columns of query results.

use bytes::Bytes;
use tokio_postgres::Row;

use crate::engine_api::{EngineError, ReadPoint, StoredValue};

/// Reads columns 0 and 1: the revision and `pg_is_in_recovery()`. A pooler can route any statement
/// to a standby, whose data may be stale, so one check per connection is not enough.
pub(super) fn parse_read_point(row: &Row, now_millis: u64) -> Result<ReadPoint, EngineError> {
    if row.try_get(1)? {
        return Err(EngineError::Database("the statement ran on a standby".into()));
    }
    Ok(ReadPoint { revision: get_u64(row, 0)?, now_millis })
}

/// Reads columns 2 to 5: the revision, expiry, value and its length, which are null for an absent key.
pub(super) fn parse_stored_value(row: &Row) -> Result<Option<StoredValue>, EngineError> {
    let Some(revision) = row.try_get::<_, Option<i64>>(2)? else { return Ok(None) };
    let value = Bytes::copy_from_slice(row.try_get(4)?);
    let value_bytes = row.try_get::<_, i32>(5)? as usize;
    Ok(Some(StoredValue {
        revision: revision as u64,
        expires_at_millis: get_u64(row, 3)?,
        value,
        value_bytes,
    }))
}

pub(super) fn get_u64(row: &Row, column: usize) -> Result<u64, EngineError> {
    Ok(row.try_get::<_, i64>(column)? as u64)
}

pub(super) fn decode_key(key: &[u8]) -> Result<String, EngineError> {
    String::from_utf8(key.into()).map_err(|_| EngineError::Read("a key is not UTF-8".into()))
}
