//! The Lock calls that found their key present.
//!
//! The first one joins the batch that removes the key, so a lock changes hands with one sync, and
//! its previous holder cannot take it back ahead of the queue.

use std::{
    collections::{BTreeMap, BTreeSet, VecDeque},
    ops::Bound,
    time::Instant,
};

use raincheck_proto::store::write::Kind;

use crate::write_request::{WriteTransaction, get_key};

/// A write and its caller.
pub(super) struct Job<C> {
    pub(super) transaction: WriteTransaction,
    pub(super) caller: C,
    /// Set once the job has been queued here.
    pub(super) has_waited: bool,
}

/// By key. No queue is empty. The runtime limits the number of Lock calls.
pub(super) struct LockQueues<C>(BTreeMap<String, VecDeque<Job<C>>>);

impl<C> LockQueues<C> {
    pub(super) fn new() -> Self {
        Self(BTreeMap::new())
    }

    /// Queues a Lock whose attempt failed. One that has already waited keeps its position.
    pub(super) fn push_job(&mut self, mut job: Job<C>) {
        let queue = self.0.entry(get_key(&job.transaction.writes[0]).into()).or_default();
        match std::mem::replace(&mut job.has_waited, true) {
            true => queue.push_front(job),
            false => queue.push_back(job),
        }
    }

    /// Adds to `jobs` the first waiter of each key that they, or the removal of `expired`, may leave
    /// absent. The waiters follow the other writes and precede new Lock calls. Also adds those of
    /// the keys' jobs for which `is_finished` is true.
    pub(super) fn extend_batch(
        &mut self,
        jobs: &mut Vec<Job<C>>,
        expired: &[String],
        is_finished: impl Fn(&Job<C>) -> bool,
    ) {
        if self.0.is_empty() {
            return;
        }
        let mut keys: Vec<&str> = expired.iter().map(String::as_str).collect();
        for write in jobs.iter().flat_map(|job| &job.transaction.writes) {
            match write {
                Kind::DeletePrefix(delete) => {
                    let later = self
                        .0
                        .range::<str, _>((Bound::Included(&*delete.prefix), Bound::Unbounded));
                    keys.extend(
                        later
                            .map(|(key, _)| key.as_str())
                            .take_while(|key| key.starts_with(&delete.prefix)),
                    );
                }
                _ => keys.push(get_key(write)),
            }
        }
        let keys: BTreeSet<String> =
            keys.into_iter().filter(|key| self.0.contains_key(*key)).map(Into::into).collect();
        let new_locks: Vec<_> =
            jobs.extract_if(.., |job| job.transaction.lock_deadline.is_some()).collect();
        for key in keys {
            let Some(queue) = self.0.remove(&key) else { continue };
            let (finished, mut waiting): (VecDeque<_>, VecDeque<_>) =
                queue.into_iter().partition(&is_finished);
            jobs.extend(waiting.pop_front().into_iter().chain(finished));
            if !waiting.is_empty() {
                self.0.insert(key, waiting);
            }
        }
        jobs.extend(new_locks);
    }

    /// Returns the keys that have a job for which `is_finished` is true.
    pub(super) fn find_keys(
        &self,
        is_finished: impl Fn(&Job<C>) -> bool,
    ) -> impl Iterator<Item = String> {
        self.0
            .iter()
            .filter(move |(_, queue)| queue.iter().any(&is_finished))
            .map(|(key, _)| key.clone())
    }
}

impl<C> Job<C> {
    /// Whether this is a Lock that may still wait at `now`.
    pub(super) fn may_wait(&self, now: Instant) -> bool {
        self.transaction.lock_deadline.is_some_and(|deadline| now < deadline)
    }
}
