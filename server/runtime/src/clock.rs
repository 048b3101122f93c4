//! The clock that times calls and connections.

use std::time::Instant;

/// Follows a paused Tokio clock, as the timers that enforce these times do. Without Tokio's
/// `test-util` feature it is `Instant::now`, and with it one more atomic load.
#[inline]
pub(crate) fn now() -> Instant {
    tokio::time::Instant::now().into_std()
}
