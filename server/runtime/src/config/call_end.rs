//! [`CallEnd`]: the argument of the `on_call_end` hook.

use std::{net::SocketAddr, time::Duration};

use tonic::Code;

use crate::types::Caller;

/// How a call ended. See [`Server::on_call_end`](crate::Server::on_call_end).
///
/// The four phases are all zero for a call that was refused on arrival.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct CallEnd<'a> {
    /// `package.Service/Method`, as the client sent it, so the method need not exist.
    pub method: &'a str,
    /// The caller that a hook identified, or else the peer's IP address.
    pub caller: &'a Caller,
    /// `None` on a Unix socket.
    pub remote_addr: Option<SocketAddr>,
    /// The status that the client was sent, or `Cancelled` if the client cancelled.
    pub code: Code,
    /// The value of `raincheck-refused`, such as `queue-delay`, if the call was refused.
    pub refusal: Option<&'static str>,
    /// The time until the handler started.
    pub queued: Duration,
    /// The time for which the handler occupied a thread.
    pub running: Duration,
    /// The time with a hold open and the handler not running.
    pub held: Duration,
    /// The rest: awaiting without a hold, receiving the request and sending the response.
    pub waiting: Duration,
}

impl CallEnd<'_> {
    /// The time from the call's arrival to its end.
    pub fn total(&self) -> Duration {
        self.queued + self.running + self.held + self.waiting
    }
}
