//! The server's own limits on the duration of a call.

use std::time::Duration;

/// Applies where neither the client nor the server has set a timeout. It ends a call with a leaked
/// hold, and overload control assumes it as the call's timeout.
pub(crate) const HOLD_TIMEOUT: Duration = Duration::from_secs(60);

#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct ServerTimeouts {
    /// The time from arrival within which the response must start.
    pub(crate) response: Option<Duration>,
    pub(crate) fallback: FallbackTimeout,
    /// The permit's `timeout` is [`HOLD_TIMEOUT`] for lack of any other, and does not end the call.
    pub(crate) is_assumed: bool,
}

/// What limits a call that has no deadline.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) enum FallbackTimeout {
    /// The call has a deadline, or its method is marked long-lived or has a timeout of its own.
    #[default]
    None,
    /// `default_timeout` is set. It is the permit's `timeout`, so it does not apply to a stream.
    Default,
    /// [`HOLD_TIMEOUT`].
    Hold,
}
