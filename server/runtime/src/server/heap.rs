//! Keeps glibc's allocator from returning a handler thread's memory to the OS after every call.
//!
//! glibc trims a thread's heap whenever its last 128 KiB are free. A handler thread retains nothing
//! between calls, so each call would page in a compressor's tables or a large buffer again, which
//! doubles the cost of a gzipped call. Once a larger block has been freed, glibc retains twice that
//! size instead (`M_MMAP_THRESHOLD` in mallopt(3)).

/// Just above the default maximum message size. Receiving such a message would have the same
/// effect.
const BLOCK_BYTES: usize = (4 << 20) + (64 << 10);

pub(super) fn keep_freed_memory() {
    drop(std::hint::black_box(Vec::<u8>::with_capacity(BLOCK_BYTES)));
}
