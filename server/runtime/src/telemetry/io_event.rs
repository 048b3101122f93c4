//! What I/O threads count, to show which of their scheduling rules are at work.

#[derive(Clone, Copy)]
pub(crate) enum IoEvent {
    /// A thread slept between rounds, since calls were waiting for handlers anyway.
    Sleep,
    /// A ping was sent to measure how long calls wait in a socket.
    BacklogProbe,
    /// A connection's stream limit was lowered.
    StreamLimit,
    /// A handler blocked a thread, and another took over its connections.
    Takeover,
}

impl IoEvent {
    /// The label values, in the order of the variants.
    pub(super) const NAMES: [&str; 4] = ["sleep", "backlog-probe", "stream-limit", "takeover"];
}
