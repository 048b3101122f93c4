//! Divides the process's file descriptors between connections and all other uses.
//!
//! Peers control the number of connections. If connections could use the last file descriptor, an
//! idle peer could make a flush, a database connection or a health probe fail.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

const MAX_RESERVED_DESCRIPTORS: usize = 2048;

/// A Tokio runtime has a poller, its duplicate, a waker and a signal pipe.
const DESCRIPTORS_PER_IO_THREAD: usize = 4;

/// `RLIMIT_NOFILE` applies to the process, so all of its servers share one count.
static USED_DESCRIPTORS: AtomicUsize = AtomicUsize::new(0);

/// The number of file descriptors that the connections of this process's servers never use: half of
/// the soft limit on open files, and at most 2,048.
///
/// An admin port uses up to an eighth of them. Size file caches and connection pools to fit the
/// rest.
pub fn reserved_file_descriptors() -> usize {
    compute_reserve(read_file_limit())
}

/// Returns how many file descriptors connections and I/O threads may use.
pub(crate) fn read_connection_capacity() -> usize {
    let limit = read_file_limit();
    limit - compute_reserve(limit)
}

pub(crate) fn has_free_descriptor() -> bool {
    USED_DESCRIPTORS.load(Relaxed) < read_connection_capacity()
}

fn compute_reserve(file_limit: usize) -> usize {
    (file_limit / 2).min(MAX_RESERVED_DESCRIPTORS)
}

fn read_file_limit() -> usize {
    #[cfg(unix)]
    if let Some(limit) = rustix::process::getrlimit(rustix::process::Resource::Nofile).current {
        return limit.try_into().unwrap_or(usize::MAX);
    }
    usize::MAX
}

/// File descriptors that count against the connection capacity until this is dropped.
pub(crate) struct FileDescriptorGuard(usize);

impl FileDescriptorGuard {
    pub(crate) fn for_connection() -> Self {
        Self::new(1)
    }

    /// At most half of the capacity, so that a server with many cores can still accept.
    pub(crate) fn for_io_threads(thread_count: usize) -> Self {
        Self::new((thread_count * DESCRIPTORS_PER_IO_THREAD).min(read_connection_capacity() / 2))
    }

    fn new(descriptor_count: usize) -> Self {
        USED_DESCRIPTORS.fetch_add(descriptor_count, Relaxed);
        Self(descriptor_count)
    }
}

impl Drop for FileDescriptorGuard {
    fn drop(&mut self) {
        USED_DESCRIPTORS.fetch_sub(self.0, Relaxed);
    }
}
