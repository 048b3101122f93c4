//! [`Call`]: a handler's view of its call.

use std::{fmt, future::poll_fn, sync::Arc, time::Instant};

use tonic::Status;

use super::shared::SharedCall;
use crate::types::ServerPhase;

/// A handle to a call in flight. Unlike a [`Hold`](crate::Hold), keeping or dropping it has no
/// effect on the call.
#[derive(Clone)]
pub struct Call(pub(crate) Arc<SharedCall>);

impl Call {
    /// The client's deadline, if it set one.
    pub fn deadline(&self) -> Option<Instant> {
        self.0.deadline
    }

    /// The span from the call's arrival to its response, for linking from work that serves many
    /// calls. It is disabled unless the call is [sampled](crate::Server::trace).
    pub fn span(&self) -> tracing::Span {
        self.0.trace.as_ref().map_or_else(tracing::Span::none, |trace| trace.span())
    }

    /// Whether the client no longer waits: the call was cancelled, timed out or has its response.
    pub fn has_caller_left(&self) -> bool {
        self.0.is_finished()
    }

    /// Waits until [`has_caller_left`](Self::has_caller_left) is true. Cancel safe.
    pub async fn caller_left(&self) {
        poll_fn(|cx| self.0.poll_finished(cx)).await
    }

    /// Whether the server is draining: its [drain delay](crate::Server::drain_delay) is over, and
    /// calls in flight have the [grace period](crate::Server::drain_grace) to finish.
    pub fn has_drain_started(&self) -> bool {
        self.0.connection.server_phase().get() != ServerPhase::Serving
    }

    /// Waits until [`has_drain_started`](Self::has_drain_started) is true, so that an endless
    /// stream can end in its own way, for example with `take_until`. Cancel safe.
    pub fn drain_started(&self) -> impl Future<Output = ()> + Send + use<> {
        let phase = self.0.connection.server_phase();
        async move { phase.wait_for_drain().await }
    }

    /// Waits until the call has no open hold, and returns the first failure of any hold. Cancel
    /// safe.
    pub async fn holds_ended(&self) -> Result<(), Status> {
        poll_fn(|cx| self.0.poll_holds_ended(cx)).await
    }
}

impl fmt::Debug for Call {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Call").field("deadline", &self.deadline()).finish_non_exhaustive()
    }
}
