//! The public summary of a server's load.

/// A snapshot of a server's load.
#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize)]
#[non_exhaustive]
pub struct Stats {
    /// Open connections.
    pub connections: usize,
    /// Calls that wait for a handler.
    pub queued: usize,
    /// Calls that count against [`Limits::max_in_flight`](crate::Limits::max_in_flight), and
    /// critical ones.
    pub in_flight: usize,
    /// Long polls and streams.
    pub long_lived: usize,
    /// Bytes that count against [`Limits::max_buffered_bytes`](crate::Limits::max_buffered_bytes).
    pub buffered_bytes: usize,
    /// Threads in the handler pool, idle ones included.
    pub handler_threads: usize,
}
