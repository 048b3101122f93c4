//! [`Completion`]: what a batcher needs from a hold or a promise.

use tonic::Status;

use crate::call::{Call, Hold, Promise};

/// Delays a call's response until its batch has run: a [`Promise`] if the handler needs a value from
/// the batch, or else a [`Hold`].
pub trait Completion: Send + 'static {
    /// The value that a worker returns for each item.
    type Output: Send;

    /// The held call.
    fn call(&self) -> &Call;

    /// Ends the hold. An error fails the call.
    fn complete(self, result: Result<Self::Output, Status>);
}

impl Completion for Hold {
    type Output = ();

    fn call(&self) -> &Call {
        Hold::call(self)
    }

    fn complete(self, result: Result<(), Status>) {
        match result {
            Ok(()) => self.release(),
            Err(status) => self.fail(status),
        }
    }
}

impl<R: Send + 'static> Completion for Promise<R> {
    type Output = R;

    fn call(&self) -> &Call {
        Promise::call(self)
    }

    fn complete(self, result: Result<R, Status>) {
        match result {
            Ok(value) => self.fulfil(value),
            Err(status) => self.fail(status),
        }
    }
}
