//! Closes a connection in the two steps of RFC 9113, section 6.8, so that no call in transit is lost.

use raincheck_http2::{ErrorCode, Event};

use super::{context::CONNECTION_LOG_TARGET, lifecycle::LifecycleAction, streams::Streams};

/// Its acknowledgement follows every call that the client sent before it saw the first GOAWAY.
const SHUTDOWN_PING: [u8; 8] = *b"shutdown";

#[derive(Clone, Copy, PartialEq)]
pub(super) enum GoawayState {
    NotSent,
    /// Calls in transit are still accepted.
    Announced,
    /// The connection closes when its last call ends.
    Final,
}

impl GoawayState {
    /// Returns whether this iteration is the connection's last.
    pub(super) fn apply_action(&mut self, action: LifecycleAction, streams: &mut Streams) -> bool {
        match action {
            LifecycleAction::Continue => return false,
            LifecycleAction::SendGoaway => log_goaway("max_connection_age", streams),
            LifecycleAction::Drain => {
                log_goaway("drain", streams);
                streams.terminate_long_lived();
            }
            LifecycleAction::SendFinalGoaway => {
                log_goaway("close", streams);
                streams.http2_mut().send_goaway(ErrorCode::NO_ERROR, b"");
                return true;
            }
            LifecycleAction::Close => {
                streams.abort_all();
                return true;
            }
        }
        if *self == Self::NotSent {
            *self = Self::Announced;
            streams.http2_mut().announce_shutdown();
            streams.http2_mut().send_ping(SHUTDOWN_PING);
        }
        false
    }

    /// Whether `event` shows that the client opens no more streams.
    pub(super) fn is_last_client_event(self, event: &Event<'_>) -> bool {
        match event {
            Event::PingAck { payload: SHUTDOWN_PING } => self == Self::Announced,
            other => matches!(other, Event::GoAway { .. }),
        }
    }

    pub(super) fn send_final(&mut self, streams: &mut Streams) {
        if std::mem::replace(self, Self::Final) != Self::Final {
            streams.http2_mut().send_goaway(ErrorCode::NO_ERROR, b"");
        }
    }
}

fn log_goaway(cause: &str, streams: &Streams) {
    let (peer, open_streams) = (streams.get_peer_name(), streams.len());
    tracing::debug!(target: CONNECTION_LOG_TARGET, peer, cause, open_streams, "sending GOAWAY");
}
