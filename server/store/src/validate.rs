//! The limits of `store.proto`, checked before a request joins any batch.

use raincheck_proto::store::{Write, write::Kind};
use raincheck_store_common::limits::{MAX_KEY_BYTES, MAX_PREFIX_DELETES, MAX_VALUE_BYTES};
use tonic::Status;

use crate::write_request::Writes;

pub(crate) fn check_key(key: &str) -> Result<(), Status> {
    check_length("key", key)
}

fn check_length(field: &str, text: &str) -> Result<(), Status> {
    if text.is_empty() {
        return Err(Status::invalid_argument(format!(
            "{field} is empty; it must be 1 to {MAX_KEY_BYTES} bytes"
        )));
    }
    check_limit(field, text.len(), MAX_KEY_BYTES, "bytes")
}

/// Checks the `key` field of a Wait or a Watch, which may be empty if it is a prefix.
pub(crate) fn check_watched_key(key: &str, is_prefix: bool) -> Result<(), Status> {
    if is_prefix && key.is_empty() { Ok(()) } else { check_key(key) }
}

pub(crate) fn check_prefix(prefix: &str) -> Result<(), Status> {
    check_limit("prefix", prefix.len(), MAX_KEY_BYTES, "bytes")
}

/// Checks that `size`, the size of `field` in `unit`, does not exceed `limit`.
pub(crate) fn check_limit(
    field: &str,
    size: usize,
    limit: usize,
    unit: &str,
) -> Result<(), Status> {
    if size > limit {
        return Err(Status::invalid_argument(format!(
            "{field} is {size} {unit}; the limit is {limit}"
        )));
    }
    Ok(())
}

/// Checks a required `ttl_millis`.
pub(crate) fn check_ttl(ttl_millis: u64) -> Result<(), Status> {
    match ttl_millis {
        0 => Err(Status::invalid_argument("ttl_millis is 0; it must be positive")),
        _ => Ok(()),
    }
}

pub(crate) fn check_write(write: &Kind) -> Result<(), Status> {
    match write {
        Kind::Put(put) => {
            check_key(&put.key)?;
            check_limit("value", put.value.len(), MAX_VALUE_BYTES, "bytes")
        }
        Kind::Increment(increment) => check_key(&increment.key),
        Kind::Delete(delete) => check_key(&delete.key),
        Kind::Check(check) => check_key(&check.key),
        Kind::Get(get) => check_key(&get.key),
        Kind::DeletePrefix(delete) => check_length("prefix", &delete.prefix),
        Kind::Renew(renewal) => check_key(&renewal.key).and(check_ttl(renewal.ttl_millis)),
    }
}

/// Validates a Commit's writes. The codec has already limited their number.
pub(crate) fn check_commit(writes: Vec<Write>) -> Result<Writes, Status> {
    let writes = check_items("writes", writes.into_iter().map(|write| write.kind))?;
    let prefix_delete_count =
        writes.iter().filter(|write| matches!(write, Kind::DeletePrefix(_))).count();
    check_limit("writes", prefix_delete_count, MAX_PREFIX_DELETES, "prefix deletes")?;
    Ok(writes)
}

/// Validates the items of the repeated `field`. An error names the index of the invalid one.
pub(crate) fn check_items(
    field: &str,
    items: impl Iterator<Item = Option<Kind>>,
) -> Result<Writes, Status> {
    let checked = items.enumerate().map(|(index, item)| {
        let unset = || {
            Status::invalid_argument(
                "set one of put, delete, increment, check, get, delete_prefix and renew",
            )
        };
        let kind = item.ok_or_else(unset).and_then(|kind| check_write(&kind).map(|()| kind));
        kind.map_err(|error| {
            Status::new(error.code(), format!("{field}[{index}]: {}", error.message()))
        })
    });
    checked.collect()
}
