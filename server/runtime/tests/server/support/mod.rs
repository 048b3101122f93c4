//! Test servers with closure handlers, and raw clients that add no timeouts or retries.

mod closure_service;
mod frames;
mod http_client;
mod probe_client;
mod raw_client;

use std::{
    net::SocketAddr,
    sync::{Arc, mpsc},
    time::Duration,
};

use bytes::Bytes;
use raincheck::{Control, Handlers, Hold, Limits, RequestExt, Router, Server};
use tokio::{
    sync::{mpsc::UnboundedReceiver, oneshot},
    task::JoinHandle,
};
use tokio_stream::wrappers::TcpListenerStream;
use tonic::body::Body;
use tower::{BoxError, Layer, Service};

pub(crate) use self::{
    closure_service::*, frames::*, http_client::*, probe_client::*, raw_client::*,
};

/// Long enough that only a hung server reaches it, even on a busy machine.
pub(crate) const TEST_TIMEOUT: Duration = Duration::from_secs(60);

pub(crate) fn get_thread_name() -> Bytes {
    std::thread::current().name().unwrap().to_owned().into()
}

pub(crate) fn server_builder() -> Server {
    Server::builder().io_threads(1).handlers(Handlers::Fixed(1))
}

pub(crate) struct TestServer {
    pub(crate) address: SocketAddr,
    pub(crate) control: Control,
    stop: Option<oneshot::Sender<()>>,
    task: JoinHandle<Result<(), raincheck::Error>>,
}

pub(crate) fn start_server<L, S>(server: Server<L>) -> TestServer
where
    L: Layer<Router, Service = S> + Send + 'static,
    S: Service<http::Request<Body>, Response = http::Response<Body>>
        + Clone
        + Send
        + Sync
        + 'static,
    S::Future: Send,
    S::Error: Into<BoxError>,
{
    let listener = raincheck::listen("127.0.0.1:0".parse().unwrap()).unwrap();
    let address = listener.local_addr().unwrap();
    let control = server.control();
    let (stop, stopped) = oneshot::channel();
    let serve = server.serve_with_incoming_shutdown(TcpListenerStream::new(listener), async {
        _ = stopped.await
    });
    TestServer { address, control, stop: Some(stop), task: tokio::spawn(serve) }
}

impl TestServer {
    pub(crate) async fn connect(&self) -> RawClient {
        RawClient::connect(self.address).await
    }

    pub(crate) async fn channel(&self) -> tonic::transport::Channel {
        let endpoint = tonic::transport::Endpoint::try_from(format!("http://{}", self.address));
        endpoint.unwrap().connect().await.unwrap()
    }

    pub(crate) fn update_limits(&self, update: impl FnOnce(&mut Limits)) {
        let mut limits = self.control.limits();
        update(&mut limits);
        self.control.set_limits(limits).unwrap();
    }

    pub(crate) fn begin_drain(&mut self) {
        self.stop.take();
    }

    pub(crate) async fn wait_for_exit(self) {
        with_timeout(self.task).await.unwrap().unwrap();
    }

    pub(crate) async fn wait_until(&self, condition: impl Fn(raincheck::Stats) -> bool) {
        let wait = async {
            while !condition(self.control.stats()) {
                tokio::time::sleep(Duration::from_millis(2)).await;
            }
        };
        let result = tokio::time::timeout(TEST_TIMEOUT, wait).await;
        assert!(
            result.is_ok(),
            "condition not met within {TEST_TIMEOUT:?}: {:?}",
            self.control.stats()
        );
    }

    /// Waits until every permit and memory reservation has been released.
    pub(crate) async fn wait_until_idle(&self) {
        self.wait_until(|stats| {
            stats.in_flight + stats.long_lived + stats.queued + stats.buffered_bytes == 0
        })
        .await;
    }
}

pub(crate) async fn with_timeout<T>(future: impl IntoFuture<Output = T>) -> T {
    tokio::time::timeout(TEST_TIMEOUT, future).await.expect("TEST_TIMEOUT elapsed")
}

/// Whether `future` is still pending after 100 ms.
pub(crate) async fn stays_pending(future: impl Future) -> bool {
    tokio::time::timeout(Duration::from_millis(100), future).await.is_err()
}

/// Receives the values that handlers send to the test.
pub(crate) struct HandlerOutputs<T>(UnboundedReceiver<T>);

pub(crate) fn output_channel<T: Send>() -> (impl Fn(T) + Clone + Send + Sync, HandlerOutputs<T>) {
    let (sender, receiver) = tokio::sync::mpsc::unbounded_channel();
    (move |value| _ = sender.send(value), HandlerOutputs(receiver))
}

impl<T> HandlerOutputs<T> {
    pub(crate) async fn next(&mut self) -> T {
        with_timeout(self.0.recv()).await.unwrap()
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }
}

/// The outputs of the handlers in [`default_service`].
pub(crate) struct DefaultHandlers {
    /// From `Hold`, which echoes, or fails with NOT_FOUND if the request is `fail`.
    pub(crate) holds: HandlerOutputs<Hold>,
    /// From `Block`, which blocks its thread until the sender is dropped.
    pub(crate) blocks: HandlerOutputs<mpsc::Sender<()>>,
    /// From `Echo`: the first 16 bytes of each request.
    pub(crate) echoed: HandlerOutputs<Bytes>,
}

pub(crate) fn default_service() -> (ClosureService, DefaultHandlers) {
    let (send_hold, holds) = output_channel();
    let (send_block, blocks) = output_channel();
    let (send_echo, echoed) = output_channel();
    let send_hold = Arc::new(send_hold);
    let send_block = Arc::new(send_block);
    let send_echo = Arc::new(send_echo);
    let service = ClosureService::default()
        .unary("Echo", move |request| {
            send_echo(request.get_ref().body.slice(..request.get_ref().body.len().min(16)));
            async { Ok(request.into_inner().body) }
        })
        .unary("Hold", move |request| {
            send_hold(request.postpone().unwrap());
            let body = request.into_inner().body;
            async { if body == "fail" { Err(tonic::Status::not_found("")) } else { Ok(body) } }
        })
        .unary("Block", move |_| {
            let (unblock, unblocked) = mpsc::channel();
            send_block(unblock);
            let _ = unblocked.recv();
            async { Ok(Bytes::new()) }
        })
        .streaming("Chat", |request| {
            Ok(futures_util::TryStreamExt::map_ok(request.into_inner(), |message| message.body))
        });
    (service, DefaultHandlers { holds, blocks, echoed })
}

/// Starts `server` with the default handlers, and connects a client to it.
pub(crate) async fn start_with_default_handlers(
    server: Server,
) -> (TestServer, RawClient, DefaultHandlers) {
    let (service, handlers) = default_service();
    let test_server = start_server(server.add_closure_service(service));
    let client = test_server.connect().await;
    (test_server, client, handlers)
}
