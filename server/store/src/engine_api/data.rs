//! The data that the store and an engine exchange.

use std::time::Duration;

use bytes::Bytes;
use raincheck_proto::store::Entry;
use raincheck_store_common::limits::MAX_MESSAGE_BYTES;

use crate::events::EventLog;

/// The maximum number of expired keys that one batch deletes.
pub(crate) const MAX_EXPIRED_KEYS: usize = 4096;

/// The maximum size of a page of several records. A larger record has a page of its own.
pub(crate) const RECORD_PAGE_BYTES: usize = 1 << 20;

/// Reserves part of a message for the page token.
const MAX_PAGE_BYTES: usize = MAX_MESSAGE_BYTES - (8 << 10);

/// A prefix delete of more keys, or of a larger page of keys, is a bulk delete.
const MAX_ENUMERATED_KEYS: usize = 10_000;
const MAX_ENUMERATED_BYTES: usize = 1 << 20;

/// Limits the long values that one batch reads for [`ReadSet::returned_keys`].
pub const MAX_BATCH_READ_BYTES: usize = 32 << 20;

/// A listing's snapshot is retained for at least this long after each page.
pub(crate) const SNAPSHOT_IDLE_TIMEOUT: Duration = Duration::from_secs(30);

/// The longest value that can be incremented. To save memory, an engine omits a longer value from
/// [`ReadResults`], unless its key is among [`ReadSet::returned_keys`].
pub const MAX_COUNTER_BYTES: usize = 1024;

/// The maximum encoded size of an entry's revision, expiry, tags and lengths.
pub const ENTRY_OVERHEAD_BYTES: usize = 34;

/// The revision and time at which a read was made.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct ReadPoint {
    /// The store's revision.
    pub revision: u64,
    /// The store's clock, since the Unix epoch.
    pub now_millis: u64,
}

/// A value and the revision that wrote it.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct StoredValue {
    /// The revision of the key's last change.
    pub revision: u64,
    /// The value that the client wrote, or empty if the engine omitted it.
    pub value: Bytes,
    /// The length of the value, even if it is omitted.
    pub value_bytes: usize,
    /// On the store's clock, or 0 for never.
    pub expires_at_millis: u64,
}

impl StoredValue {
    /// Whether the engine did not read the value.
    pub fn is_value_omitted(&self) -> bool {
        self.value.len() != self.value_bytes
    }

    pub(crate) fn into_entry(self, key: String, now_millis: u64) -> Entry {
        let ttl_remaining_millis = match self.expires_at_millis {
            0 => 0,
            time => time.saturating_sub(now_millis).max(1),
        };
        Entry { key, value: self.value, revision: self.revision, ttl_remaining_millis }
    }

    /// Whether the key has expired at `now_millis`.
    pub fn has_expired(&self, now_millis: u64) -> bool {
        (1..=now_millis).contains(&self.expires_at_millis)
    }
}

/// The result of reading one key.
#[derive(Debug)]
pub struct Lookup {
    /// When the key was read.
    pub read_point: ReadPoint,
    /// `None` if the key is absent.
    pub stored: Option<StoredValue>,
}

/// A range of keys to read in order, and the limits of one page.
#[derive(Clone, Debug)]
pub struct Range {
    /// The prefix of every key in the range.
    pub prefix: String,
    /// The exclusive lower bound. It is empty, or starts with `prefix`.
    pub after: String,
    /// Whether to return empty values.
    pub keys_only: bool,
    /// The maximum number of entries in a page.
    pub max_entries: usize,
    /// The maximum size of a page, counting keys, values and [`ENTRY_OVERHEAD_BYTES`] per entry. It
    /// exceeds the size of any single entry.
    pub max_bytes: usize,
}

impl Range {
    /// Every key that starts with `prefix`, with its value, in pages that fit in a message.
    pub(crate) fn full_range(prefix: String, max_entries: usize) -> Self {
        Self {
            prefix,
            after: String::new(),
            keys_only: false,
            max_entries,
            max_bytes: MAX_PAGE_BYTES,
        }
    }

    /// The page of keys that a batch reads for one of [`ReadSet::prefixes`].
    pub fn for_prefix_delete(prefix: &str) -> Self {
        let range = Self::full_range(prefix.into(), MAX_ENUMERATED_KEYS);
        Self { keys_only: true, max_bytes: MAX_ENUMERATED_BYTES, ..range }
    }

    /// The inclusive lower bound of the range's keys.
    pub(crate) fn compute_start(&self) -> Vec<u8> {
        match self.after.as_str() {
            "" => self.prefix.as_bytes().to_vec(),
            after => compute_successor(after.as_bytes()),
        }
    }
}

/// Returns the first byte string that sorts after `key`.
pub(crate) fn compute_successor(key: &[u8]) -> Vec<u8> {
    [key, &[0]].concat()
}

/// Returns an exclusive upper bound for the keys under `prefix`. UTF-8 never contains 0xff.
pub(crate) fn compute_prefix_end(prefix: &str) -> Vec<u8> {
    [prefix.as_bytes(), &[0xff]].concat()
}

/// Identifies the snapshot of a [`Page`].
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct SnapshotId {
    /// The store's revision.
    pub revision: u64,
    /// See [`Page::settled_millis`].
    pub settled_millis: u64,
}

/// The first entries of a [`Range`].
#[derive(Debug, Default)]
pub struct Page {
    /// When the page was read.
    pub read_point: ReadPoint,
    /// No later batch has an earlier time, so keys that expired by this time cannot be renewed. The
    /// page omits them. It is at least the time of the last batch.
    pub settled_millis: u64,
    /// In the order of the keys' bytes.
    pub entries: Vec<(String, StoredValue)>,
    /// Whether the range has further entries.
    pub has_more: bool,
}

impl Page {
    /// The id with which to read the following pages.
    pub fn snapshot_id(&self) -> SnapshotId {
        SnapshotId { revision: self.read_point.revision, settled_millis: self.settled_millis }
    }
}

/// The keys and records that must be read to evaluate a batch.
#[derive(Debug, Default)]
pub struct ReadSet<'a> {
    /// The keys whose current state is needed. An unconditional put needs none.
    pub keys: Vec<&'a str>,
    /// The sorted subset of `keys` whose values are returned to callers. The engine reads those
    /// values in order, up to a total of [`MAX_BATCH_READ_BYTES`].
    pub returned_keys: Vec<&'a str>,
    /// The prefixes that the batch deletes.
    pub prefixes: Vec<&'a str>,
    /// Idempotency records, by id.
    pub records: Vec<&'a [u8]>,
}

/// The results of a [`ReadSet`], in the same order.
#[derive(Debug, Default)]
pub struct ReadResults {
    /// The store's revision.
    pub revision: u64,
    /// The store's clock, since the Unix epoch.
    pub now_millis: u64,
    /// If the storage may be new or rewound, a revision that no store has issued yet, which new
    /// revisions must exceed. Otherwise 0.
    pub revision_floor: u64,
    /// The state of each requested key. See [`MAX_COUNTER_BYTES`].
    pub values: Vec<Option<StoredValue>>,
    /// The page of [`Range::for_prefix_delete`] for each requested prefix.
    pub prefix_pages: Vec<Page>,
    /// The latest body of each requested record, which may have expired.
    pub records: Vec<Option<Bytes>>,
}

/// The changes and records that a batch writes.
#[derive(Debug, Default)]
pub struct WriteSet {
    /// The store's revision after the batch.
    pub revision: u64,
    /// The last change to each key, in order of revision.
    pub entries: Vec<Change>,
    /// The bulk deletes, which precede `entries`.
    pub deleted_prefixes: Vec<DeletedPrefix>,
    /// New expiry times of present keys that are not in `entries`.
    pub renewals: Vec<(String, u64)>,
    /// New idempotency records, each id once.
    pub records: Vec<NewRecord>,
    /// Every change, including those that a later one overwrote.
    pub events: EventLog,
}

/// A bulk delete.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct DeletedPrefix {
    /// The prefix of the deleted keys.
    pub prefix: String,
    /// The revision of the delete. It removes the keys that have a lower one.
    pub revision: u64,
}

impl DeletedPrefix {
    /// Whether this delete removes `key`, whose last change has `revision`.
    pub fn covers(&self, key: &[u8], revision: u64) -> bool {
        revision < self.revision && key.starts_with(self.prefix.as_bytes())
    }
}

/// A put or a delete.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Change {
    /// The key that changes.
    pub key: String,
    /// The revision of this change.
    pub revision: u64,
    /// `None` deletes the key.
    pub value: Option<Bytes>,
    /// On the store's clock, or 0 for never.
    pub expires_at_millis: u64,
}

/// An idempotency record, which is opaque to the engine.
#[derive(Clone, Debug)]
pub struct NewRecord {
    /// The lookup key.
    pub id: Vec<u8>,
    /// The encoded record.
    pub body: Vec<u8>,
    /// The time from which the engine may delete the record.
    pub expires_at_millis: u64,
}

/// An idempotency record in a [`Snapshot`](super::Snapshot). It may have expired.
#[derive(Clone, Debug)]
pub struct StoredRecord {
    /// See [`NewRecord::id`].
    pub id: Bytes,
    /// See [`NewRecord::body`].
    pub body: Bytes,
}

/// The result of a scan for expired keys.
#[derive(Debug, Default)]
pub struct ExpiredKeys {
    /// Up to one batch of the keys that have expired. The most recently expired ones come first, so
    /// that a backlog does not delay the expiry of a lock.
    pub keys: Vec<String>,
    /// The time until the next known expiry. Zero if more keys have already expired.
    pub next_expiry_delay: Option<Duration>,
}
