//! Starts the threads, accepts connections, and drains.

use std::{
    future::pending, net::SocketAddr, num::NonZero, pin::pin, sync::Arc,
    thread::available_parallelism, time::Duration,
};

use bytes::Bytes;
use futures_util::{FutureExt, Stream, StreamExt};
use http::{Request, Response};
use tokio::{
    io::{AsyncRead, AsyncWrite},
    net::{TcpListener, TcpSocket},
    runtime::Handle,
    task::coop::unconstrained,
    time::{sleep, timeout},
};
use tokio_stream::wrappers::TcpListenerStream;
use tonic::{body::Body, transport::server::Connected};
use tonic_health::pb::health_server;
use tower::{BoxError, Layer, Service};

use super::{
    builder::{Server, ServerConfig},
    connection_limit::ConnectionLimiter,
    health, heap, reflection,
    router::Router,
    tonic_middleware::TonicMiddleware,
};
use crate::{
    admin,
    admission::{Mark, MethodSelector, MethodTable},
    call::Dispatch,
    clock,
    config::{FileDescriptorGuard, HttpConfig, TransportConfig},
    connection::{ConnectionContext, Io, IoThreads},
    control::{ServerState, ServiceIndex, StaticSettings, Stats},
    error::Error,
    pool::{Handlers, MIN_STACK_BYTES, ThreadSpawner},
    telemetry::SlowLog,
    types::{HTTP_SERVICE, PREFLIGHT_PATH, ServerPhase},
};

/// `accept` usually fails for lack of file descriptors, so an immediate retry would fail too.
const ACCEPT_BACKOFF: Duration = Duration::from_millis(50);

/// How often a draining server checks whether its calls and connections have ended.
const DRAIN_POLL_INTERVAL: Duration = Duration::from_millis(5);

/// The part of `drain_grace` that is reserved for sending the status of aborted calls.
const FINAL_FLUSH_TIMEOUT: Duration = Duration::from_millis(100);

/// The kernel's accept queue. With the usual 128, the rest of a burst waits a second to retransmit.
const LISTEN_BACKLOG: u32 = 4096;

/// Listens as [`Server::serve`] does, for a process that must know its port before it serves.
///
/// `[::]` accepts both IPv6 and IPv4, or IPv4 alone on a host without IPv6.
pub fn listen(address: SocketAddr) -> Result<TcpListener, Error> {
    let listen = || {
        let (socket, address) = create_socket(address)?;
        socket.set_reuseaddr(cfg!(unix))?;
        socket.bind(address)?;
        socket.listen(LISTEN_BACKLOG)
    };
    listen().map_err(|error| Error::Listen(address, error))
}

/// Returns a socket for `address`, and the address to bind it to.
fn create_socket(address: SocketAddr) -> std::io::Result<(TcpSocket, SocketAddr)> {
    if address.is_ipv4() {
        return Ok((TcpSocket::new_v4()?, address));
    }
    if !address.ip().is_unspecified() {
        return Ok((TcpSocket::new_v6()?, address));
    }
    match TcpSocket::new_v6() {
        Ok(socket) => {
            // The default depends on the platform and on `net.ipv6.bindv6only`.
            socket2::SockRef::from(&socket).set_only_v6(false)?;
            Ok((socket, address))
        }
        Err(_) => create_socket((std::net::Ipv4Addr::UNSPECIFIED, address.port()).into()),
    }
}

/// These methods must run inside a Tokio runtime, in whose context handlers are then polled.
/// Dropping the future stops the server immediately.
impl<L, S, B> Server<L>
where
    L: Layer<Router, Service = S>,
    S: Service<Request<Body>, Response = Response<B>> + Clone + Send + Sync + 'static,
    S::Future: Send,
    S::Error: Into<BoxError>,
    B: http_body::Body<Data = Bytes> + Send + 'static,
    B::Error: Into<BoxError>,
{
    /// Serves on a TCP address.
    pub async fn serve(self, address: SocketAddr) -> Result<(), Error> {
        self.serve_with_shutdown(address, pending()).await
    }

    /// Serves on a TCP address until `signal`, and then drains: health changes to NOT_SERVING,
    /// peers get GOAWAY and calls [marked](Mark::LongLived) long-lived end. Other calls and streams,
    /// including those still in transit, have the [grace period](Self::drain_grace) to finish.
    pub async fn serve_with_shutdown(
        self,
        address: SocketAddr,
        signal: impl Future<Output = ()>,
    ) -> Result<(), Error> {
        self.serve_with_incoming_shutdown(TcpListenerStream::new(listen(address)?), signal).await
    }

    /// Serves connections of any kind, such as those of a Unix socket.
    pub async fn serve_with_incoming<IO, E>(
        self,
        incoming: impl Stream<Item = Result<IO, E>>,
    ) -> Result<(), Error>
    where
        IO: AsyncRead + AsyncWrite + Connected + Unpin + Send + 'static,
        E: Into<BoxError>,
    {
        self.serve_with_incoming_shutdown(incoming, pending()).await
    }

    /// Serves connections of any kind, and drains after `signal` or once `incoming` and all of its
    /// connections have ended.
    pub async fn serve_with_incoming_shutdown<IO, E>(
        self,
        incoming: impl Stream<Item = Result<IO, E>>,
        signal: impl Future<Output = ()>,
    ) -> Result<(), Error>
    where
        IO: AsyncRead + AsyncWrite + Connected + Unpin + Send + 'static,
        E: Into<BoxError>,
    {
        let Self { layers, transport, mut config } = self;
        config.add_builtin_services()?;
        let http = config.build_http_config()?;
        config.configure_admission(&http)?;
        config.validate(&transport)?;
        let service = layers.service(Router(Arc::new(std::mem::take(&mut config.services))));
        let dispatch: Arc<dyn Dispatch> =
            if config.middleware.is_default() && transport.max_concurrent_handlers.is_none() {
                Arc::new(service)
            } else {
                Arc::new(TonicMiddleware { config: config.middleware.clone(), inner: service })
            };
        let delay = config.drain_delay;
        let grace = config.drain_grace;
        let admin = config.admin.take();
        let guard = ServerGuard::start(config, transport, http, dispatch)?;
        let _admin = admin.map(|listener| admin::spawn(listener, guard.state.clone()));

        let mut failure = guard.state.subscribe_failure();
        let shutdown = async {
            tokio::select! {
                () = signal => {}
                _ = failure.wait_for(Option::is_some) => {}
            }
            tracing::debug!(drain_delay = ?delay, "shutting down; health checks report NOT_SERVING");
            guard.state.report_draining();
            sleep(delay).await;
        };
        guard.accept_until(incoming.map(|socket| socket.map_err(Into::into)), shutdown).await;
        guard.drain(grace).await;
        failure.borrow().clone().map_or(Ok(()), |cause| Err(Error::Failed(cause)))
    }
}

impl ServerConfig {
    fn add_builtin_services(&mut self) -> Result<(), Error> {
        self.state.add_health_statuses(self.services.names().chain([""]));
        health::add_health(&mut self.services, self.state.new_health_service());
        for (method, mark) in
            [("Check", Mark::Critical), ("Watch", Mark::Critical), ("Watch", Mark::LongLived)]
        {
            self.method_options.push((
                MethodSelector::new(&format!("{}/{method}", health_server::SERVICE_NAME)),
                mark,
            ));
        }
        if !self.descriptor_sets.is_empty() {
            reflection::add_reflection(&mut self.services, &self.descriptor_sets)?;
        }
        // A tool keeps its stream open for as long as it runs, which must not delay a drain.
        for name in self.services.names().filter(|name| reflection::SERVICE_NAMES.contains(name)) {
            self.method_options.push((MethodSelector::new(name), Mark::LongLived));
        }
        Ok(())
    }

    /// The names of all marks and timeouts.
    pub(super) fn list_selectors(&self) -> impl Iterator<Item = &MethodSelector> {
        let marked = self.method_options.iter().map(|(selector, _)| selector);
        marked.chain(self.timeouts.methods.iter().map(|(selector, _)| selector))
    }

    fn configure_admission(&mut self, http: &HttpConfig) -> Result<(), Error> {
        let services = self.services.names().chain(http.has_routes.then_some(HTTP_SERVICE));
        let index = self.state.init_service_index(ServiceIndex {
            services: self.services.unnamed.is_none().then(|| services.collect()),
            method_paths: reflection::list_method_paths(&self.services, &self.descriptor_sets),
        });
        self.list_selectors().try_for_each(|selector| index.validate_selector(selector))?;
        let mut verified_paths = index.method_paths.clone();
        verified_paths.extend(http.web_origins.as_ref().map(|_| PREFLIGHT_PATH.into()));
        let methods = MethodTable::new(
            std::mem::take(&mut self.method_options),
            std::mem::take(&mut self.timeouts),
            &verified_paths,
            clock::now(),
        );
        self.state.admission().configure(methods);
        Ok(())
    }

    fn validate(&self, transport: &TransportConfig) -> Result<(), Error> {
        self.state.validate_limits(&self.state.admission().limits())?;
        let message = if self.io_threads == Some(0) {
            "io_threads is 0, but a server needs at least one I/O thread".into()
        } else if matches!(self.handlers, Handlers::Fixed(0) | Handlers::Auto { max: Some(0) }) {
            format!(
                "handlers is {:?}, but a server needs at least one handler thread",
                self.handlers
            )
        } else if self.thread_settings.stack_bytes < MIN_STACK_BYTES {
            let bytes = self.thread_settings.stack_bytes;
            format!("thread_stack_size must be at least {MIN_STACK_BYTES} bytes, got {bytes}")
        } else if let Some(message) = transport.validation_error() {
            message
        } else {
            return Ok(());
        };
        Err(Error::InvalidSetting(message))
    }
}

/// Dropping this stops every thread of the server.
struct ServerGuard {
    io_threads: IoThreads,
    state: Arc<ServerState>,
    context: Arc<ConnectionContext>,
    _pools: PoolShutdownGuard,
    _file_descriptors: FileDescriptorGuard,
}

struct PoolShutdownGuard(Arc<ServerState>);

impl ServerGuard {
    fn start(
        config: ServerConfig,
        transport: TransportConfig,
        http: HttpConfig,
        dispatch: Arc<dyn Dispatch>,
    ) -> Result<Self, Error> {
        heap::keep_freed_memory();
        let ServerConfig { state, hooks, mut unary_methods, .. } = config;
        if config.has_layers {
            unary_methods.clear();
        }
        let runtime = Handle::current();
        let pools = PoolShutdownGuard(state.clone());
        let cores = available_parallelism().map_or(1, NonZero::get);
        if config.has_no_threads {
            state.handler_pool().start_on_runtime(&runtime);
            state.critical_pool().start_on_runtime(&runtime);
        } else {
            let spawner = ThreadSpawner {
                settings: config.thread_settings.clone(),
                runtime: runtime.clone(),
            };
            state
                .handler_pool()
                .start_monitored(config.handlers, cores, &spawner)
                .map_err(Error::Threads)?;
            state.critical_pool().start(1, &spawner).map_err(Error::Threads)?;
        }
        let io_thread_count = config.io_threads.unwrap_or(cores);
        state.set_static_settings(StaticSettings {
            io_threads: io_thread_count,
            max_connection_age: transport.max_age,
            keepalive_interval: transport.keepalive_interval,
            slow_call: config.slow_call,
            has_authentication: hooks.authenticate.is_some(),
            has_tracing: hooks.sampler.is_some(),
        });
        let context = Arc::new(ConnectionContext {
            admission: state.admission().clone(),
            memory_budget: state.memory_budget().clone(),
            builtin_memory_budget: state.builtin_memory_budget().clone(),
            handler_pool: state.handler_pool().clone(),
            critical_pool: state.critical_pool().clone(),
            connections: state.connections().clone(),
            metrics: state.metrics().clone(),
            run_times: Arc::default(),
            // An explicit thread count also limits handler concurrency, which must stay exact.
            runs_short_handlers_inline: config.handlers == Handlers::default(),
            unary_methods: unary_methods.into_iter().map(|method| (method.path, method)).collect(),
            phase: state.phase().clone(),
            tls: if config.has_no_threads { Arc::default() } else { state.tls().clone() },
            thread_settings: config.thread_settings,
            slow_log: SlowLog::new(config.slow_call),
            dispatch,
            hooks,
            transport,
            http,
            runtime,
        });
        let file_descriptors = FileDescriptorGuard::for_io_threads(io_thread_count);
        let io_threads = match config.has_no_threads {
            true => IoThreads::start_on_runtime(&context),
            false => IoThreads::start(io_thread_count, &context).map_err(Error::Threads)?,
        };
        tracing::debug!(phase = ?ServerPhase::Serving, io_thread_count, cores, "server started");
        Ok(Self { io_threads, state, context, _pools: pools, _file_descriptors: file_descriptors })
    }

    async fn accept_until(
        &self,
        incoming: impl Stream<Item = Result<impl Io + Connected, BoxError>>,
        shutdown: impl Future<Output = ()>,
    ) {
        let mut incoming = pin!(incoming.fuse());
        let mut limiter = ConnectionLimiter::default();
        tokio::select! {
            () = self.accept(&mut incoming, &mut limiter) => {}
            () = shutdown => {}
        }
        // Closing the listener resets the connections in its backlog, which may have sent calls
        // already.
        unconstrained(self.accept(incoming.take(LISTEN_BACKLOG as usize), &mut limiter))
            .now_or_never();
    }

    async fn accept(
        &self,
        incoming: impl Stream<Item = Result<impl Io + Connected, BoxError>>,
        limiter: &mut ConnectionLimiter,
    ) {
        let mut incoming = pin!(incoming);
        let mut is_failing = false;
        while let Some(accepted) = incoming.next().await {
            match accepted {
                Ok(accepted) => {
                    is_failing = false;
                    limiter.admit_connection(accepted, &self.io_threads, &self.context).await;
                }
                Err(error) if std::mem::replace(&mut is_failing, true) => {
                    tracing::debug!(%error, "still cannot accept a connection");
                    sleep(ACCEPT_BACKOFF).await;
                }
                Err(error) => tracing::warn!(%error, "cannot accept a connection"),
            }
        }
        self.wait_until(|stats| stats.connections == 0).await;
    }

    async fn drain(&self, grace: Duration) {
        let flush_timeout = FINAL_FLUSH_TIMEOUT.min(grace / 2);
        self.state.admission().start_draining(grace, clock::now());
        self.state.set_phase(ServerPhase::Draining);
        let finished = self.wait_until(|stats| stats.connections + stats.in_flight == 0);
        if timeout(grace - flush_timeout, finished).await.is_err() {
            let Stats { in_flight: calls, connections, .. } = self.state.collect_stats();
            tracing::warn!(
                calls,
                connections,
                ?grace,
                "drain_grace expired; aborting the remaining calls"
            );
            self.state.set_phase(ServerPhase::Closing);
            let _ = timeout(flush_timeout, self.wait_until(|stats| stats.connections == 0)).await;
        }
    }

    async fn wait_until(&self, is_done: impl Fn(Stats) -> bool) {
        while !is_done(self.state.collect_stats()) {
            sleep(DRAIN_POLL_INTERVAL).await;
        }
    }
}

impl Drop for PoolShutdownGuard {
    fn drop(&mut self) {
        // Ends any wait for the drain, if the server was dropped without one.
        self.0.phase().set(ServerPhase::Closing);
        self.0.handler_pool().stop();
        self.0.critical_pool().stop();
    }
}
