//! [`TestCall`]: a call for unit tests of a handler, without a server.

use std::{
    future::poll_fn,
    sync::Arc,
    task::{Poll, Waker},
    time::{Duration, Instant},
};

use futures_util::FutureExt;
use parking_lot::Mutex;
use tonic::{Code, Status};

use crate::{
    call::{AbortReason, Call, CallEvent, ConnectionHandle, ResponseEnd, ResponsePart, SharedCall},
    clock,
    memory::MemoryReservation,
    types::{AtomicServerPhase, CallCompletion, ExecutorKind, RunTimeSlot, ServerPhase},
};

/// A call whose holds follow the same rules as in a server. The test runs the handler itself.
///
/// ```
/// # #[tokio::main(flavor = "current_thread")] async fn main() {
/// use raincheck::{RequestExt, testing::TestCall};
/// use tonic::{Response, Status};
///
/// let call = TestCall::new();
/// let request = call.request("ping");
///
/// // What a handler would do:
/// let hold = request.postpone().unwrap();
/// let returned = Ok(Response::new("pong"));
///
/// assert!(call.is_held());
/// hold.fail(Status::data_loss("disk write failed"));
/// let response = call.reply(returned).await;
/// assert_eq!(response.unwrap_err().code(), tonic::Code::DataLoss);
/// # }
/// ```
pub struct TestCall {
    call: Call,
    connection: Arc<TestConnection>,
}

impl TestCall {
    /// A call without a deadline.
    pub fn new() -> Self {
        Self::with_deadline(None)
    }

    /// A call whose [`Call::deadline`] is `timeout` from now. Nothing enforces it; see
    /// [`cancel`](Self::cancel).
    pub fn with_timeout(timeout: Duration) -> Self {
        Self::with_deadline(Some(clock::now() + timeout))
    }

    fn with_deadline(deadline: Option<Instant>) -> Self {
        let connection = Arc::new(TestConnection::default());
        Self {
            call: Call(SharedCall::new(
                connection.clone(),
                ExecutorKind::Pool,
                RunTimeSlot::default(),
                clock::now(),
                deadline,
                None,
            )),
            connection,
        }
    }

    /// A request for a handler, belonging to this call.
    pub fn request<M>(&self, message: M) -> tonic::Request<M> {
        let mut request = tonic::Request::new(message);
        request.extensions_mut().insert(self.call());
        request
    }

    /// The call's handle, for the extensions of a request built by hand.
    pub fn call(&self) -> Call {
        self.call.clone()
    }

    /// Whether any hold or promise is open.
    pub fn is_held(&self) -> bool {
        self.call.holds_ended().now_or_never().is_none()
    }

    /// Simulates a client cancellation or an expired deadline.
    pub fn cancel(&self) {
        self.call.0.cancel(clock::now());
        self.connection.mark_ready().into_iter().for_each(Waker::wake);
    }

    /// Simulates the start of a drain, for [`Call::drain_started`].
    pub fn start_drain(&self) {
        self.connection.phase.set(ServerPhase::Draining);
    }

    /// Takes the handler's result, waits for the holds as a server would, and returns the result
    /// that the client would receive.
    pub async fn reply<R>(&self, returned: Result<R, Status>) -> Result<R, Status> {
        let call = &self.call.0;
        let end = Some((
            ResponseEnd::NoTrailers,
            if returned.is_ok() { Code::Ok } else { Code::Unknown },
        ));
        call.publish_response_part(&mut ResponsePart { end, ..ResponsePart::default() });
        let failure = poll_fn(|cx| {
            *self.connection.waker.lock() = Some(cx.waker().clone());
            match call.take_response_event(true) {
                CallEvent::Abort(AbortReason::Fail(status)) => Poll::Ready(Some(status)),
                _ if self.call.has_caller_left() => {
                    Poll::Ready(Some(Status::cancelled("the client cancelled the call")))
                }
                CallEvent::Send(_) => Poll::Ready(None),
                _ => Poll::Pending,
            }
        })
        .await;
        self.cancel();
        failure.map_or(returned, Err)
    }
}

impl Default for TestCall {
    fn default() -> Self {
        Self::new()
    }
}

#[derive(Default)]
struct TestConnection {
    waker: Mutex<Option<Waker>>,
    phase: Arc<AtomicServerPhase>,
}

/// A test call has no task, permit or memory budget.
impl ConnectionHandle for TestConnection {
    fn mark_ready(&self) -> Option<Waker> {
        self.waker.lock().take()
    }

    fn schedule(&self, _: Arc<SharedCall>) {}

    fn release_permit(&self, _: CallCompletion) {}

    fn server_phase(&self) -> Arc<AtomicServerPhase> {
        self.phase.clone()
    }

    fn force_reserve(&self, _: usize) -> MemoryReservation {
        MemoryReservation::default()
    }

    fn has_send_capacity(&self) -> bool {
        true
    }
}
