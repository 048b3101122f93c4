//! A hold that delivers a value to the handler.

use std::{
    pin::Pin,
    task::{Context, Poll},
};

use tokio::sync::oneshot;
use tonic::Status;

use super::{
    error::CallError,
    handle::Call,
    hold::{Hold, dropped_hold_status, to_failure_status},
};

/// A [`Hold`] that ends by giving the handler a value. Dropping it fails the call with INTERNAL.
#[derive(Debug)]
#[must_use = "dropping a promise fails the call"]
pub struct Promise<T> {
    // Declared first so that it is dropped first: the resumed handler's response is then not held.
    hold: Hold,
    sender: oneshot::Sender<Result<T, Status>>,
}

/// A future for the result of a [`Promise`]. Awaiting it occupies no thread, and dropping it does
/// not end the promise's hold.
#[derive(Debug)]
#[must_use = "an answer does nothing unless awaited"]
pub struct Answer<T>(oneshot::Receiver<Result<T, Status>>);

impl Call {
    /// Postpones the response until a value is available. Pass the [`Promise`] to the producer of
    /// the value, and await the [`Answer`].
    #[track_caller]
    pub fn defer<T>(&self) -> Result<(Promise<T>, Answer<T>), CallError> {
        let hold = self.postpone()?;
        let (sender, receiver) = oneshot::channel();
        Ok((Promise { hold, sender }, Answer(receiver)))
    }
}

impl<T> Promise<T> {
    /// Releases the hold and resumes the handler with `value`, unless the call was cancelled.
    pub fn fulfil(self, value: T) {
        self.hold.release();
        let _ = self.sender.send(Ok(value));
    }

    /// Fails the hold and resumes the handler with `status`. The call fails even if the handler
    /// then returns OK. For an error that the handler may recover from, fulfil with a `Result`.
    pub fn fail(self, status: Status) {
        let status = to_failure_status(status);
        self.hold.fail(status.clone());
        let _ = self.sender.send(Err(status));
    }

    /// Sets the name of this promise's hold. See [`Hold::named`].
    pub fn named(self, name: &'static str) -> Self {
        Self { hold: self.hold.named(name), ..self }
    }

    /// Runs `work` in the call's trace. See [`Hold::in_scope`].
    pub fn in_scope<R>(&self, work: impl FnOnce() -> R) -> R {
        self.hold.in_scope(work)
    }

    /// Takes a plain hold on the same call.
    #[track_caller]
    pub fn fork(&self) -> Hold {
        self.hold.fork()
    }

    /// The held call, for reading its deadline or checking for cancellation.
    pub fn call(&self) -> &Call {
        self.hold.call()
    }
}

impl<T> Future for Answer<T> {
    type Output = Result<T, Status>;

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        Pin::new(&mut self.0)
            .poll(cx)
            .map(|sent| sent.unwrap_or_else(|_| Err(dropped_hold_status())))
    }
}
