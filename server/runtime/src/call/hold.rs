//! [`Hold`]: a reference-counted completion token.

use std::panic::Location;

use tonic::{Code, Status};
use tracing::Span;

use super::{error::CallError, handle::Call};
use crate::telemetry::Trace;

/// Delays a call's response. The response is OK only if the handler returned OK and every hold was
/// [released](Self::release).
///
/// Dropping a hold fails the call with INTERNAL, so that a bug or panic in its owner can neither
/// hang the client nor report a false success. Ending a hold never encodes, writes or blocks, and
/// may be done on any thread.
#[derive(Debug)]
#[must_use = "dropping a hold fails the call"]
pub struct Hold {
    call: Call,
    /// The key among the call's open holds. `None` once this hold has ended.
    key: Option<usize>,
    span: Option<Box<Span>>,
}

impl Call {
    /// Delays the response until the returned hold is released.
    #[track_caller]
    pub fn postpone(&self) -> Result<Hold, CallError> {
        Ok(Hold::from_key(self, self.0.postpone(Location::caller())?, Location::caller()))
    }
}

impl Hold {
    /// Wraps a hold that is already registered under `key`.
    fn from_key(call: &Call, key: usize, location: &'static Location<'static>) -> Self {
        let span = call.0.trace.as_ref().and_then(|trace| trace.open_hold_span(location));
        Self { call: call.clone(), key: Some(key), span }
    }

    /// Takes another hold on the same call.
    #[track_caller]
    pub fn fork(&self) -> Self {
        let parent_key = self.key.expect("only methods that consume the hold remove its key");
        let key = self.call.0.fork_hold(parent_key, Location::caller());
        Self::from_key(&self.call, key, Location::caller())
    }

    /// Sets the name under which this hold appears in its span and on the admin port. Its source
    /// location is shown with or without a name.
    pub fn named(self, name: &'static str) -> Self {
        self.key.inspect(|key| self.call.0.name_hold(*key, name));
        self.span.as_deref().inspect(|span| Trace::name_hold(span, name));
        self
    }

    /// Ends this hold successfully. The response is sent once the handler has returned and no hold
    /// is open.
    pub fn release(mut self) {
        self.end(None);
    }

    /// Fails the call with `status` as soon as the handler has returned, unless the handler or an
    /// earlier hold failed it. A `status` of OK counts as INTERNAL.
    pub fn fail(mut self, status: Status) {
        self.end(Some(to_failure_status(status)));
    }

    /// The held call, for reading its deadline or checking for cancellation.
    pub fn call(&self) -> &Call {
        &self.call
    }

    /// Runs `work` in the call's trace, on any thread: its spans and events nest under this hold's.
    /// Outgoing calls that it makes inherit the call's deadline and baggage.
    pub fn in_scope<T>(&self, work: impl FnOnce() -> T) -> T {
        let work = || raincheck_wire::deadline::in_scope(self.call.deadline(), work);
        match &self.call.0.trace {
            Some(trace) => trace.in_scope(self.span.as_deref(), work),
            None => work(),
        }
    }

    fn end(&mut self, failure: Option<Status>) {
        self.span.take().inspect(|span| Trace::end_hold(span, failure.as_ref().map(Status::code)));
        if let Some(key) = self.key.take() {
            self.call.0.end_hold(key, failure);
        }
    }
}

impl Drop for Hold {
    fn drop(&mut self) {
        if self.key.is_some() {
            self.end(Some(dropped_hold_status()));
        }
    }
}

pub(super) fn to_failure_status(status: Status) -> Status {
    match status.code() {
        Code::Ok => Status::internal("a hold was failed with the status OK"),
        _ => status,
    }
}

pub(super) fn dropped_hold_status() -> Status {
    Status::internal("a hold on the response was dropped without being released")
}
