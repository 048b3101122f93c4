//! The keys that a batch has read or written, and the effect of one transaction on them.

use std::{collections::hash_map::Entry as MapEntry, range::Range};

use bytes::Bytes;
use foldhash::{HashMap, HashMapExt};
use raincheck_proto::store::{
    CheckResult, DeletePrefixResponse, DeleteResponse, EventKind, GetResponse, IncrementRequest,
    IncrementResponse, PutResponse, Renewal, RenewalResult, WriteResult, write::Kind, write_result,
};

use crate::{
    clock::compute_expiry_millis,
    engine_api::{
        Change, DeletedPrefix, ENTRY_OVERHEAD_BYTES, EventLog, EventRef, MAX_BATCH_READ_BYTES,
        ReadResults, ReadSet, StoredValue, WriteSet,
    },
    outcome::{FailureKind, MAX_COMMIT_READ_BYTES, WriteFailure, WriteOutcome, WriteResults},
    write_request::get_key,
};

pub(super) struct BatchState<'a> {
    read_set: &'a ReadSet<'a>,
    read_results: &'a ReadResults,
    revision: u64,
    key_states: HashMap<&'a str, KeyState<'a>>,
    deleted_prefixes: Vec<DeletedPrefix>,
    events: Vec<u8>,
    /// The states that the current transaction has overwritten, for rollback if it fails.
    undo: Vec<(&'a str, Option<KeyState<'a>>)>,
    /// Whether the current transaction has no event yet.
    starts_commit: bool,
    transaction_read_bytes: usize,
    batch_read_bytes: usize,
}

#[derive(Clone, Copy)]
struct KeyState<'a> {
    revision: u64,
    expires_at_millis: u64,
    /// `None` after a delete.
    value: Option<ValueSource<'a>>,
    is_renewed: bool,
}

/// The location of a value. Cloning a request's `Bytes` would allocate its reference count.
#[derive(Clone, Copy)]
enum ValueSource<'a> {
    Engine(&'a StoredValue),
    /// A range of the batch's encoded events.
    Events(Range<usize>),
}

impl<'a> BatchState<'a> {
    /// Starts by deleting the expired keys in `read_results`.
    pub(super) fn new(
        read_set: &'a ReadSet<'a>,
        read_results: &'a ReadResults,
        key_capacity: usize,
        event_capacity: usize,
    ) -> Self {
        let mut state = Self {
            read_set,
            read_results,
            revision: read_results.revision,
            key_states: HashMap::with_capacity(key_capacity),
            deleted_prefixes: Vec::new(),
            events: Vec::with_capacity(event_capacity),
            undo: Vec::new(),
            starts_commit: true,
            transaction_read_bytes: 0,
            batch_read_bytes: 0,
        };
        let keys = read_set.keys.iter().zip(&read_results.values);
        let keys = keys.filter_map(|(key, stored)| Some((*key, stored.as_ref()?)));
        let listed = read_results.prefix_pages.iter().flat_map(|page| &page.entries);
        for (key, stored) in keys.chain(listed.map(|(key, stored)| (key.as_str(), stored))) {
            let MapEntry::Vacant(entry) = state.key_states.entry(key) else { continue };
            entry.insert(KeyState {
                revision: stored.revision,
                expires_at_millis: stored.expires_at_millis,
                value: Some(ValueSource::Engine(stored)),
                is_renewed: false,
            });
            if stored.has_expired(read_results.now_millis) {
                state.starts_commit = true;
                state.remove_key(key, EventKind::Expire);
            }
        }
        state
    }

    /// Applies `writes` atomically.
    pub(super) fn apply(&mut self, writes: &'a [Kind]) -> WriteOutcome {
        let revision_before = self.revision;
        let event_bytes_before = self.events.len();
        self.undo.clear();
        self.starts_commit = true;
        self.transaction_read_bytes = 0;
        let mut results = WriteResults::with_capacity(writes.len());
        for (write, write_index) in writes.iter().zip(0..) {
            match self.apply_write(write) {
                Ok(kind) => results.push(WriteResult { kind: Some(kind) }),
                Err(kind) => {
                    self.roll_back(revision_before, event_bytes_before);
                    let current_revision = self.get_revision(get_key(write));
                    return Err(WriteFailure { kind: kind.into(), write_index, current_revision });
                }
            }
        }
        self.batch_read_bytes += self.transaction_read_bytes;
        Ok(results)
    }

    fn apply_write(&mut self, write: &'a Kind) -> Result<write_result::Kind, FailureKind> {
        Ok(match write {
            Kind::Put(put) => {
                self.check_revision(&put.key, put.if_revision)?;
                let expires_at_millis = self.compute_expiry(put.ttl_millis);
                let revision = self.set_value(&put.key, &put.value, expires_at_millis);
                write_result::Kind::Put(PutResponse { revision })
            }
            Kind::Delete(delete) => {
                self.check_revision(&delete.key, delete.if_revision)?;
                let existed = self.get_state(&delete.key).is_some();
                if existed {
                    self.remove_key(&delete.key, EventKind::Delete);
                }
                write_result::Kind::Delete(DeleteResponse { existed })
            }
            Kind::Increment(increment) => write_result::Kind::Increment(self.increment(increment)?),
            Kind::Check(check) => {
                self.check_revision(&check.key, Some(check.revision))?;
                write_result::Kind::Check(CheckResult {})
            }
            Kind::Get(get) => write_result::Kind::Get(self.read_entry(&get.key)?),
            Kind::DeletePrefix(delete) => {
                write_result::Kind::DeletePrefix(self.delete_prefix(&delete.prefix))
            }
            Kind::Renew(renewal) => {
                write_result::Kind::Renew(RenewalResult { renewed: self.renew_key(renewal) })
            }
        })
    }

    fn increment(
        &mut self,
        request: &'a IncrementRequest,
    ) -> Result<IncrementResponse, FailureKind> {
        let (before, expires_at_millis) = match self.read_stored(&request.key) {
            Some(stored) => (parse_number(&stored.value)?, stored.expires_at_millis),
            None => (0, self.compute_expiry(request.ttl_millis)),
        };
        let value = before.checked_add(request.delta).ok_or(FailureKind::Overflow)?;
        let revision =
            self.set_value(&request.key, value.to_string().as_bytes(), expires_at_millis);
        Ok(IncrementResponse { value, revision })
    }

    fn read_entry(&mut self, key: &str) -> Result<GetResponse, FailureKind> {
        let Some(stored) = self.read_stored(key) else { return Ok(GetResponse::default()) };
        self.transaction_read_bytes += key.len() + stored.value_bytes + ENTRY_OVERHEAD_BYTES;
        if self.transaction_read_bytes > MAX_COMMIT_READ_BYTES {
            return Err(FailureKind::ResponseTooLarge);
        }
        if stored.is_value_omitted() || self.batch_read_bytes > MAX_BATCH_READ_BYTES {
            return Err(FailureKind::BatchReadLimit);
        }
        Ok(GetResponse { entry: Some(stored.into_entry(key.into(), self.read_results.now_millis)) })
    }

    fn delete_prefix(&mut self, prefix: &'a str) -> DeletePrefixResponse {
        let present = self
            .key_states
            .iter()
            .filter(|(key, state)| state.value.is_some() && key.starts_with(prefix));
        let mut keys: Vec<_> = present.map(|(key, _)| *key).collect();
        keys.sort_unstable();
        let mut pages = self.read_set.prefixes.iter().zip(&self.read_results.prefix_pages);
        let bulk = pages.any(|(listed_prefix, page)| *listed_prefix == prefix && page.has_more);
        if bulk {
            let revision = self.add_event(EventKind::DeletePrefix, prefix, &[]);
            self.deleted_prefixes.push(DeletedPrefix { prefix: prefix.into(), revision });
            keys.iter().for_each(|key| self.set_state(key, KeyState::deleted(revision)));
        } else {
            keys.iter().for_each(|key| self.remove_key(key, EventKind::Delete));
        }
        DeletePrefixResponse { deleted_count: keys.len() as u64, bulk }
    }

    fn renew_key(&mut self, renewal: &'a Renewal) -> bool {
        let is_expected = |state: &KeyState| {
            renewal.if_revision.is_none_or(|revision| revision == state.revision)
        };
        let Some(state) = self.get_state(&renewal.key).filter(is_expected) else { return false };
        let expires_at_millis = self.compute_expiry(renewal.ttl_millis);
        if (1..expires_at_millis).contains(&state.expires_at_millis) {
            self.set_state(&renewal.key, KeyState { expires_at_millis, is_renewed: true, ..state });
        }
        true
    }

    fn compute_expiry(&self, ttl_millis: u64) -> u64 {
        compute_expiry_millis(self.read_results.now_millis, ttl_millis)
    }

    /// Returns `None` if `key` is absent.
    fn get_state(&self, key: &str) -> Option<KeyState<'a>> {
        self.key_states.get(key).copied().filter(|state| state.value.is_some())
    }

    fn read_stored(&self, key: &str) -> Option<StoredValue> {
        let KeyState { revision, expires_at_millis, value, .. } = *self.key_states.get(key)?;
        let (value, value_bytes) = match value? {
            ValueSource::Engine(stored) => (stored.value.clone(), stored.value_bytes),
            ValueSource::Events(range) => {
                (Bytes::copy_from_slice(&self.events[range]), range.end - range.start)
            }
        };
        Some(StoredValue { revision, value, value_bytes, expires_at_millis })
    }

    fn get_revision(&self, key: &str) -> u64 {
        self.get_state(key).map_or(0, |state| state.revision)
    }

    fn check_revision(&self, key: &str, revision: Option<u64>) -> Result<(), FailureKind> {
        match revision {
            Some(revision) if revision != self.get_revision(key) => Err(FailureKind::WrongRevision),
            _ => Ok(()),
        }
    }

    fn set_value(&mut self, key: &'a str, value: &[u8], expires_at_millis: u64) -> u64 {
        let revision = self.add_event(EventKind::Put, key, value);
        let end = self.events.len();
        let value = Some(ValueSource::Events(Range { start: end - value.len(), end }));
        self.set_state(key, KeyState { revision, expires_at_millis, value, is_renewed: false });
        revision
    }

    fn remove_key(&mut self, key: &'a str, kind: EventKind) {
        let revision = self.add_event(kind, key, &[]);
        self.set_state(key, KeyState::deleted(revision));
    }

    fn set_state(&mut self, key: &'a str, state: KeyState<'a>) {
        self.undo.push((key, self.key_states.insert(key, state)));
    }

    /// Returns the revision that the event takes.
    fn add_event(&mut self, kind: EventKind, key: &str, value: &[u8]) -> u64 {
        self.revision = self.revision.max(self.read_results.revision_floor) + 1;
        let starts_commit = std::mem::take(&mut self.starts_commit);
        EventRef { kind, starts_commit, revision: self.revision, key: key.as_bytes(), value }
            .encode(&mut self.events);
        self.revision
    }

    fn roll_back(&mut self, revision: u64, event_bytes: usize) {
        self.revision = revision;
        self.events.truncate(event_bytes);
        self.deleted_prefixes.retain(|deleted| deleted.revision <= revision);
        for (key, previous) in self.undo.drain(..).rev() {
            match previous {
                Some(key_state) => self.key_states.insert(key, key_state),
                None => self.key_states.remove(key),
            };
        }
    }

    /// Returns the batch's changes, without idempotency records.
    pub(super) fn into_write_set(self) -> WriteSet {
        let Self { revision, key_states, deleted_prefixes, events, .. } = self;
        let previous_revision = self.read_results.revision;
        let mut entries = Vec::with_capacity(key_states.len());
        let mut renewals = Vec::new();
        let encoded = Bytes::from(events.into_boxed_slice());
        for (key, KeyState { revision, expires_at_millis, value, is_renewed }) in key_states {
            if revision > previous_revision {
                let value = value.map(|source| match source {
                    ValueSource::Engine(stored) => stored.value.clone(),
                    ValueSource::Events(range) => encoded.slice(range),
                });
                entries.push(Change { key: key.into(), revision, value, expires_at_millis });
            } else if is_renewed {
                renewals.push((key.into(), expires_at_millis));
            }
        }
        entries.sort_unstable_by_key(|change| change.revision);
        let events = EventLog { previous_revision, revision, encoded };
        WriteSet { revision, entries, deleted_prefixes, renewals, records: Vec::new(), events }
    }
}

impl KeyState<'_> {
    fn deleted(revision: u64) -> Self {
        Self { revision, expires_at_millis: 0, value: None, is_renewed: false }
    }
}

/// Accepts surrounding whitespace, since a number from `echo` or an editor ends in a newline.
fn parse_number(value: &[u8]) -> Result<i64, FailureKind> {
    let text = str::from_utf8(value.trim_ascii()).ok();
    text.and_then(|text| text.parse().ok()).ok_or(FailureKind::NotANumber)
}
