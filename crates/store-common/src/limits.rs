//! The limits and defaults that `store.proto` states.

use std::time::Duration;

/// The maximum length of a key or prefix.
pub const MAX_KEY_BYTES: usize = 1024;

/// The maximum length of a value.
pub const MAX_VALUE_BYTES: usize = 1 << 20;

/// The maximum number of writes in a Commit, and of renewals in a Renew.
pub const MAX_WRITES: usize = 1000;

/// The maximum number of prefix deletes in a Commit.
pub const MAX_PREFIX_DELETES: usize = 16;

/// The maximum size of a request or response, which is gRPC's default limit.
pub const MAX_MESSAGE_BYTES: usize = 4 << 20;

/// The page size of a List whose `page_size` is unset.
pub const DEFAULT_PAGE_ENTRIES: usize = 100;

/// The maximum `page_size`.
pub const MAX_PAGE_ENTRIES: usize = 1000;

/// The maximum `max_wait_millis`.
pub const MAX_WAIT_MILLIS: usize = 300_000;

/// How long a store retains an idempotency record by default.
pub const DEFAULT_RETENTION: Duration = Duration::from_secs(3600);

/// Converts a Wait's `max_wait_millis` to a duration. 0 selects the default of 30 s.
pub fn max_wait(max_wait_millis: u32) -> Duration {
    match max_wait_millis {
        0 => Duration::from_secs(30),
        millis => Duration::from_millis(millis.into()),
    }
}
