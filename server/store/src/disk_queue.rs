//! The queue of a thread that syncs writes to disk: the committer's or the audit log's.

use std::{io, time::Duration};

use raincheck::{
    Batcher,
    batcher::{Completion, Receiver},
};
use tonic::Status;

/// Waiting lets the next process open the files, but a stalled disk must not block the exit.
const EXIT_TIMEOUT: Duration = Duration::from_secs(1);

/// Dropping it processes the queued items and stops the thread.
pub(crate) struct DiskQueue<T, C: Completion>(Batcher<T, C>);

impl<T: Send + 'static, C: Completion> DiskQueue<T, C> {
    /// The server limits the number of calls, so only the batcher's limits on bytes apply. No item
    /// is skipped: the committer checks for cancellation itself, and the audit log must record
    /// every write that may be executed.
    pub(crate) fn start(
        name: &'static str,
        run: impl FnOnce(&Receiver<T, C>) + Send + 'static,
    ) -> io::Result<Self> {
        let builder = Batcher::builder(name).max_items(usize::MAX).max_queued_items(usize::MAX);
        builder.skip_cancelled(false).start_thread(run).map(Self)
    }

    /// See [`Batcher::submit`].
    pub(crate) fn submit(&self, item: T, byte_count: usize, completion: C) -> Result<(), Status> {
        self.0.submit(item, byte_count, completion)
    }
}

impl<T, C: Completion> Drop for DiskQueue<T, C> {
    fn drop(&mut self) {
        self.0.shut_down(EXIT_TIMEOUT);
    }
}
