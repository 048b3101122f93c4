//! The configurable limits of a server.

use std::time::Duration;

use super::quota::Quota;

/// The limits of one server, across all of its connections. A call that would exceed one is refused
/// immediately.
///
/// They protect memory. Latency is controlled by the clients' deadlines and needs no tuning.
/// [`Control::set_limits`](crate::Control::set_limits) changes the limits while the server runs.
#[derive(Clone, Debug, PartialEq)]
pub struct Limits {
    /// Open connections, or fewer if they would use [reserved](crate::reserved_file_descriptors)
    /// file descriptors. At the limit, a new connection evicts the oldest one that has made no
    /// call, or is closed immediately if there is none.
    pub max_connections: usize,
    /// Calls that wait for a handler.
    pub queue: usize,
    /// Calls between arrival and response, including queued and held ones. A call that has timed
    /// out counts until its last hold ends.
    pub max_in_flight: usize,
    /// Long polls and streams, which are not counted in `max_in_flight`.
    pub max_long_lived: usize,
    /// Bytes of requests and unsent responses. Those of 2 KiB or less are not counted, since the
    /// limits on calls cap their total. One connection may use four fifths of this limit, which
    /// is thus also the limit on the size of a request message.
    pub max_buffered_bytes: usize,
    /// The timeout of a call that has no deadline, unless the call is long-lived or its method has
    /// [its own](crate::Server::method_timeout). The default, [`Duration::MAX`], sets none: such a
    /// call then fails only if a [hold](crate::Hold) on it stays open for a minute.
    pub default_timeout: Duration,
    /// Per-caller rate limits.
    pub quotas: Vec<Quota>,
}

impl Default for Limits {
    fn default() -> Self {
        Self {
            max_connections: 16_384,
            queue: 16_384,
            max_in_flight: 131_072,
            max_long_lived: 131_072,
            max_buffered_bytes: 512 << 20,
            default_timeout: Duration::MAX,
            quotas: Vec::new(),
        }
    }
}

impl Limits {
    pub(crate) fn get_default_timeout(&self) -> Option<Duration> {
        Some(self.default_timeout).filter(|timeout| *timeout != Duration::MAX)
    }

    /// Returns the name of the first limit that is zero, and so would refuse every call.
    pub(crate) fn find_zero_limit(&self) -> Option<&'static str> {
        [
            ("max_connections", self.max_connections == 0),
            ("queue", self.queue == 0),
            ("max_in_flight", self.max_in_flight == 0),
            ("max_long_lived", self.max_long_lived == 0),
            ("max_buffered_bytes", self.max_buffered_bytes == 0),
            ("default_timeout", self.default_timeout.is_zero()),
        ]
        .into_iter()
        .find_map(|(name, is_zero)| is_zero.then_some(name))
    }
}
