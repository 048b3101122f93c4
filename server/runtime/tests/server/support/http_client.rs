//! hyper's client on one connection of either HTTP version, and a server with HTTP routes.

use std::convert::Infallible;

use axum::{
    body::Body,
    extract::Path,
    routing::{any, get, post},
};
use bytes::Bytes;
use futures_util::{FutureExt, future::BoxFuture};
use http::{HeaderMap, Request, Response, StatusCode, Version};
use http_body_util::BodyExt;
use hyper::{
    body::Incoming,
    client::conn::{http1, http2},
};
use hyper_util::rt::{TokioExecutor, TokioIo};
use raincheck::{Hold, RequestExt, Server};
use tokio::{
    io::{AsyncRead, AsyncWrite},
    net::TcpStream,
    sync::mpsc,
};
use tokio_stream::wrappers::ReceiverStream;

use super::{HandlerOutputs, TestServer, output_channel, with_timeout};

pub(crate) const HTTP_VERSIONS: [Version; 2] = [Version::HTTP_11, Version::HTTP_2];

pub(crate) enum HttpClient {
    Http1(http1::SendRequest<Body>),
    Http2(http2::SendRequest<Body>),
}

#[derive(Debug)]
pub(crate) struct HttpResponse {
    pub(crate) status: u16,
    pub(crate) headers: HeaderMap,
    pub(crate) body: Bytes,
}

impl HttpResponse {
    pub(crate) async fn collect(response: Response<Incoming>) -> Self {
        let (head, body) = response.into_parts();
        let body = with_timeout(body.collect()).await.unwrap().to_bytes();
        Self { status: head.status.as_u16(), headers: head.headers, body }
    }

    pub(crate) fn get_header(&self, name: &str) -> Option<&str> {
        self.headers.get(name).map(|value| value.to_str().unwrap())
    }
}

impl TestServer {
    pub(crate) async fn connect_http(&self, version: Version) -> HttpClient {
        HttpClient::from_io(TcpStream::connect(self.address).await.unwrap(), version).await
    }

    pub(crate) async fn wait_until_listener_closed(&self) {
        while TcpStream::connect(self.address).await.is_ok() {
            tokio::time::sleep(std::time::Duration::from_millis(2)).await;
        }
    }
}

impl HttpClient {
    pub(crate) async fn from_io(
        socket: impl AsyncRead + AsyncWrite + Send + Unpin + 'static,
        version: Version,
    ) -> Self {
        let socket = TokioIo::new(socket);
        if version == Version::HTTP_2 {
            let (sender, connection) =
                http2::handshake(TokioExecutor::new(), socket).await.unwrap();
            tokio::spawn(connection);
            return Self::Http2(sender);
        }
        let (sender, connection) = http1::handshake(socket).await.unwrap();
        tokio::spawn(connection);
        Self::Http1(sender)
    }

    /// Sends a request with a `line` such as `GET /`, and returns the future of its response's head.
    pub(crate) async fn start(
        &mut self,
        line: &str,
        headers: &[(&str, &str)],
        body: impl Into<Body>,
    ) -> BoxFuture<'static, Response<Incoming>> {
        let (method, path) = line.split_once(' ').unwrap();
        let request = Request::builder().method(method);
        let request =
            headers.iter().fold(request, |request, (name, value)| request.header(*name, *value));
        let response = match self {
            Self::Http1(sender) => {
                with_timeout(sender.ready()).await.unwrap();
                sender.send_request(request.uri(path).body(body.into()).unwrap()).boxed()
            }
            Self::Http2(sender) => {
                let request = request.uri(format!("http://localhost{path}"));
                sender.send_request(request.body(body.into()).unwrap()).boxed()
            }
        };
        with_timeout(response).map(Result::unwrap).boxed()
    }

    pub(crate) async fn send(
        &mut self,
        line: &str,
        headers: &[(&str, &str)],
        body: impl Into<Body>,
    ) -> HttpResponse {
        HttpResponse::collect(self.start(line, headers, body).await.await).await
    }

    pub(crate) async fn get(&mut self, path: &str) -> HttpResponse {
        self.send(&format!("GET {path}"), &[], ()).await
    }
}

pub(crate) type BodySender = mpsc::Sender<Result<Bytes, std::io::Error>>;

pub(crate) fn new_streaming_body() -> (BodySender, Body) {
    let (sender, receiver) = mpsc::channel(1);
    (sender, Body::from_stream(ReceiverStream::new(receiver)))
}

/// The outputs of the handlers in [`build_routes`].
pub(crate) struct RouteHandlers {
    /// From `/hold`.
    pub(crate) holds: HandlerOutputs<Hold>,
    /// From `/stream`, whose response has whatever the test sends.
    pub(crate) streams: HandlerOutputs<BodySender>,
    /// From `/any`, which accepts every method.
    pub(crate) any_requests: HandlerOutputs<()>,
}

pub(crate) fn build_routes() -> (axum::Router, RouteHandlers) {
    let (send_hold, holds) = output_channel();
    let (send_stream, streams) = output_channel();
    let (send_any, any_requests) = output_channel();
    let hold = async move |request: Request<Body>| {
        send_hold(request.postpone().unwrap());
        "released"
    };
    let stream = async move || {
        let (sender, body) = new_streaming_body();
        send_stream(sender);
        body
    };
    let sized_stream = async || {
        let chunk = futures_util::stream::iter([Ok::<_, Infallible>("sized")]);
        let endless = futures_util::StreamExt::chain(chunk, futures_util::stream::pending());
        ([("content-length", "5")], Body::from_stream(endless))
    };
    let router = axum::Router::new()
        .route("/hello", get(async || ([("keep-alive", "timeout=5")], "hello")))
        .route("/users/{id}", get(async |Path(id): Path<String>| id))
        .route("/status/{code}", get(async |Path(code)| StatusCode::from_u16(code).unwrap()))
        .route("/echo", post(async |body: Body| body))
        .route(
            "/length",
            post(async |body: Body| body.collect().await.unwrap().to_bytes().len().to_string()),
        )
        .route("/panic", get(async || -> () { panic!("injected panic") }))
        .route("/hold", get(hold))
        .route("/stream", get(stream))
        .route("/sized", get(sized_stream))
        .route("/any", any(async move || send_any(())));
    (router, RouteHandlers { holds, streams, any_requests })
}

pub(crate) fn start_with_routes(server: Server) -> (TestServer, RouteHandlers) {
    let (router, handlers) = build_routes();
    (super::start_server(server.accept_http1(true).add_routes(router.into())), handlers)
}
