//! Makes a write take effect at most once, however often it is retried.
//!
//! A write with an idempotency key is committed atomically with a record of its outcome, so a crash
//! cannot leave one without the other.

use prost::{DecodeError, Message};
use raincheck_proto::store::{IdempotencyRecord as ExportedRecord, WriteResult, write::Kind};
use raincheck_wire::{idempotency, refusal};
use tonic::{Status, metadata::MetadataMap};
use xxhash_rust::xxh3::xxh3_128_with_seed;

use crate::{
    engine_api::{NewRecord, StoredRecord},
    outcome::{FailureKind, WriteFailure, WriteOutcome},
    write_method::WriteMethod,
};

/// Identifies a request that carries an `idempotency-key`.
#[derive(Clone, Debug)]
pub(crate) struct IdempotencyToken {
    /// The id of the idempotency record: the caller's name, then the key.
    pub(crate) id: Vec<u8>,
    /// Distinguishes a retry from a different request with the same key. It only protects callers
    /// from their own bugs, so the hash need not be cryptographic.
    digest: u128,
}

/// Reads the request's token. Refuses a retried write without one, which could take effect twice.
///
/// `caller` is the principal's name, or empty without authentication. The peer address is
/// unsuitable, since a retry may come from a different one.
pub(crate) fn read_idempotency_token(
    caller: &str,
    method: WriteMethod,
    writes: &[Kind],
    metadata: &MetadataMap,
) -> Result<Option<IdempotencyToken>, Status> {
    let key = idempotency::read(metadata.as_ref());
    let Some(key) = key.map_err(|error| Status::invalid_argument(error.to_string()))? else {
        if !writes.iter().all(is_repeatable)
            && refusal::read_previous_attempts(metadata.as_ref()) > 0
        {
            return Err(Status::invalid_argument(
                "a retried write could take effect twice, and an earlier attempt may have been made; \
                 send a unique idempotency-key in the metadata of each write",
            ));
        }
        return Ok(None);
    };
    Ok(Some(IdempotencyToken::new(caller, key.as_bytes(), method, writes)))
}

/// Whether executing `write` twice is harmless.
pub(crate) fn is_repeatable(write: &Kind) -> bool {
    matches!(write, Kind::Check(_) | Kind::Get(_) | Kind::Renew(_))
}

impl IdempotencyToken {
    pub(crate) fn new(caller: &str, key: &[u8], method: WriteMethod, writes: &[Kind]) -> Self {
        let mut encoded = Vec::with_capacity(writes.iter().map(Kind::encoded_len).sum());
        writes.iter().for_each(|write| write.encode(&mut encoded));
        Self {
            id: format_record_id(caller, key),
            digest: xxh3_128_with_seed(&encoded, method as u64),
        }
    }
}

/// A header value cannot contain NUL, so distinct `(caller, key)` pairs have distinct ids.
pub(crate) fn format_record_id(caller: &str, key: &[u8]) -> Vec<u8> {
    [caller.as_bytes(), &[0], key].concat()
}

/// The stored outcome of a write that had an idempotency key.
#[derive(Clone, Message)]
pub(crate) struct IdempotencyRecord {
    #[prost(fixed64, tag = "1")]
    digest_high: u64,
    #[prost(fixed64, tag = "2")]
    digest_low: u64,
    #[prost(uint64, tag = "3")]
    expires_at_millis: u64,
    #[prost(message, repeated, tag = "4")]
    results: Vec<WriteResult>,
    #[prost(message, optional, tag = "5")]
    failure: Option<WriteFailure>,
}

impl IdempotencyRecord {
    pub(crate) fn new(
        token: &IdempotencyToken,
        outcome: WriteOutcome,
        expires_at_millis: u64,
    ) -> Self {
        Self {
            digest_high: (token.digest >> 64) as u64,
            digest_low: token.digest as u64,
            expires_at_millis,
            failure: outcome.as_ref().err().copied(),
            results: outcome.unwrap_or_default().into_vec(),
        }
    }

    pub(crate) fn into_outcome(self) -> WriteOutcome {
        self.failure.map_or(Ok(self.results.into()), Err)
    }

    /// Returns the outcome that the encoded record `body` holds for `token`, or `None` if the
    /// record has expired.
    pub(crate) fn replay(
        body: &[u8],
        token: &IdempotencyToken,
        now_millis: u64,
    ) -> Option<WriteOutcome> {
        let Ok(record) = Self::decode(body) else {
            return Some(Err(FailureKind::UnreadableRecord.into()));
        };
        if record.expires_at_millis <= now_millis {
            return None;
        }
        let digest = u128::from(record.digest_high) << 64 | u128::from(record.digest_low);
        Some(if digest == token.digest {
            record.into_outcome()
        } else {
            Err(FailureKind::ReusedKey.into())
        })
    }
}

/// Converts a record for a backup, unless it has expired. Its expiry becomes relative, since the
/// restored store has another clock.
pub(crate) fn export_record(
    StoredRecord { id, body }: StoredRecord,
    now_millis: u64,
) -> Result<Option<ExportedRecord>, DecodeError> {
    let record = IdempotencyRecord::decode(body)?;
    let ttl_remaining_millis = record.expires_at_millis.saturating_sub(now_millis);
    let body = IdempotencyRecord { expires_at_millis: 0, ..record }.encode_to_vec().into();
    Ok((ttl_remaining_millis > 0).then_some(ExportedRecord { id, body, ttl_remaining_millis }))
}

/// The inverse of [`export_record`].
pub(crate) fn import_record(
    exported: ExportedRecord,
    expires_at_millis: u64,
) -> Result<NewRecord, DecodeError> {
    let body = IdempotencyRecord { expires_at_millis, ..IdempotencyRecord::decode(exported.body)? }
        .encode_to_vec();
    Ok(NewRecord { id: exported.id.into(), body, expires_at_millis })
}
