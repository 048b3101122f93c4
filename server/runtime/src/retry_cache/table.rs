//! The keys whose calls are running or completed. A completed key is never evicted before its
//! retention ends, and a running one is never evicted.

use std::{
    collections::VecDeque,
    hash::{BuildHasher, RandomState},
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
    time::Duration,
};

use dashmap::DashMap;
use parking_lot::Mutex;
use raincheck_wire::refusal::PUSHBACK;
use tokio::{sync::watch, time::Instant};
use tonic::Status;

use super::message::{BufferedBody, CachedResponse};

/// The overhead of a key in the map and the queue, including their spare capacity.
const ENTRY_BYTES: usize = 256;

/// Each lookup evicts at most this many expired keys, so that no single call pays for a burst.
const MAX_EVICTIONS_PER_LOOKUP: usize = 64;

type CacheKey = Arc<[u8]>;

pub(super) struct CacheTable {
    retention: Duration,
    max_bytes: usize,
    used_bytes: AtomicUsize,
    entries: DashMap<CacheKey, CacheEntry>,
    /// Completed keys, oldest first.
    completed: Mutex<VecDeque<(Instant, CacheKey)>>,
    hasher: RandomState,
}

struct CacheEntry {
    digest: u64,
    bytes: usize,
    state: EntryState,
}

enum EntryState {
    /// The channel closes when the call has ended.
    Running(watch::Receiver<()>),
    /// `None` if the response did not fit in the cache.
    Completed(Option<Arc<CachedResponse>>),
}

pub(super) enum CacheLookup {
    Miss(KeyLock),
    Hit(Arc<CachedResponse>),
    /// Repeat the lookup once this channel closes.
    InProgress(watch::Receiver<()>),
}

/// The exclusive right to run a key's call. Dropping it frees the key for a retry.
pub(super) struct KeyLock {
    table: Arc<CacheTable>,
    cache_key: CacheKey,
    is_stored: bool,
    _running: watch::Sender<()>,
}

impl CacheTable {
    pub(super) fn new(retention: Duration, max_bytes: usize) -> Arc<Self> {
        Arc::new(Self {
            retention,
            max_bytes,
            used_bytes: 0.into(),
            entries: DashMap::new(),
            completed: Mutex::default(),
            hasher: RandomState::new(),
        })
    }

    pub(super) fn used_bytes(&self) -> usize {
        self.used_bytes.load(Relaxed)
    }

    pub(super) fn compute_digest(&self, path: &str, request: &BufferedBody) -> u64 {
        self.hasher.hash_one((path, &request.data))
    }

    pub(super) fn lookup_or_lock(
        self: &Arc<Self>,
        cache_key: &CacheKey,
        digest: u64,
    ) -> Result<CacheLookup, Status> {
        self.evict_expired();
        match self.entries.entry(cache_key.clone()) {
            dashmap::Entry::Occupied(entry) if entry.get().digest != digest => {
                Err(Status::invalid_argument(
                    "idempotency-key was already used with another request; make a new key for each call",
                ))
            }
            dashmap::Entry::Occupied(entry) => match &entry.get().state {
                EntryState::Running(running) => Ok(CacheLookup::InProgress(running.clone())),
                EntryState::Completed(Some(cached)) => Ok(CacheLookup::Hit(cached.clone())),
                EntryState::Completed(None) => Err(Status::already_exists(
                    "the call with this idempotency-key succeeded, but its response was too large to cache",
                )),
            },
            dashmap::Entry::Vacant(entry) => {
                let bytes = ENTRY_BYTES + cache_key.len();
                // The last quarter is reserved for the responses of calls that are already running.
                if !self.reserve(bytes, self.max_bytes - self.max_bytes / 4) {
                    let mut status = Status::resource_exhausted("the retry cache is full");
                    status
                        .metadata_mut()
                        .as_mut()
                        .insert(PUSHBACK, fastrand::u32(500..1500).into());
                    return Err(status);
                }
                let (_running, receiver) = watch::channel(());
                entry.insert(CacheEntry { digest, bytes, state: EntryState::Running(receiver) });
                Ok(CacheLookup::Miss(KeyLock {
                    table: self.clone(),
                    cache_key: cache_key.clone(),
                    is_stored: false,
                    _running,
                }))
            }
        }
    }

    fn reserve(&self, bytes: usize, limit: usize) -> bool {
        let add = |used: usize| used.checked_add(bytes).filter(|total| *total <= limit);
        self.used_bytes.try_update(Relaxed, Relaxed, add).is_ok()
    }

    fn remove(&self, cache_key: &CacheKey) {
        if let Some((_, entry)) = self.entries.remove(cache_key) {
            self.used_bytes.fetch_sub(entry.bytes, Relaxed);
        }
    }

    fn evict_expired(&self) {
        let now = Instant::now();
        let is_expired = |(completed_at, _): &mut (Instant, CacheKey)| {
            now.duration_since(*completed_at) >= self.retention
        };
        let expired = std::iter::from_fn(|| self.completed.lock().pop_front_if(is_expired));
        expired.take(MAX_EVICTIONS_PER_LOOKUP).for_each(|(_, cache_key)| self.remove(&cache_key));
    }
}

impl KeyLock {
    pub(super) fn store_response(mut self, cached: CachedResponse) {
        let table = &self.table;
        if let Some(mut entry) = table.entries.get_mut(&self.cache_key) {
            let bytes = cached.size_bytes();
            let fits = table.reserve(bytes, table.max_bytes);
            entry.bytes += if fits { bytes } else { 0 };
            entry.state = EntryState::Completed(fits.then(|| Arc::new(cached)));
        }
        table.completed.lock().push_back((Instant::now(), self.cache_key.clone()));
        self.is_stored = true;
    }
}

impl Drop for KeyLock {
    fn drop(&mut self) {
        if !self.is_stored {
            self.table.remove(&self.cache_key);
        }
    }
}
