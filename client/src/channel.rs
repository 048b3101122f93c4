//! The tower service that generated clients call.

use std::{
    fmt,
    pin::Pin,
    sync::{Arc, atomic::Ordering::Relaxed},
    task::{Context, Poll},
};

use tonic::{Status, body::Body};

use crate::call::{ChannelState, ResponseBody, execute_call};

/// Connections to a set of servers, with retries and balancing.
///
/// Clones are cheap and share all state. Connections close once the last clone is dropped and the
/// calls in flight have ended. Dropping a call's future cancels all its attempts.
#[derive(Clone)]
pub struct Channel(pub(crate) Arc<ChannelState>);

/// A channel's counters since it was built.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Stats {
    /// Calls that the application has started.
    pub calls: u64,
    /// Attempts of those calls: first attempts, all retries, hedges, and attempts that found no
    /// server available.
    pub attempts: u64,
}

impl Channel {
    /// Returns the current counters.
    pub fn stats(&self) -> Stats {
        Stats {
            calls: self.0.call_count.load(Relaxed),
            attempts: self.0.attempt_count.load(Relaxed),
        }
    }
}

impl tower::Service<http::Request<Body>> for Channel {
    type Response = http::Response<ResponseBody>;
    type Error = Status;
    type Future = Pin<Box<dyn Future<Output = Result<Self::Response, Status>> + Send>>;

    /// Always ready: a call waits for capacity inside its future, where its deadline applies.
    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), Status>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, request: http::Request<Body>) -> Self::Future {
        Box::pin(execute_call(self.0.clone(), request))
    }
}

impl fmt::Debug for Channel {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_tuple("Channel").field(&self.stats()).finish()
    }
}
