//! [`GeneratedService`]: what `raincheck-build` adds to tonic's generated server.

use std::convert::Infallible;

use http::{Request, Response};
use tonic::{body::Body, server::NamedService};
use tower::Service;

use crate::call::UnaryMethod;

/// A tonic server that `raincheck-build` has generated. See
/// [`Server::add_generated_service`](crate::Server::add_generated_service).
#[diagnostic::on_unimplemented(
    message = "`{Self}` is not a server that raincheck-build has generated",
    note = "use `add_service` for any other service, and for one with an interceptor"
)]
pub trait GeneratedService:
    Service<Request<Body>, Response = Response<Body>, Error = Infallible, Future: Send>
    + NamedService
    + Clone
    + Send
    + Sync
    + 'static
{
    /// The encoded `FileDescriptorSet` that has the service and everything that it imports.
    const DESCRIPTOR_SET: &[u8];

    /// The methods that can be dispatched directly, with the server's current settings.
    #[doc(hidden)]
    fn list_unary_methods(&self) -> Vec<UnaryMethod>;
}
