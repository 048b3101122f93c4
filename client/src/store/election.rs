//! Leader election: the leader holds a lock, and observers watch its key.

use std::time::Duration;

use bytes::Bytes;
use raincheck_proto::store::{Entry, EventKind, WatchRequest};
use tonic::Status;

use super::{
    client::Store,
    lock::Lock,
    watch::{Update, Watch},
};

/// An election among the clients that use one key.
#[derive(Clone, Debug)]
pub struct Election {
    store: Store,
    key: String,
}

/// The winner of an [`Election`].
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Leader {
    /// The name with which it campaigned.
    pub name: Bytes,
    /// Its lock's fencing token, which is higher for each later leader.
    pub term: u64,
}

/// The changes of leader in an [`Election`].
#[derive(Debug)]
pub struct LeaderWatch(Watch);

impl Election {
    /// Creates a handle to the election on `key`.
    pub fn new(store: &Store, key: impl Into<String>) -> Self {
        Self { store: store.clone(), key: key.into() }
    }

    /// Waits until this client is the leader. It leads while it holds the returned lock, and
    /// releasing that resigns. If it crashes, the next candidate leads within `ttl`.
    pub async fn campaign(&self, name: impl Into<Bytes>, ttl: Duration) -> Result<Lock, Status> {
        self.store.lock(&self.key, name, ttl).await
    }

    /// Returns the current leader, if there is one.
    pub async fn get_leader(&self) -> Result<Option<Leader>, Status> {
        Ok(self.store.get(&self.key).await?.map(Leader::from_entry))
    }

    /// Starts watching the leader.
    pub async fn watch_leader(&self) -> Result<LeaderWatch, Status> {
        let request =
            WatchRequest { key: self.key.clone(), snapshot: true, ..WatchRequest::default() };
        self.store.watch(request).await.map(LeaderWatch)
    }
}

impl Leader {
    fn from_entry(entry: Entry) -> Self {
        Self { name: entry.value, term: entry.revision }
    }
}

impl LeaderWatch {
    /// Returns the current leader at the first call, and then waits for each change. Of several
    /// changes that arrive together, it returns the last. Safe to cancel.
    pub async fn next_leader(&mut self) -> Result<Option<Leader>, Status> {
        Ok(match self.0.next_update().await? {
            Update::Snapshot(mut entries) => entries.pop().map(Leader::from_entry),
            Update::Events(mut events) => events
                .pop_if(|event| event.kind() == EventKind::Put)
                .map(|event| Leader { name: event.value, term: event.revision }),
        })
    }
}
