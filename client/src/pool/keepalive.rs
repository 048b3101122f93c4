//! Detects a connection that is idle, or whose server is unresponsive.

use std::{sync::Weak, time::Duration};

use tokio::time::{Instant, sleep, timeout};

use super::connection::PooledConnection;
use crate::multiplexer::Pinger;

/// gRPC servers disconnect a client that pings more often than this between responses. In that
/// time, the socket's `ack_timeout` detects an unreachable server.
const MIN_PING_INTERVAL_WITHOUT_RESPONSE: Duration = Duration::from_secs(300);

/// The server did not acknowledge a ping in time.
pub(super) struct KeepaliveTimeout;

/// Checks `connection` every `interval`. Calls `on_idle` if it has had no call, and pings the
/// server if its calls have had no response. Returns `None` if the connection is already closing.
pub(super) async fn run_keepalive(
    connection: &Weak<PooledConnection>,
    pinger: Pinger,
    interval: Duration,
    ping_timeout: Duration,
    on_idle: impl Fn(&PooledConnection),
) -> Option<KeepaliveTimeout> {
    // The response count at the last ping, and the time of that ping.
    let mut last_ping: Option<(u64, Instant)> = None;
    loop {
        let previous_request_count = connection.upgrade()?.request_count();
        let previous_response_count = connection.upgrade()?.response_count();
        sleep(interval).await;
        let connection = connection.upgrade()?;
        let response_count = connection.response_count();
        let may_ping = last_ping.is_none_or(|(count_at_ping, sent_at)| {
            count_at_ping != response_count
                || sent_at.elapsed() > MIN_PING_INTERVAL_WITHOUT_RESPONSE
        });
        // Calls may be waiting for a connection whose stream limit is 0.
        if connection.request_count() == previous_request_count
            && connection.stream_count() == 0
            && connection.has_stream_capacity()
        {
            on_idle(&connection);
        } else if response_count == previous_response_count && may_ping {
            drop(connection);
            last_ping = Some((response_count, Instant::now()));
            if timeout(ping_timeout, pinger.ping()).await.is_err() {
                return Some(KeepaliveTimeout);
            }
        }
    }
}
