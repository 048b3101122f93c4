//! An in-memory retry cache: a call that repeats an `idempotency-key` gets the first call's
//! response.
//!
//! The cache is lost on restart and is not shared between replicas. A service that needs either
//! should commit the key together with its own data.
//!
//! ```no_run
//! # use raincheck_proto::lab::lab_service_server::*;
//! use raincheck::{Server, retry_cache::RetryCacheLayer};
//!
//! # fn build(lab: impl LabService, authenticate: tower::layer::util::Identity) {
//! let server = Server::builder()
//!     .layer(authenticate)
//!     // The last layer is innermost, so a replay passes the same checks as the first call.
//!     .layer(RetryCacheLayer::new(["raincheck.lab.v1.LabService/Work"]))
//!     .add_service(LabServiceServer::new(lab));
//! # }
//! ```

mod detach;
mod message;
mod table;

use std::{
    collections::HashSet,
    sync::Arc,
    task::{Context, Poll},
    time::Duration,
};

use futures_util::{
    FutureExt,
    future::{BoxFuture, Either},
};
use http::{Request, Response, header::AUTHORIZATION};
use raincheck_wire::idempotency::{self, HEADER};
use tonic::{Status, body::Body, server::NamedService};
use tower::{BoxError, Layer, Service};

use self::{
    detach::DetachOnDrop,
    message::{BufferedBody, CachedResponse},
    table::{CacheLookup, CacheTable, KeyLock},
};
use crate::{
    call::{Call, KeepAlive, RequestExt},
    types::Caller,
};

/// Wraps services in a [`RetryCache`]. Its clones share one cache.
///
/// Put it inside authentication: as a server's last layer or, if a service has an interceptor,
/// between the two, as `InterceptedService::new(layer.layer(service), check)`.
///
/// A key is scoped to the [`Caller`] that [`authenticate`](crate::Server::authenticate) or an outer
/// layer put in the request's extensions or, without one, to the `authorization` metadata.
#[derive(Clone)]
pub struct RetryCacheLayer {
    methods: Arc<HashSet<String>>,
    table: Arc<CacheTable>,
    max_request_bytes: usize,
}

impl RetryCacheLayer {
    /// Caches the unary `methods`, each named `package.Service/Method`. Calls to other methods, and
    /// calls without a key, bypass the cache.
    pub fn new<'a>(methods: impl IntoIterator<Item = &'a str>) -> Self {
        let paths = methods.into_iter().map(|name| format!("/{}", name.trim_start_matches('/')));
        Self {
            methods: Arc::new(paths.collect()),
            table: CacheTable::new(Duration::from_secs(120), 256 << 20),
            max_request_bytes: 4 << 20,
        }
    }

    /// Retains each response for `retention`, and at most `max_bytes` in total: 2 minutes and 256
    /// MiB by default. A full cache refuses new keys, since evicting one early could run its call
    /// twice.
    #[must_use]
    pub fn bounds(self, retention: Duration, max_bytes: usize) -> Self {
        Self { table: CacheTable::new(retention, max_bytes), ..self }
    }

    /// The maximum size of a keyed request, which is fully buffered. 4 MiB by default, as for a
    /// tonic service.
    #[must_use]
    pub fn max_request_bytes(self, max_request_bytes: usize) -> Self {
        Self { max_request_bytes, ..self }
    }

    /// How much of `max_bytes` the cache uses.
    pub fn used_bytes(&self) -> usize {
        self.table.used_bytes()
    }
}

impl<S> Layer<S> for RetryCacheLayer {
    type Service = RetryCache<S>;

    fn layer(&self, inner: S) -> RetryCache<S> {
        RetryCache { inner, layer: self.clone() }
    }
}

/// Runs a keyed call until it has succeeded once, and returns that response to its duplicates.
///
/// A duplicate waits, without a thread, until the original's handler has returned and its holds
/// have ended. If the original failed, the duplicate runs instead. An original keeps running when
/// its client cancels, because that client's retry will need the response. Until it ends, it can
/// still take holds and it keeps its admission permit.
#[derive(Clone)]
pub struct RetryCache<S> {
    inner: S,
    layer: RetryCacheLayer,
}

impl<S: NamedService> NamedService for RetryCache<S> {
    const NAME: &'static str = S::NAME;
}

impl<S> Service<Request<Body>> for RetryCache<S>
where
    S: Service<Request<Body>, Response = Response<Body>> + Clone + Send + 'static,
    S::Future: Send,
    S::Error: Into<BoxError>,
{
    type Response = Response<Body>;
    type Error = S::Error;
    type Future = Either<S::Future, BoxFuture<'static, Result<Response<Body>, S::Error>>>;

    fn poll_ready(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), S::Error>> {
        self.inner.poll_ready(cx)
    }

    fn call(&mut self, request: Request<Body>) -> Self::Future {
        let has_key = request.headers().contains_key(HEADER);
        if !has_key || !self.layer.methods.contains(request.uri().path()) {
            return Either::Left(self.inner.call(request));
        }
        // Call the service that `poll_ready` was called on, and leave the clone in its place.
        let clone = self.clone();
        let response = std::mem::replace(self, clone).handle_keyed_call(request);
        Either::Right(
            response.map(|response| Ok(response.unwrap_or_else(Status::into_http))).boxed(),
        )
    }
}

impl<S> RetryCache<S>
where
    S: Service<Request<Body>, Response = Response<Body>> + Send + 'static,
    S::Future: Send,
    S::Error: Into<BoxError>,
{
    async fn handle_keyed_call(mut self, request: Request<Body>) -> Result<Response<Body>, Status> {
        let cache_key = build_cache_key(&request)?;
        let call = request.call().ok();
        let (parts, body) = request.into_parts();
        let body = BufferedBody::read_request(body, self.layer.max_request_bytes).await?;
        let digest = self.layer.table.compute_digest(parts.uri.path(), &body);
        let key_lock = loop {
            match self.layer.table.lookup_or_lock(&cache_key, digest)? {
                CacheLookup::Miss(key_lock) => break key_lock,
                CacheLookup::Hit(cached) => return Ok(cached.to_response()),
                CacheLookup::InProgress(mut original) => _ = original.changed().await,
            }
        };
        let cancelled = || Status::cancelled("the call ended before its handler started");
        let keep_alive = call.as_ref().map(|call| KeepAlive::acquire(call).ok_or_else(cancelled));
        let keep_alive = keep_alive.transpose()?;
        let original = async move {
            let response = self.inner.call(Request::from_parts(parts, Body::new(body))).await;
            let cached = match response.map_err(|error| Status::from_error(error.into())) {
                Ok(response) => CachedResponse::read(response).await,
                Err(status) => Err(status),
            };
            let response = cached.as_ref().map(CachedResponse::to_response).map_err(Status::clone);
            store_after_holds(key_lock, cached.ok().filter(CachedResponse::is_ok), call);
            drop(keep_alive);
            response
        };
        DetachOnDrop::new(original).await
    }
}

/// Releases `key_lock` once the call's holds have ended, and stores `cached` only if the original's
/// own holds were released. An outer layer's hold does not count: a cancellation drops it, and a
/// replay passes through that layer again.
///
/// The wait runs in a separate task, since an outer layer may release its hold only after it has
/// seen the response.
fn store_after_holds(key_lock: KeyLock, cached: Option<CachedResponse>, call: Option<Call>) {
    let mut store = Box::pin(async move {
        let is_released = match call {
            Some(call) => call.holds_ended().await.is_ok() || !call.0.has_inner_failure(),
            None => true,
        };
        if let Some(cached) = cached.filter(|_| is_released) {
            key_lock.store_response(cached);
        }
    });
    if store.as_mut().now_or_never().is_none() {
        tokio::spawn(store);
    }
}

/// Encodes the idempotency key and its caller, so that different pairs give different cache keys.
fn build_cache_key(request: &Request<Body>) -> Result<Arc<[u8]>, Status> {
    let key = idempotency::read(request.headers());
    let key = key.map_err(|error| Status::invalid_argument(error.to_string()))?;
    let key = key.map_or(&[][..], |key| key.as_bytes());
    let token = request.headers().get(AUTHORIZATION).map_or(&[][..], |token| token.as_bytes());
    let (kind, caller) = match request.extensions().get::<Caller>() {
        Some(caller) => (0, caller.name().as_bytes()),
        None => (1, token),
    };
    // A header value cannot contain either separator byte, so the encoding is unambiguous.
    Ok([key, &[kind], caller].concat().into())
}
