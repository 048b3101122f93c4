//! The builder methods that set hooks: authentication, caller identification, trace sampling and
//! the end of a call.

use http::{HeaderName, request::Parts};
use raincheck_wire::trace::ShouldSample;
use tonic::Status;

use super::builder::Server;
use crate::{config::CallEnd, types::Caller};

/// Hooks run on an I/O thread, so they must be fast and must not block. Before admission, the
/// request's extensions already contain what `remote_addr()` and `peer_certs()` read.
impl<L> Server<L> {
    /// Authenticates every call except health checks. An error becomes the call's status, and the
    /// call takes no permit.
    ///
    /// The returned [`Caller`] is used for fairness, quotas and idempotency keys, and is inserted
    /// into the request's extensions. To pass more to the handler, insert another extension.
    pub fn authenticate(
        mut self,
        authenticate: impl Fn(&mut Parts) -> Result<Caller, Status> + Send + Sync + 'static,
    ) -> Self {
        self.config.hooks.authenticate = Some(Box::new(authenticate));
        self
    }

    /// Identifies the caller of each call, for fairness and quotas. If `identify` is not set or
    /// returns `None`, the caller is the [authenticated](Self::authenticate) one, or else the
    /// peer's IP address.
    pub fn identify(
        mut self,
        identify: impl Fn(&Parts) -> Option<Caller> + Send + Sync + 'static,
    ) -> Self {
        self.config.hooks.identify = Some(Box::new(identify));
        self
    }

    /// Takes the caller's name from the metadata `key`. Clients can send any value in it, so use
    /// this only behind a proxy that sets it. In a list such as `x-forwarded-for`, the last entry
    /// is used, which is the one that the proxy added.
    pub fn identify_by_metadata(self, key: HeaderName) -> Self {
        self.identify(move |head| {
            let value = head.headers.get_all(&key).iter().next_back()?.to_str().ok()?;
            value.rsplit(',').next().map(|name| Caller::new(name.trim()))
        })
    }

    /// Calls `hook` once for every call, with the status that the client gets. Unlike a
    /// [layer](Self::layer), it also sees the calls that were refused, unauthenticated or cancelled.
    pub fn on_call_end(mut self, hook: impl Fn(&CallEnd<'_>) + Send + Sync + 'static) -> Self {
        self.config.hooks.on_call_end = Some(Box::new(hook));
        self
    }

    /// Opens `tracing` spans for the calls that `sampler` selects, for `tracing-opentelemetry` to
    /// export. Unsampled calls have negligible overhead, and their child spans are suppressed.
    ///
    /// Leave the tracer provider at `ParentBased(AlwaysOn)`, or it will sample a second time.
    pub fn trace(mut self, sampler: impl Into<Box<dyn ShouldSample>>) -> Self {
        self.config.hooks.sampler = Some(sampler.into());
        self
    }
}
