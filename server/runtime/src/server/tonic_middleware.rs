//! The middleware that tonic's builder puts around all layers: `trace_fn`,
//! `concurrency_limit_per_connection` and `load_shed`.

use std::{
    sync::Arc,
    task::{Context, Poll},
};

use futures_util::{FutureExt, future::BoxFuture};
use http::Request;
use tonic::{Status, body::Body};
use tower::{BoxError, Service, ServiceExt};
use tracing::{Instrument, Span};

use crate::connection::ConnectionSemaphore;

type BuildSpan = Arc<dyn Fn(&Request<()>) -> Span + Send + Sync>;

#[derive(Clone, Default)]
pub(super) struct MiddlewareConfig {
    pub(super) build_span: Option<BuildSpan>,
    pub(super) sheds_load: bool,
}

impl MiddlewareConfig {
    pub(super) fn is_default(&self) -> bool {
        self.build_span.is_none() && !self.sheds_load
    }
}

#[derive(Clone)]
pub(super) struct TonicMiddleware<S> {
    pub(super) config: MiddlewareConfig,
    pub(super) inner: S,
}

impl<S> Service<Request<Body>> for TonicMiddleware<S>
where
    S: Service<Request<Body>, Future: Send, Error: Into<BoxError>> + Clone + Send + 'static,
{
    type Response = S::Response;
    type Error = BoxError;
    type Future = BoxFuture<'static, Result<S::Response, BoxError>>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), BoxError>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, request: Request<Body>) -> Self::Future {
        let (head, body) = request.into_parts();
        let request = Request::from_parts(head, ());
        let span = self.config.build_span.as_ref().map_or_else(Span::none, |build| build(&request));
        let semaphore = request.extensions().get::<ConnectionSemaphore>().cloned();
        let sheds_load = self.config.sheds_load;
        let mut inner = self.inner.clone();
        let respond = async move {
            let _permit = match &semaphore {
                Some(semaphore) => Some(wait_or_shed(semaphore.0.acquire(), sheds_load).await??),
                None => None,
            };
            let ready = async { inner.ready().await.map(drop).map_err(Into::into) };
            wait_or_shed(ready, sheds_load).await??;
            inner.call(request.map(|()| body)).await.map_err(Into::into)
        };
        respond.instrument(span).boxed()
    }
}

async fn wait_or_shed<T>(ready: impl Future<Output = T>, sheds_load: bool) -> Result<T, Status> {
    match sheds_load {
        true => ready.now_or_never().ok_or_else(|| {
            Status::resource_exhausted("a concurrency limit is reached, and load_shed is set")
        }),
        false => Ok(ready.await),
    }
}
