//! Serves the user's own health service, if there is one, in place of the built-in one.
//!
//! Load balancers must learn of a shutdown from either, so the responses of the user's service are
//! replaced from then on.

use std::{
    convert::Infallible,
    pin::Pin,
    sync::Arc,
    task::{Context, Poll, ready},
};

use axum::{
    extract::RawPathParams,
    middleware::{Next, from_fn},
};
use bytes::Bytes;
use futures_util::{FutureExt, future::BoxFuture};
use http::{Request, Response, StatusCode};
use http_body::Frame;
use prost::Message;
use raincheck_wire::framing::encode_prefix;
use tokio::task::coop::unconstrained;
use tonic::{Status, body::Body, server::NamedService, service::Routes};
use tonic_health::pb::{
    HealthCheckResponse,
    health_check_response::ServingStatus,
    health_server::{HealthServer, SERVICE_NAME},
};
use tower::{Service, ServiceExt};

use super::router::{Route, Services, is_grpc};
use crate::control::HealthService;

pub(super) fn add_health(services: &mut Services, builtin: HealthService) {
    let custom = services.remove(SERVICE_NAME).or_else(|| {
        let routes = services.unnamed.clone().filter(has_health_route)?;
        Some(Box::new(move |request| routes.clone().oneshot(request).boxed()))
    });
    match custom {
        Some(route) => services.add(CustomHealth { route: Arc::new(route), builtin }),
        None => services.add(HealthServer::new(builtin)),
    }
}

/// `Routes` does not list its services, so this routes a request and runs no handler. Health calls
/// are not authenticated, and must not reach a fallback or a route with a wildcard for the service.
fn has_health_route(routes: &Routes) -> bool {
    // tonic routes `/SERVICE/{*rest}`, so only the method is a parameter.
    let inspect_match = async |params: RawPathParams, _: axum::extract::Request, _: Next| {
        let is_service = params.iter().map(|(_, value)| value).eq(["Check"]);
        if is_service { StatusCode::OK } else { StatusCode::NOT_FOUND }
    };
    let probe = routes.clone().into_axum_router().layer(from_fn(inspect_match));
    let request = Request::post(format!("/{SERVICE_NAME}/Check")).body(Body::empty());
    let response = probe.oneshot(request.expect("the path is valid")).now_or_never();
    response.is_some_and(|Ok(response)| response.status() == StatusCode::OK)
}

#[derive(Clone)]
struct CustomHealth {
    route: Arc<Route>,
    builtin: HealthService,
}

impl CustomHealth {
    async fn respond(self, request: Request<Body>) -> Result<Response<Body>, Infallible> {
        let is_watch = request.uri().path().ends_with("/Watch");
        let is_check = request.uri().path().ends_with("/Check");
        let Ok(response) = (self.route)(request).await;
        let has_messages =
            is_grpc(response.headers()) && !response.headers().contains_key(Status::GRPC_STATUS);
        // A Check has one message, so its status is decided now.
        if has_messages && (is_watch || is_check && self.builtin.is_shutting_down()) {
            let shutdown = Some(unconstrained(self.builtin.wait_for_shutdown()).boxed());
            return Ok(response.map(|inner| Body::new(HealthBody { inner, shutdown })));
        }
        Ok(response)
    }
}

impl NamedService for CustomHealth {
    const NAME: &str = SERVICE_NAME;
}

impl Service<Request<Body>> for CustomHealth {
    type Response = Response<Body>;
    type Error = Infallible;
    type Future = BoxFuture<'static, Result<Response<Body>, Infallible>>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), Infallible>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, request: Request<Body>) -> Self::Future {
        self.clone().respond(request).boxed()
    }
}

/// At the shutdown it sends NOT_SERVING, and from then on only the trailers of `inner`.
struct HealthBody {
    inner: Body,
    /// `None` once NOT_SERVING is sent.
    shutdown: Option<BoxFuture<'static, ()>>,
}

impl http_body::Body for HealthBody {
    type Data = Bytes;
    type Error = Status;

    fn poll_frame(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, Status>>> {
        let Self { inner, shutdown } = self.get_mut();
        if shutdown.take_if(|shutdown| shutdown.poll_unpin(cx).is_ready()).is_some() {
            let message =
                HealthCheckResponse { status: ServingStatus::NotServing.into() }.encode_to_vec();
            let bytes = [&encode_prefix(message.len() as u32, false)[..], &message].concat();
            return Poll::Ready(Some(Ok(Frame::data(bytes.into()))));
        }
        loop {
            match ready!(Pin::new(&mut *inner).poll_frame(cx)) {
                Some(Ok(frame)) if frame.is_data() && shutdown.is_none() => {}
                frame => return Poll::Ready(frame),
            }
        }
    }
}
