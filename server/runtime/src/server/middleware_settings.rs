//! The builder methods that tonic implements as middleware.

use std::sync::Arc;

use http::Request;
use tracing::Span;

use super::builder::Server;

/// Like a [layer](Server::layer), a span or a concurrency limit turns off direct dispatch.
impl<L> Server<L> {
    /// Runs each call's layers and handler in the span that `build_span` returns. For sampled spans
    /// that also cover queueing and holds, see [`trace`](Self::trace).
    pub fn trace_fn(
        mut self,
        build_span: impl Fn(&Request<()>) -> Span + Send + Sync + 'static,
    ) -> Self {
        self.config.middleware.build_span = Some(Arc::new(build_span));
        self.config.has_layers = true;
        self
    }

    /// Lets at most `limit` handlers of one connection run concurrently, each until it returns its
    /// response. Further admitted calls wait, unless [`load_shed`](Self::load_shed) is set.
    ///
    /// Overload control does not need it: [`Limits`](crate::Limits) applies to the whole server.
    pub fn concurrency_limit_per_connection(mut self, limit: usize) -> Self {
        self.transport.max_concurrent_handlers = Some(limit);
        self.config.has_layers = true;
        self
    }

    /// Returns RESOURCE_EXHAUSTED instead of waiting for
    /// [`concurrency_limit_per_connection`](Self::concurrency_limit_per_connection), or for a layer
    /// that is not ready. Overload control refuses calls whatever this is.
    pub fn load_shed(mut self, sheds_load: bool) -> Self {
        self.config.middleware.sheds_load = sheds_load;
        self
    }
}
