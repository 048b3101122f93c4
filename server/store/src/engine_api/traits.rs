//! The traits that an engine implements.

use tonic::async_trait;

use super::{
    change_feed::ChangeFeed,
    data::{
        ExpiredKeys, Lookup, Page, Range, ReadResults, ReadSet, SnapshotId, StoredRecord, WriteSet,
    },
    error::EngineError,
};

/// Durable storage. Reads see every transaction that has returned, on any replica, and nothing that
/// is not durable. They may also see expired entries that have not been deleted yet.
///
/// Methods may block. Only the committer calls `lock`, `transact` and `run_maintenance`.
#[async_trait]
pub trait Engine: Send + Sync + 'static {
    /// Called once, at startup. Reports the store's revision to `feed` before returning. An engine
    /// that replicas share then keeps reporting their changes, and database outages.
    fn subscribe_changes(&self, feed: ChangeFeed);

    /// Returns the revision of the last change.
    async fn revision(&self) -> Result<u64, EngineError>;

    /// Reads the value of `key`.
    async fn get(&self, key: &str) -> Result<Lookup, EngineError>;

    /// Reads the first page of `range`, at one revision. If the range has more entries, retains the
    /// page's snapshot for [`scan_at`](Self::scan_at), for a limited time.
    async fn scan(&self, range: &Range) -> Result<Page, EngineError>;

    /// Reads the first page of `range` in an earlier page's snapshot, or returns `None` if that
    /// snapshot is gone.
    async fn scan_at(
        &self,
        range: &Range,
        snapshot: SnapshotId,
    ) -> Result<Option<Page>, EngineError>;

    /// Estimates how many keys start with `prefix`. After the first poll, counting continues in the
    /// background.
    async fn count(&self, prefix: &str) -> Result<u64, EngineError>;

    /// Opens a snapshot of `range`, which stays valid until it is dropped and does not block
    /// writes.
    async fn snapshot(&self, range: Range) -> Result<Box<dyn Snapshot>, EngineError>;

    /// Waits for other replicas' transactions, and begins one that `transact` must then finish. It
    /// is a separate step so that writes that arrive during the wait can join the batch.
    fn lock(&self) -> Result<(), EngineError> {
        Ok(())
    }

    /// Reads `read_set`, calls `decide` once, and commits its result atomically and durably. No
    /// other transaction runs between the read and the write.
    fn transact(
        &self,
        read_set: &ReadSet<'_>,
        decide: &mut dyn FnMut(ReadResults) -> WriteSet,
    ) -> Result<WriteSet, EngineError>;

    /// Runs engine-specific maintenance and returns the expired keys.
    fn run_maintenance(&self) -> Result<ExpiredKeys, EngineError>;
}

/// A consistent view of a range at one revision.
#[async_trait]
pub trait Snapshot: Send {
    /// Reads the next page of entries.
    async fn next_page(&mut self) -> Result<Page, EngineError>;

    /// Reads the next idempotency records at the same revision. Returns an empty list at the end.
    async fn next_records(&mut self) -> Result<Vec<StoredRecord>, EngineError>;

    /// Whether the snapshot's cost grows with each later write, so that it must be read promptly.
    fn blocks_garbage_collection(&self) -> bool;
}
