use std::collections::BTreeMap;

use bytes::Bytes;
use raincheck_proto::store::{
    Check, DeletePrefixRequest, DeleteRequest, EventKind, GetRequest, IncrementRequest, PutRequest,
    Renewal,
};

use super::*;
use crate::{
    engine_api::{Change, Page, StoredValue},
    idempotency::IdempotencyToken,
    outcome::{FailureKind, WriteFailure},
    write_method::WriteMethod,
};

const RETENTION_MILLIS: u64 = 1000;

#[derive(Debug, Default, PartialEq)]
struct Model {
    revision: u64,
    revision_floor: u64,
    now_millis: u64,
    entries: BTreeMap<String, StoredValue>,
    records: BTreeMap<Vec<u8>, Bytes>,
    events: Vec<u8>,
    /// The values that the events alone produce.
    mirror: BTreeMap<Vec<u8>, Vec<u8>>,
}

impl Model {
    fn run_batch(&mut self, batch: &[WriteTransaction]) -> Vec<WriteOutcome> {
        let read_set = collect_read_set(batch, &[]);
        let read_results = ReadResults {
            revision: self.revision,
            now_millis: self.now_millis,
            revision_floor: self.revision_floor,
            values: read_set.keys.iter().map(|key| self.entries.get(*key).cloned()).collect(),
            prefix_pages: read_set.prefixes.iter().map(|prefix| self.read_prefix(prefix)).collect(),
            records: read_set.records.iter().map(|id| self.records.get(*id).cloned()).collect(),
        };
        let (changes, outcomes) = apply(batch, &read_set, read_results, RETENTION_MILLIS);
        assert!(changes.entries.is_sorted_by_key(|change| change.revision));
        self.revision = changes.revision;
        self.events.extend_from_slice(&changes.events.encoded);
        for event in changes.events.iter() {
            match event.kind {
                EventKind::Put => _ = self.mirror.insert(event.key.into(), event.value.into()),
                EventKind::DeletePrefix => self.mirror.retain(|key, _| !key.starts_with(event.key)),
                _ => assert!(self.mirror.remove(event.key).is_some()),
            }
        }
        for deleted in &changes.deleted_prefixes {
            self.entries.retain(|key, stored| !deleted.covers(key.as_bytes(), stored.revision));
        }
        for (key, expires_at_millis) in changes.renewals {
            self.entries.get_mut(&key).unwrap().expires_at_millis = expires_at_millis;
        }
        for Change { key, revision, value, expires_at_millis } in changes.entries {
            match value {
                Some(value) => self.entries.insert(
                    key,
                    StoredValue { revision, value_bytes: value.len(), value, expires_at_millis },
                ),
                None => self.entries.remove(&key),
            };
        }
        self.records
            .extend(changes.records.into_iter().map(|record| (record.id, record.body.into())));
        let values = self.entries.iter().map(|(key, stored)| (key.as_bytes(), &stored.value[..]));
        assert!(values.eq(self.mirror.iter().map(|(key, value)| (&key[..], &value[..]))));
        outcomes
    }

    /// A delete of the prefix "b" is always a bulk delete.
    fn read_prefix(&self, prefix: &str) -> Page {
        let has_more = prefix == "b";
        let entries = self.entries.clone().into_iter().filter(|(key, _)| key.starts_with(prefix));
        Page { entries: entries.collect(), has_more, ..Page::default() }
    }

    fn run_transaction(&mut self, transaction: WriteTransaction) -> WriteOutcome {
        self.run_batch(&[transaction]).remove(0)
    }

    fn get_text(&self, key: &str) -> &str {
        str::from_utf8(&self.entries[key].value).unwrap()
    }
}

fn put(key: &str, value: &'static str, if_revision: Option<u64>) -> Kind {
    Kind::Put(PutRequest { key: key.into(), value: value.into(), if_revision, ttl_millis: 0 })
}

fn delete(key: &str, if_revision: Option<u64>) -> Kind {
    Kind::Delete(DeleteRequest { key: key.into(), if_revision })
}

fn increment(key: &str, delta: i64) -> Kind {
    Kind::Increment(IncrementRequest { key: key.into(), delta, ttl_millis: 0 })
}

fn without_token(writes: impl Into<Vec<Kind>>) -> WriteTransaction {
    WriteTransaction { writes: writes.into().into(), ..WriteTransaction::default() }
}

fn with_token(key: &str, writes: impl Into<Vec<Kind>>) -> WriteTransaction {
    let writes = writes.into();
    WriteTransaction {
        token: Some(IdempotencyToken::new("", key.as_bytes(), WriteMethod::Commit, &writes)),
        writes: writes.into(),
        lock_deadline: None,
    }
}

fn get_failure_kind(outcome: WriteOutcome) -> FailureKind {
    outcome.unwrap_err().kind()
}

#[test]
fn unconditional_put_has_empty_read_set() {
    assert!(collect_read_set(&[without_token([put("a", "1", None)])], &[]).keys.is_empty());
}

#[test]
fn failed_commit_rolls_back_and_reports_committed_revision() {
    let mut model = Model::default();
    let outcomes = model.run_batch(&[
        without_token([put("a", "kept", None)]),
        without_token([put("a", "lost", None), put("b", "lost", None), delete("a", Some(9))]),
        without_token([put("c", "kept", Some(0))]),
    ]);
    let failure = WriteFailure {
        kind: FailureKind::WrongRevision.into(),
        write_index: 2,
        current_revision: 1,
    };
    assert_eq!(outcomes[1], Err(failure));
    assert_eq!(model.entries.keys().collect::<Vec<_>>(), ["a", "c"]);
    assert_eq!((model.get_text("a"), model.entries["c"].revision), ("kept", 2));
}

#[test]
fn revision_advances_only_on_change() {
    let mut model = Model::default();
    let check = Kind::Check(Check { key: "a".into(), revision: 0 });
    model.run_transaction(without_token([delete("a", None), check])).unwrap();
    assert_eq!(model.revision, 0);
    model
        .run_transaction(without_token([
            put("a", "", None),
            delete("a", Some(1)),
            put("a", "", Some(0)),
        ]))
        .unwrap();
    assert_eq!(model.entries["a"].revision, 3);
}

#[test]
fn first_change_continues_from_the_revision_floor() {
    let mut model = Model { revision: 5, revision_floor: 100, ..Model::default() };
    model.run_transaction(without_token([put("a", "", None), delete("a", Some(9))])).unwrap_err();
    assert_eq!(model.revision, 5);
    model.run_transaction(without_token([put("a", "", None), put("b", "", None)])).unwrap();
    assert_eq!((model.entries["a"].revision, model.revision), (101, 102));
}

#[test]
fn increment_rejects_non_numeric_value_and_overflow() {
    let mut model = Model::default();
    model
        .run_transaction(without_token([
            put("a", "41\r\n", None),
            increment("a", 1),
            increment("b", -3),
        ]))
        .unwrap();
    assert_eq!((model.get_text("a"), model.get_text("b")), ("42", "-3"));
    assert_eq!(
        get_failure_kind(model.run_transaction(without_token([increment("a", i64::MAX)]))),
        FailureKind::Overflow
    );
    for invalid_number in ["", "1.5", "ten", "9223372036854775808"] {
        let outcome = model
            .run_transaction(without_token([put("a", invalid_number, None), increment("a", 1)]));
        assert_eq!(get_failure_kind(outcome), FailureKind::NotANumber, "{invalid_number:?}");
    }
}

#[test]
fn duplicate_request_replays_outcome_until_record_expires() {
    let mut model = Model::default();
    let create_increment = || with_token("k", [increment("a", 1)]);
    let first = model.run_batch(&[create_increment(), create_increment()]);
    model.now_millis = RETENTION_MILLIS - 1;
    assert_eq!([&first[1], &model.run_transaction(create_increment())], [&first[0]; 2]);
    assert_eq!(model.get_text("a"), "1");

    model.now_millis = RETENTION_MILLIS;
    model.run_batch(&[create_increment(), create_increment()]);
    assert_eq!(model.get_text("a"), "2");
}

#[test]
fn failed_condition_is_replayed_after_it_becomes_true() {
    let mut model = Model::default();
    let conditional = || with_token("k", [put("a", "late", Some(1))]);
    let first =
        model.run_batch(&[conditional(), without_token([put("a", "early", None)])]).remove(0);
    assert_eq!(model.run_transaction(conditional()), first);
    assert_eq!(model.get_text("a"), "early");
}

#[test]
fn idempotency_key_is_scoped_to_caller_and_request() {
    let mut model = Model::default();
    let writes = vec![increment("a", 1)];
    let create_transaction = |caller, method| WriteTransaction {
        token: Some(IdempotencyToken::new(caller, b"k", method, &writes)),
        writes: writes.clone().into(),
        lock_deadline: None,
    };
    model.run_transaction(create_transaction("", WriteMethod::Commit)).unwrap();
    assert_eq!(
        get_failure_kind(model.run_transaction(with_token("k", [increment("a", 2)]))),
        FailureKind::ReusedKey
    );
    assert_eq!(
        get_failure_kind(model.run_transaction(create_transaction("", WriteMethod::Single))),
        FailureKind::ReusedKey
    );
    model.run_transaction(create_transaction("other", WriteMethod::Commit)).unwrap();
    assert_eq!(model.get_text("a"), "2");
}

#[test]
fn batched_and_serial_execution_give_same_result() {
    let mut random = fastrand::Rng::with_seed(7);
    let mut batched = Model::default();
    let mut serial = Model::default();
    for _ in 0..500 {
        let base_revision = batched.revision;
        let write = |random: &mut fastrand::Rng| {
            let key = ["a", "a1", "b", "b1"][random.usize(..4)];
            let condition =
                [None, None, Some(0), Some(base_revision + random.u64(..3))][random.usize(..4)];
            match random.u8(..8) {
                4 => Kind::Get(GetRequest { key: key.into() }),
                5 => Kind::DeletePrefix(DeletePrefixRequest { prefix: key[..1].into() }),
                6 => Kind::Renew(Renewal {
                    key: key.into(),
                    if_revision: condition,
                    ttl_millis: 2_000_000,
                }),
                7 => Kind::Put(PutRequest {
                    key: key.into(),
                    value: "1".into(),
                    if_revision: None,
                    ttl_millis: 1_000_000,
                }),
                0 => put(key, ["7", "x"][random.usize(..2)], condition),
                1 => delete(key, condition),
                2 => increment(key, 1),
                _ => Kind::Check(Check {
                    key: key.into(),
                    revision: condition.unwrap_or(base_revision),
                }),
            }
        };
        let batch: Vec<_> = (0..random.usize(1..8))
            .map(|_| {
                let writes: Vec<_> = (0..random.usize(..4)).map(|_| write(&mut random)).collect();
                if random.bool() {
                    with_token(&random.u8(..9).to_string(), writes)
                } else {
                    without_token(writes)
                }
            })
            .collect();
        let serial_outcomes: Vec<_> =
            batch.chunks(1).flat_map(|single| serial.run_batch(single)).collect();
        assert_eq!(batched.run_batch(&batch), serial_outcomes);
        assert_eq!(batched, serial);
        batched.now_millis += 400;
        serial.now_millis += 400;
    }
    assert!(batched.revision > 100);
}

#[test]
fn read_of_a_value_that_the_batch_omitted_is_not_recorded() {
    let batch = [with_token("k", [Kind::Get(GetRequest { key: "a".into() }), increment("n", 1)])];
    let omitted = StoredValue { revision: 1, value_bytes: 5000, ..StoredValue::default() };
    let read_results = ReadResults {
        revision: 1,
        values: vec![Some(omitted), None],
        records: vec![None],
        ..ReadResults::default()
    };
    let (changes, mut outcomes) =
        apply(&batch, &collect_read_set(&batch, &[]), read_results, RETENTION_MILLIS);
    assert_eq!(get_failure_kind(outcomes.remove(0)), FailureKind::BatchReadLimit);
    assert!(changes.records.is_empty() && changes.entries.is_empty());
}
