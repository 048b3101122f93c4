//! The builder methods for TCP and HTTP settings, under tonic's names.

use std::time::Duration;

use super::builder::Server;

/// Settings for TCP and HTTP. For an optional size or timeout, `None` keeps the current value.
impl<L> Server<L> {
    /// Also serves HTTP/1.1 on the same port, for [HTTP routes](Self::add_routes) and gRPC-Web. Off
    /// by default. gRPC itself needs HTTP/2.
    pub fn accept_http1(mut self, accepts_http1: bool) -> Self {
        self.transport.accepts_http1 = accepts_http1;
        self
    }

    /// Closes an HTTP/1.1 connection whose peer takes this long to send a request's whole head, to
    /// send more of its body, or to read more of a response. 75 s by default.
    pub fn http1_idle_timeout(mut self, timeout: Duration) -> Self {
        self.transport.http1_idle_timeout = timeout;
        self
    }

    /// How many bytes of a streaming request may wait for the handler. 1 MiB by default.
    pub fn initial_stream_window_size(mut self, bytes: impl Into<Option<u32>>) -> Self {
        self.transport.stream_window = bytes.into().unwrap_or(self.transport.stream_window);
        self
    }

    /// How many bytes may be in flight on one connection. 8 MiB by default.
    pub fn initial_connection_window_size(mut self, bytes: impl Into<Option<u32>>) -> Self {
        self.transport.connection_window = bytes.into().unwrap_or(self.transport.connection_window);
        self
    }

    /// Concurrent calls on one connection. Unlimited by default: clients would queue calls where
    /// the server cannot see them, and [`Limits`](crate::Limits) already applies to the whole
    /// server.
    pub fn max_concurrent_streams(mut self, max: impl Into<Option<u32>>) -> Self {
        self.transport.max_streams = max.into();
        self
    }

    /// The largest HTTP/2 frame that peers may send. 16 KiB by default.
    pub fn max_frame_size(mut self, bytes: impl Into<Option<u32>>) -> Self {
        self.transport.max_frame_size = bytes.into().unwrap_or(self.transport.max_frame_size);
        self
    }

    /// The maximum size of a call's metadata, and of an HTTP/1.1 request's head. 16 KiB by default.
    pub fn http2_max_header_list_size(mut self, bytes: impl Into<Option<u32>>) -> Self {
        self.transport.max_header_list_size =
            bytes.into().unwrap_or(self.transport.max_header_list_size);
        self
    }

    /// Has no effect. tonic adapts its windows so that they do not limit large requests. Here the
    /// stream window does not limit a call's first message of up to 4 MiB, and the connection
    /// window is replenished as data arrives. For a stream over a long path, raise
    /// [`initial_stream_window_size`](Self::initial_stream_window_size).
    pub fn http2_adaptive_window(self, _is_enabled: Option<bool>) -> Self {
        self
    }

    /// Has no effect, since a stream that its client resets leaves no state to limit. Cancellations
    /// never close a connection.
    pub fn http2_max_pending_accept_reset_streams(self, _max: Option<usize>) -> Self {
        self
    }

    /// Has no effect, since a stream that the server resets leaves no state to limit. A peer that
    /// provokes resets and does not read them is itself no longer read.
    pub fn http2_max_local_error_reset_streams(self, _max: Option<usize>) -> Self {
        self
    }

    /// Pings a peer that has sent nothing for `interval`. Two minutes by default; `None` disables
    /// pings.
    pub fn http2_keepalive_interval(mut self, interval: Option<Duration>) -> Self {
        self.transport.keepalive_interval = interval;
        self
    }

    /// Closes a connection whose peer does not acknowledge that ping within `timeout`. 20 s by
    /// default.
    pub fn http2_keepalive_timeout(mut self, timeout: Option<Duration>) -> Self {
        self.transport.keepalive_timeout = timeout.unwrap_or(self.transport.keepalive_timeout);
        self
    }

    /// Sends GOAWAY after `age` (±10%), so that clients reconnect and discover new replicas. Calls
    /// in flight finish.
    pub fn max_connection_age(mut self, age: Duration) -> Self {
        self.transport.max_age = Some(age);
        self
    }

    /// How long calls may continue after that GOAWAY. Unlimited by default.
    pub fn max_connection_age_grace(mut self, grace: Duration) -> Self {
        self.transport.max_age_grace = Some(grace);
        self
    }

    /// Sets `TCP_NODELAY`, which is on by default.
    pub fn tcp_nodelay(mut self, enabled: bool) -> Self {
        self.transport.nodelay = enabled;
        self
    }

    /// Starts TCP keepalive probes after the connection is idle for `time`. Off by default.
    pub fn tcp_keepalive(mut self, time: Option<Duration>) -> Self {
        self.transport.tcp_keepalive = time;
        self
    }

    /// The time between TCP keepalive probes.
    pub fn tcp_keepalive_interval(mut self, interval: Option<Duration>) -> Self {
        self.transport.tcp_keepalive_interval = interval;
        self
    }

    /// How many unacknowledged TCP keepalive probes close a connection.
    pub fn tcp_keepalive_retries(mut self, retries: Option<u32>) -> Self {
        self.transport.tcp_keepalive_retries = retries;
        self
    }
}
