//! A validated write request, in the form that the committer processes for every write method.

use std::time::Instant;

use bytes::Bytes;
use prost::Message;
use raincheck_proto::store::write::Kind;
use raincheck_store_common::limits::{MAX_MESSAGE_BYTES, MAX_VALUE_BYTES};
use raincheck_wire::framing::COPY_BELOW_BYTES;
use smallvec::SmallVec;
use tonic::{Status, metadata::MetadataMap};

use crate::{
    idempotency::{self, IdempotencyToken},
    write_method::WriteMethod,
};

/// The size that a prefix delete counts as, which limits how many pages of keys one batch reads.
const PREFIX_DELETE_BYTES: usize = 256 << 10;

/// A retry reads the values that its idempotency record holds. Counting part of the largest value for
/// each limits those of a batch to 32 times its size.
const RECORDED_GET_BYTES: usize = MAX_VALUE_BYTES / 32;

/// Most transactions have one write, which then needs no allocation.
pub(crate) type Writes = SmallVec<Kind, 1>;

/// Writes that are applied atomically.
#[derive(Debug, Default)]
pub(crate) struct WriteTransaction {
    pub(crate) writes: Writes,
    pub(crate) token: Option<IdempotencyToken>,
    /// Set for a Lock, whose only write is retried until this time. Its failures are not recorded.
    pub(crate) lock_deadline: Option<Instant>,
}

impl WriteTransaction {
    pub(crate) fn new(
        caller: &str,
        method: WriteMethod,
        mut writes: Writes,
        metadata: &MetadataMap,
    ) -> Result<Self, Status> {
        for write in &mut writes {
            if let Kind::Put(put) = write
                && put.value.len() < COPY_BELOW_BYTES
            {
                put.value = Bytes::copy_from_slice(&put.value);
            }
        }
        let mut token = idempotency::read_idempotency_token(caller, method, &writes, metadata)?;
        // Repeating a read is harmless, and its record would store a copy of the values.
        token.take_if(|_| {
            writes.iter().all(is_read) && writes.iter().any(|write| matches!(write, Kind::Get(_)))
        });
        Ok(Self { writes, token, lock_deadline: None })
    }

    /// Whether a retry is safe even if the transaction was applied.
    pub(crate) fn is_idempotent(&self) -> bool {
        self.token.is_some() || self.writes.iter().all(idempotency::is_repeatable)
    }

    /// The approximate memory that the transaction occupies in the queue.
    pub(crate) fn size_bytes(&self) -> usize {
        let get_payload_bytes = |write: &Kind| match write {
            Kind::Put(put) => put.encoded_len(),
            Kind::DeletePrefix(_) => PREFIX_DELETE_BYTES,
            other => get_key(other).len(),
        };
        let gets = self
            .writes
            .iter()
            .filter(|write| self.token.is_some() && matches!(write, Kind::Get(_)));
        let recorded_bytes =
            RECORDED_GET_BYTES * gets.take(MAX_MESSAGE_BYTES / MAX_VALUE_BYTES).count();
        recorded_bytes
            + self
                .writes
                .iter()
                .map(|write| size_of::<Kind>() + get_payload_bytes(write))
                .sum::<usize>()
    }
}

/// Whether `write` changes nothing.
pub(crate) fn is_read(write: &Kind) -> bool {
    matches!(write, Kind::Check(_) | Kind::Get(_))
}

/// Returns the key of `write`, or its prefix.
pub(crate) fn get_key(write: &Kind) -> &str {
    match write {
        Kind::Put(put) => &put.key,
        Kind::Delete(delete) => &delete.key,
        Kind::Increment(increment) => &increment.key,
        Kind::Check(check) => &check.key,
        Kind::Get(get) => &get.key,
        Kind::DeletePrefix(delete) => &delete.prefix,
        Kind::Renew(renewal) => &renewal.key,
    }
}

#[cfg(test)]
mod tests {
    use raincheck_proto::store::PutRequest;

    use super::*;

    #[test]
    fn small_value_is_copied_out_of_request_buffer() {
        let buffer = Bytes::from(vec![7; 8192]);
        let put = PutRequest { value: buffer.slice(..100), ..PutRequest::default() };
        let transaction = WriteTransaction::new(
            "",
            WriteMethod::Single,
            [Kind::Put(put)].into(),
            &MetadataMap::new(),
        );
        assert!(buffer.is_unique());
        assert!(
            matches!(&transaction.unwrap().writes[0], Kind::Put(put) if put.value == buffer[..100])
        );
    }
}
