//! A service whose methods are closures. It calls tonic the same way as generated code.

use std::{
    collections::HashMap,
    convert::Infallible,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::SeqCst},
    },
    task::{Context, Poll},
};

use bytes::Bytes;
use futures_util::{FutureExt, Stream, TryFutureExt, TryStreamExt, future::BoxFuture};
use raincheck::{
    GeneratedService, Server,
    codegen::{MessageSettings, UnaryMethod},
};
pub(crate) use raincheck_proto::lab::EchoRequest as Message;
use tonic::{
    Request, Response, Status, Streaming,
    body::Body,
    server::{Grpc, NamedService},
};
use tonic_prost::ProstCodec;
use tower::{Service, service_fn};

type RawResponse = BoxFuture<'static, http::Response<Body>>;
type MethodHandler = Arc<dyn Fn(http::Request<Body>) -> RawResponse + Send + Sync>;

/// If set, [`add_closure_service`](AddClosureService::add_closure_service) dispatches directly.
pub(crate) const DIRECT_DISPATCH_VARIABLE: &str = "RAINCHECK_TEST_DIRECT_DISPATCH";

#[derive(Clone, Default)]
pub(crate) struct ClosureService {
    methods: HashMap<String, MethodHandler>,
    unary_methods: HashMap<&'static str, UnaryMethod>,
    /// Counts the calls that came through tower.
    pub(crate) tower_call_count: Arc<AtomicUsize>,
}

pub(crate) trait AddClosureService {
    fn add_closure_service(self, service: ClosureService) -> Self;
}

impl<L> AddClosureService for Server<L> {
    fn add_closure_service(self, service: ClosureService) -> Self {
        match std::env::var_os(DIRECT_DISPATCH_VARIABLE) {
            Some(_) => self.add_generated_service(service),
            None => self.add_service(service),
        }
    }
}

pub(crate) const MAX_RESPONSE_BYTES: usize = 64 << 20;

fn new_grpc() -> Grpc<ProstCodec<Message, Message>> {
    Grpc::new(ProstCodec::default()).max_encoding_message_size(MAX_RESPONSE_BYTES)
}

impl ClosureService {
    pub(crate) fn unary<F>(
        self,
        name: &str,
        handler: impl Fn(Request<Message>) -> F + Clone + Send + Sync + 'static,
    ) -> Self
    where
        F: Future<Output = Result<Bytes, Status>> + Send + 'static,
    {
        self.unary_with_metadata(name, move |request| {
            handler(request).map_ok(|body| Response::new(Message { body }))
        })
    }

    pub(crate) fn unary_with_metadata<H, F>(mut self, name: &str, handler: H) -> Self
    where
        H: Fn(Request<Message>) -> F + Clone + Send + Sync + 'static,
        F: Future<Output = Result<Response<Message>, Status>> + Send + 'static,
    {
        let path = format!("/{}/{name}", Self::NAME).leak();
        let settings = MessageSettings {
            max_request_bytes: None,
            max_response_bytes: Some(MAX_RESPONSE_BYTES),
            compresses_responses: false,
        };
        let method =
            UnaryMethod::new(path, settings, Arc::new(handler.clone()), |handler, request| {
                handler(request).boxed()
            });
        self.unary_methods.insert(path, method);
        let service = service_fn(handler);
        self.add_method(name, move |request| {
            let service = service.clone();
            async move { new_grpc().unary(service, request).await }.boxed()
        })
    }

    pub(crate) fn streaming<S>(
        self,
        name: &str,
        handler: impl Fn(Request<Streaming<Message>>) -> Result<S, Status>
        + Clone
        + Send
        + Sync
        + 'static,
    ) -> Self
    where
        S: Stream<Item = Result<Bytes, Status>> + Send + 'static,
    {
        let service = service_fn(move |request| {
            std::future::ready(
                handler(request)
                    .map(|responses| Response::new(responses.map_ok(|body| Message { body }))),
            )
        });
        self.add_method(name, move |request| {
            let service = service.clone();
            async move { new_grpc().streaming(service, request).await }.boxed()
        })
    }

    /// Adds a client-streaming method, which responds with the number of request messages.
    pub(crate) fn upload(
        self,
        name: &str,
        on_start: impl Fn(&Request<Streaming<Message>>) + Clone + Send + Sync + 'static,
    ) -> Self {
        let service = service_fn(move |request| {
            on_start(&request);
            let count = request.into_inner().try_fold(0, async |count, _| Ok(count + 1));
            count.map_ok(|count: u32| Response::new(Message { body: count.to_string().into() }))
        });
        self.add_method(name, move |request| {
            let service = service.clone();
            async move { new_grpc().client_streaming(service, request).await }.boxed()
        })
    }

    fn add_method(
        mut self,
        name: &str,
        method: impl Fn(http::Request<Body>) -> RawResponse + Send + Sync + 'static,
    ) -> Self {
        self.methods.insert(format!("/{}/{name}", Self::NAME), Arc::new(method));
        self
    }
}

impl GeneratedService for ClosureService {
    const DESCRIPTOR_SET: &[u8] = &[];

    fn list_unary_methods(&self) -> Vec<UnaryMethod> {
        self.unary_methods.values().cloned().collect()
    }
}

impl NamedService for ClosureService {
    const NAME: &str = "test.Probe";
}

impl Service<http::Request<Body>> for ClosureService {
    type Response = http::Response<Body>;
    type Error = Infallible;
    type Future = BoxFuture<'static, Result<Self::Response, Infallible>>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), Infallible>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, request: http::Request<Body>) -> Self::Future {
        self.tower_call_count.fetch_add(1, SeqCst);
        self.methods[request.uri().path()](request).map(Ok).boxed()
    }
}
