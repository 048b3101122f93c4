//! Computes the effect of a batch of writes. The code is pure: the same batch and the same reads
//! give the same result on any engine.

mod state;

use foldhash::{HashMap, HashMapExt};
use prost::Message;
use raincheck_proto::store::write::Kind;

use self::state::BatchState;
use crate::{
    engine_api::{EVENT_HEADER_BYTES, NewRecord, ReadResults, ReadSet, WriteSet},
    idempotency::IdempotencyRecord,
    outcome::WriteOutcome,
    write_request::{WriteTransaction, get_key},
};

/// Lists the keys and records that [`apply`] needs to evaluate `batch` and delete the `expired`
/// keys.
pub(crate) fn collect_read_set<'a>(
    batch: &'a [WriteTransaction],
    expired: &'a [String],
) -> ReadSet<'a> {
    let mut read_set = ReadSet::default();
    for write in batch.iter().flat_map(|transaction| &transaction.writes) {
        match write {
            Kind::Put(put) if put.if_revision.is_none() => {}
            Kind::DeletePrefix(delete) => read_set.prefixes.push(&delete.prefix),
            Kind::Get(get) => read_set.returned_keys.push(&get.key),
            _ => read_set.keys.push(get_key(write)),
        }
    }
    read_set.keys.extend(&read_set.returned_keys);
    read_set.keys.extend(expired.iter().map(String::as_str));
    for keys in [&mut read_set.keys, &mut read_set.returned_keys, &mut read_set.prefixes] {
        keys.sort_unstable();
        keys.dedup();
    }
    let tokens = batch.iter().filter_map(|transaction| transaction.token.as_ref());
    ReadSet { records: tokens.map(|token| &token.id[..]).collect(), ..read_set }
}

/// Deletes the expired keys in `read_set`, then applies each transaction of `batch` atomically and
/// in order. Returns the combined changes and one outcome per transaction.
pub(crate) fn apply(
    batch: &[WriteTransaction],
    read_set: &ReadSet<'_>,
    read_results: ReadResults,
    retention_millis: u64,
) -> (WriteSet, Vec<WriteOutcome>) {
    let writes = batch.iter().flat_map(|transaction| &transaction.writes);
    let event_bytes = writes.map(|write| match write {
        Kind::Put(put) => EVENT_HEADER_BYTES + put.key.len() + put.value.len(),
        _ => 0,
    });
    let mut state = BatchState::new(read_set, &read_results, batch.len(), event_bytes.sum());
    let expires_at_millis = read_results.now_millis.saturating_add(retention_millis);
    let mut stored_records = read_results.records.iter();
    let mut records: Vec<NewRecord> = Vec::with_capacity(read_results.records.len());
    let mut record_indexes: HashMap<&[u8], usize> =
        HashMap::with_capacity(read_results.records.len());

    let outcomes = batch.iter().map(|transaction| {
        let Some(token) = &transaction.token else { return state.apply(&transaction.writes) };
        let stored = stored_records.next().and_then(Option::as_deref);
        let earlier =
            record_indexes.get(&token.id[..]).map(|&index| &records[index].body[..]).or(stored);
        earlier
            .and_then(|body| IdempotencyRecord::replay(body, token, read_results.now_millis))
            .unwrap_or_else(|| {
                let outcome = state.apply(&transaction.writes);
                let is_lock = transaction.lock_deadline.is_some();
                if outcome.as_ref().is_err_and(|failure| is_lock || failure.is_transient()) {
                    return outcome;
                }
                let record = IdempotencyRecord::new(token, outcome, expires_at_millis);
                record_indexes.insert(&token.id, records.len());
                let id = token.id.clone();
                let body = record.encode_to_vec();
                records.push(NewRecord { id, body, expires_at_millis });
                record.into_outcome()
            })
    });
    let outcomes = outcomes.collect();
    (WriteSet { records, ..state.into_write_set() }, outcomes)
}

#[cfg(test)]
mod tests;
