//! The builder: services, layers, threads and policies.

use std::{convert::Infallible, fmt, sync::Arc, time::Duration};

use bytes::Bytes;
use http::{Request, Response};
use tokio::net::TcpListener;
use tonic::{body::Body, server::NamedService, service::Routes};
use tower::{
    BoxError, Service, ServiceBuilder,
    layer::util::{Identity, Stack},
};

use super::{generated::GeneratedService, router::Services, tonic_middleware::MiddlewareConfig};
use crate::{
    admission::{Limits, Mark, MethodSelector, TimeoutSettings},
    call::UnaryMethod,
    config::{Hooks, TransportConfig},
    control::{Control, ServerState, register_instruments},
    pool::{Handlers, ThreadSettings},
};

/// A gRPC server. Its methods have the same names as those of [`tonic::transport::Server`].
///
/// Health checking is built in. Settings are validated when the server starts.
#[must_use = "a server does nothing until it serves"]
pub struct Server<L = Identity> {
    pub(super) layers: ServiceBuilder<L>,
    pub(super) transport: TransportConfig,
    pub(super) config: ServerConfig,
}

pub(super) struct ServerConfig {
    pub(super) state: Arc<ServerState>,
    pub(super) services: Services,
    /// They are dispatched directly, unless `has_layers`.
    pub(super) unary_methods: Vec<UnaryMethod>,
    pub(super) has_layers: bool,
    /// A service was added that may be wrapped in layers.
    pub(super) has_tower_services: bool,
    pub(super) web_origins: Option<Vec<String>>,
    pub(super) middleware: MiddlewareConfig,
    pub(super) descriptor_sets: Vec<&'static [u8]>,
    pub(super) method_options: Vec<(MethodSelector, Mark)>,
    pub(super) hooks: Hooks,
    pub(super) slow_call: Duration,
    pub(super) io_threads: Option<usize>,
    pub(super) handlers: Handlers,
    pub(super) thread_settings: ThreadSettings,
    /// Connections and handlers are tasks of the runtime that serves, for [`crate::testing`].
    pub(super) has_no_threads: bool,
    pub(super) timeouts: TimeoutSettings,
    pub(super) drain_delay: Duration,
    pub(super) drain_grace: Duration,
    pub(super) admin: Option<TcpListener>,
}

impl Default for Server {
    fn default() -> Self {
        Self::builder()
    }
}

impl<L> fmt::Debug for Server<L> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Server").field("transport", &self.transport).finish_non_exhaustive()
    }
}

impl Server {
    /// A server with no services and the default settings.
    pub fn builder() -> Self {
        let config = ServerConfig {
            state: ServerState::new(),
            services: Services::default(),
            unary_methods: Vec::new(),
            has_layers: false,
            has_tower_services: false,
            web_origins: None,
            middleware: MiddlewareConfig::default(),
            descriptor_sets: Vec::new(),
            method_options: Vec::new(),
            hooks: Hooks::default(),
            slow_call: Duration::from_secs(1),
            io_threads: None,
            handlers: Handlers::default(),
            thread_settings: ThreadSettings::default(),
            has_no_threads: false,
            timeouts: TimeoutSettings::default(),
            drain_delay: Duration::ZERO,
            drain_grace: Duration::from_secs(10),
            admin: None,
        };
        Self { layers: ServiceBuilder::new(), transport: TransportConfig::default(), config }
    }
}

impl<L> Server<L> {
    /// Serves a tonic service, as generated or wrapped in interceptors.
    pub fn add_service<S, B>(self, service: S) -> Self
    where
        S: Service<Request<Body>, Response = Response<B>, Error = Infallible>,
        S: NamedService + Clone + Send + Sync + 'static,
        S::Future: Send,
        B: http_body::Body<Data = Bytes> + Send + 'static,
        B::Error: Into<BoxError>,
    {
        self.add_optional_service(Some(service))
    }

    /// Serves `service` if there is one.
    pub fn add_optional_service<S, B>(mut self, service: Option<S>) -> Self
    where
        S: Service<Request<Body>, Response = Response<B>, Error = Infallible>,
        S: NamedService + Clone + Send + Sync + 'static,
        S::Future: Send,
        B: http_body::Body<Data = Bytes> + Send + 'static,
        B::Error: Into<BoxError>,
    {
        if let Some(service) = service {
            self.config.services.add(service);
            self.config.has_tower_services = true;
        }
        self
    }

    /// Serves a service that `raincheck-build` has generated, with its reflection.
    ///
    /// Unless the server has a [layer](Self::layer), its unary methods are dispatched directly: the
    /// server decodes the request, calls the handler and encodes the response, with no tower service
    /// in between. A service with an interceptor needs [`add_service`](Self::add_service).
    pub fn add_generated_service<S: GeneratedService>(mut self, service: S) -> Self {
        if !self.config.services.names().any(|name| name == S::NAME) {
            self.config.unary_methods.extend(service.list_unary_methods());
        }
        self.config.services.add(service);
        self.reflection(S::DESCRIPTOR_SET)
    }

    /// Passes calls that match no added service to `routes`, replacing any earlier routes.
    ///
    /// They may include axum routes for plain HTTP, which pass the same authentication and admission.
    /// Requests whose paths have the same first segment are one method, such as `http/users`.
    ///
    /// `Routes` does not expose its service names, so the health service learns of them only from
    /// [`Control::set_service_serving`]. A health service among them replaces the built-in one.
    pub fn add_routes(mut self, routes: Routes) -> Self {
        self.config.services.unnamed = Some(routes.prepare());
        self
    }

    /// Wraps every service in a tower layer, which runs with the handler, after admission. The
    /// first layer added is the outermost.
    ///
    /// A layer sees the status that the client gets: the response reaches it once the handler's
    /// [holds](crate::Hold) have ended, and an expired deadline or the end of the drain reaches it
    /// as an error. It does not see the failure of another layer's hold, the deadline of a call that a
    /// retry cache keeps running, or refused and cancelled calls; [`on_call_end`](Self::on_call_end)
    /// does. To end a hold after it has seen the response, a layer must take that hold itself.
    pub fn layer<N>(mut self, layer: N) -> Server<Stack<N, L>> {
        self.config.has_layers = true;
        self.config.services.reports_final_status = true;
        Server { layers: self.layers.layer(layer), transport: self.transport, config: self.config }
    }

    /// Serves reflection, v1 and v1alpha, from an encoded `FileDescriptorSet`. Call it once for
    /// each set.
    pub fn reflection(mut self, descriptor_set: &'static [u8]) -> Self {
        if !self.config.descriptor_sets.contains(&descriptor_set) {
            self.config.descriptor_sets.push(descriptor_set);
        }
        self
    }

    /// Marks one method, named `package.Service/Method`, or all methods of a `package.Service`.
    /// Marks are cumulative.
    pub fn mark(mut self, name: &str, mark: Mark) -> Self {
        self.config.method_options.push((MethodSelector::new(name), mark));
        self
    }

    /// Sets the server's limits and quotas.
    pub fn limits(self, limits: Limits) -> Self {
        self.config.state.set_limits(limits);
        self
    }

    /// Also records the server's metrics with `meter`, to be exported by OpenTelemetry. The admin
    /// port serves them either way. Call it once, before [`Control::histogram`].
    pub fn meter(self, meter: opentelemetry::metrics::Meter) -> Self {
        register_instruments(meter, &self.config.state);
        self
    }

    /// Logs calls that take at least `threshold`, with their phases, at most once per second. 1 s
    /// by default.
    pub fn slow_call(mut self, threshold: Duration) -> Self {
        self.config.slow_call = threshold;
        self
    }

    /// How many threads read and write connections. By default, one for each core of the CPU quota.
    pub fn io_threads(mut self, count: usize) -> Self {
        self.config.io_threads = Some(count);
        self
    }

    /// How many threads run handlers. By default the pool sizes itself, and I/O threads run short
    /// handlers too. With a number or a maximum, only [marked](Mark::Inline) handlers run there.
    pub fn handlers(mut self, handlers: Handlers) -> Self {
        self.config.handlers = handlers;
        self
    }

    /// The stack size of every thread that can run a handler, I/O threads included. By default
    /// 16 MiB (2 MiB on 32-bit targets), or `RUST_MIN_STACK` if that is larger.
    pub fn thread_stack_size(mut self, bytes: usize) -> Self {
        self.config.thread_settings.stack_bytes = bytes;
        self
    }

    /// Calls `hook` on every thread that can run a handler, before it runs one. Threads also start
    /// while the server serves, and calls wait for them, so the hook should be fast.
    pub fn on_thread_start(mut self, hook: impl Fn() + Send + Sync + 'static) -> Self {
        self.config.thread_settings.on_start = Some(Arc::new(hook));
        self
    }

    pub(crate) fn without_threads(mut self) -> Self {
        self.config.has_no_threads = true;
        self
    }

    /// Returns DEADLINE_EXCEEDED unless a call's response starts within `timeout`, even if the
    /// client's deadline is later. As on tonic, that includes receiving the request, and a response
    /// stream that has started is not limited. Methods [marked](Mark::LongLived) long-lived are exempt.
    pub fn timeout(mut self, timeout: Duration) -> Self {
        self.config.timeouts.server = Some(timeout);
        self
    }

    /// Sets the [`timeout`](Self::timeout) of one method, named `package.Service/Method`, or of all
    /// methods of a `package.Service`. The most specific one applies, in place of the server's
    /// `timeout`, its [`default_timeout`](Limits::default_timeout) and its limit on holds.
    /// [`Duration::MAX`] leaves only the client's deadline.
    pub fn method_timeout(mut self, name: &str, timeout: Duration) -> Self {
        self.config.timeouts.methods.push((MethodSelector::new(name), timeout));
        self
    }

    /// After the shutdown signal, keeps serving for `delay` while reporting NOT_SERVING, so that
    /// load balancers stop sending calls first. Zero by default.
    pub fn drain_delay(mut self, delay: Duration) -> Self {
        self.config.drain_delay = delay;
        self
    }

    /// How long calls and streams in flight may take to finish after the drain delay. 10 s by default.
    pub fn drain_grace(mut self, grace: Duration) -> Self {
        self.config.drain_grace = grace;
        self
    }

    /// Serves the read-only admin pages over HTTP on `listener`. They have no authentication, so
    /// keep it on loopback or a private network.
    pub fn admin(mut self, listener: TcpListener) -> Self {
        self.config.admin = Some(listener);
        self
    }

    /// A handle that works before and while the server serves.
    pub fn control(&self) -> Control {
        Control(self.config.state.clone())
    }
}
