//! Serves `shapes.proto` with plain tonic, and records the requests.

use std::{
    convert::Infallible,
    pin::Pin,
    sync::Arc,
    task::{Context, Poll},
    time::Duration,
};

use parking_lot::Mutex;
use tokio::sync::mpsc;
use tokio_stream::wrappers::{ReceiverStream, TcpListenerStream};
use tonic::{
    Request, Response, Status, Streaming, body::Body, codec::CompressionEncoding, server::Grpc,
};

use super::{PROTOS, Server};

#[derive(Clone, PartialEq, prost::Message)]
pub(crate) struct TestMessage {
    #[prost(string, tag = "1")]
    pub(crate) text: String,
    #[prost(uint32, tag = "2")]
    pub(crate) count: u32,
    #[prost(uint32, tag = "3")]
    delay_millis: u32,
    #[prost(int32, tag = "4")]
    code: i32,
}

#[derive(Clone, Default)]
pub(crate) struct Shapes {
    pub(crate) headers: Arc<Mutex<Vec<http::HeaderMap>>>,
    pub(crate) messages: Arc<Mutex<Vec<TestMessage>>>,
}

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Reflection {
    None,
    V1,
    V1Alpha,
}

impl Shapes {
    pub(crate) fn start(reflection: Reflection) -> (Server, Self) {
        let shapes = Self::default();
        let schema = || {
            let files = protox::compile(["shapes.proto"], [PROTOS]).unwrap();
            tonic_reflection::server::Builder::configure().register_file_descriptor_set(files)
        };
        let router = tonic::transport::Server::builder()
            .add_service(shapes.clone())
            .add_optional_service(
                (reflection == Reflection::V1).then(|| schema().build_v1().unwrap()),
            )
            .add_optional_service(
                (reflection == Reflection::V1Alpha).then(|| schema().build_v1alpha().unwrap()),
            );
        let serve = async |listener| {
            router.serve_with_incoming(TcpListenerStream::new(listener)).await.unwrap()
        };
        (Server::start(serve), shapes)
    }

    /// Takes the text of every message received so far, sorted.
    pub(crate) fn take_texts(&self) -> Vec<String> {
        let mut texts: Vec<_> =
            self.messages.lock().drain(..).map(|message| message.text).collect();
        texts.sort();
        texts
    }

    async fn handle_call(
        self,
        method: String,
        mut requests: Streaming<TestMessage>,
        responses: mpsc::Sender<Result<TestMessage, Status>>,
    ) {
        while let Ok(Some(message)) = requests.message().await {
            self.messages.lock().push(message.clone());
            let repeats = match method.as_str() {
                "/test.Shapes/Download" => message.count,
                "/test.Shapes/Upload" => 0,
                _ => 1,
            };
            for _ in 0..repeats {
                if message.delay_millis > 0 {
                    tokio::time::sleep(Duration::from_millis(message.delay_millis.into())).await;
                }
                let failure =
                    (message.code != 0).then(|| Status::new(message.code.into(), &message.text));
                if responses.send(failure.map_or(Ok(message.clone()), Err)).await.is_err() {
                    return;
                }
            }
        }
        if method.ends_with("Upload") {
            let _ = responses.send(Ok(TestMessage::default())).await;
        }
    }
}

impl tonic::server::NamedService for Shapes {
    const NAME: &'static str = "test.Shapes";
}

impl tower::Service<http::Request<Body>> for Shapes {
    type Response = http::Response<Body>;
    type Error = Infallible;
    type Future = Pin<Box<dyn Future<Output = Result<Self::Response, Infallible>> + Send>>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), Infallible>> {
        Poll::Ready(Ok(()))
    }

    /// On the wire every shape is a special case of the bidirectional one.
    fn call(&mut self, request: http::Request<Body>) -> Self::Future {
        self.headers.lock().push(request.headers().clone());
        let shapes = self.clone();
        let method = request.uri().path().to_owned();
        let handler = tower::service_fn(move |request: Request<Streaming<TestMessage>>| {
            let (responses, stream) = mpsc::channel(16);
            tokio::spawn(shapes.clone().handle_call(
                method.clone(),
                request.into_inner(),
                responses,
            ));
            std::future::ready(Ok(Response::new(ReceiverStream::new(stream))))
        });
        let mut grpc = Grpc::new(tonic_prost::ProstCodec::<TestMessage, TestMessage>::default());
        for encoding in [CompressionEncoding::Gzip, CompressionEncoding::Zstd] {
            grpc = grpc.accept_compressed(encoding).send_compressed(encoding);
        }
        Box::pin(async move { Ok(grpc.streaming(handler, request).await) })
    }
}
