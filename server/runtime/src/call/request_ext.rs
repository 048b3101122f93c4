//! Access to a [`Call`] from its request.

use super::{
    error::CallError,
    handle::Call,
    hold::Hold,
    promise::{Answer, Promise},
};

/// Gives a request's handler, interceptors and layers access to its [`Call`].
pub trait RequestExt {
    /// The call that this request belongs to. Unlike the request, it survives `into_inner()`.
    fn call(&self) -> Result<Call, CallError>;

    /// Delays the response until the returned hold is released.
    #[track_caller]
    fn postpone(&self) -> Result<Hold, CallError> {
        self.call()?.postpone()
    }

    /// Postpones the response until a value is available. See [`Call::defer`].
    #[track_caller]
    fn defer<T>(&self) -> Result<(Promise<T>, Answer<T>), CallError> {
        self.call()?.defer()
    }
}

impl<M> RequestExt for tonic::Request<M> {
    fn call(&self) -> Result<Call, CallError> {
        self.extensions().get().cloned().ok_or(CallError::NoCall)
    }
}

impl<B> RequestExt for http::Request<B> {
    fn call(&self) -> Result<Call, CallError> {
        self.extensions().get().cloned().ok_or(CallError::NoCall)
    }
}
