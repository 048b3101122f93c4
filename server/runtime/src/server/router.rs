//! Selects the service for a call. A server has few services, so a linear search is enough.

use std::{
    any::Any,
    convert::Infallible,
    fmt,
    sync::Arc,
    task::{Context, Poll, Waker},
};

use bytes::Bytes;
use futures_util::{FutureExt, TryFutureExt, future::BoxFuture};
use http::{HeaderMap, Request, Response, header::CONTENT_TYPE};
use raincheck_wire::framing::is_native_grpc;
use tonic::{Status, body::Body, server::NamedService, service::Routes};
use tower::{BoxError, Service, ServiceExt};

use crate::{
    call::{Call, report_final_status},
    types::UnauthenticatedPreflight,
};

type ResponseFuture = BoxFuture<'static, Result<Response<Body>, Infallible>>;
pub(super) type Route = Box<dyn Fn(Request<Body>) -> ResponseFuture + Send + Sync>;

/// A server's services as one tower service, which is what [`Server::layer`](crate::Server::layer)
/// wraps.
#[derive(Clone)]
pub struct Router(pub(super) Arc<Services>);

#[derive(Default)]
pub(super) struct Services {
    /// The first service with a name is used, so a user's reflection replaces the built-in one.
    named: Vec<(&'static str, Route)>,
    pub(super) unnamed: Option<Routes>,
    /// Set if there are layers to report it to.
    pub(super) reports_final_status: bool,
}

impl Services {
    pub(super) fn add<S, B>(&mut self, service: S)
    where
        S: Service<Request<Body>, Response = Response<B>, Error = Infallible>,
        S: NamedService + Clone + Send + Sync + 'static,
        S::Future: Send,
        B: http_body::Body<Data = Bytes> + Send + 'static,
        B::Error: Into<BoxError>,
    {
        let route = move |request| {
            let mut service = service.clone();
            if !matches!(
                service.poll_ready(&mut Context::from_waker(Waker::noop())),
                Poll::Ready(Ok(()))
            ) {
                return box_response_future(service.oneshot(request));
            }
            box_response_future(service.call(request))
        };
        self.named.push((S::NAME, Box::new(route)));
    }

    pub(super) fn remove(&mut self, name: &str) -> Option<Route> {
        self.named
            .extract_if(.., |(other, _)| *other == name)
            .map(|(_, route)| route)
            .reduce(|first, _| first)
    }

    pub(super) fn names(&self) -> impl Iterator<Item = &'static str> {
        self.named.iter().map(|(name, _)| *name)
    }

    pub(super) fn may_serve(&self, service: &str) -> bool {
        self.unnamed.is_some() || self.names().any(|name| name == service)
    }

    fn route(&self, request: Request<Body>) -> ResponseFuture {
        match (self.find(request.uri().path()), &self.unnamed) {
            (Some(route), _) => route(request),
            // A router passes any path to its fallback.
            (None, Some(routes))
                if request.extensions().get::<UnauthenticatedPreflight>().is_none() =>
            {
                routes.clone().oneshot(request).boxed()
            }
            (None, _) => {
                let status = Status::unimplemented("this server has no such service");
                std::future::ready(Ok(status.into_http())).boxed()
            }
        }
    }

    fn find(&self, path: &str) -> Option<&Route> {
        let (service, _) = path.strip_prefix('/')?.split_once('/')?;
        self.named.iter().find(|(name, _)| *name == service).map(|(_, route)| route)
    }
}

/// False for gRPC-Web and plain HTTP, whose bodies have other formats.
pub(super) fn is_grpc(headers: &HeaderMap) -> bool {
    headers.get(CONTENT_TYPE).is_some_and(|value| is_native_grpc(value.as_bytes()))
}

/// A generated service's future is already a [`ResponseFuture`], and is not boxed again.
fn box_response_future<B>(
    future: impl Future<Output = Result<Response<B>, Infallible>> + Send + 'static,
) -> ResponseFuture
where
    B: http_body::Body<Data = Bytes> + Send + 'static,
    B::Error: Into<BoxError>,
{
    let mut future = Some(future);
    let response = (&mut future as &mut dyn Any)
        .downcast_mut::<Option<ResponseFuture>>()
        .and_then(Option::take);
    response
        .or_else(|| Some(future?.map_ok(|response| response.map(Body::new)).boxed()))
        .expect("the future is taken by exactly one of the two branches")
}

impl Service<Request<Body>> for Router {
    type Response = Response<Body>;
    type Error = Infallible;
    type Future = ResponseFuture;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), Infallible>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, request: Request<Body>) -> ResponseFuture {
        if self.0.reports_final_status
            && is_grpc(request.headers())
            && let Some(Call(call)) = request.extensions().get().cloned()
        {
            let services = self.0.clone();
            return report_final_status(call, move || services.route(request)).boxed();
        }
        self.0.route(request)
    }
}

impl fmt::Debug for Router {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_list().entries(self.0.names()).finish()
    }
}
