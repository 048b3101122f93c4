//! A gRPC client on plain h2. It has no timers or retries, and reads only when the test does.

use std::net::SocketAddr;

use bytes::{Buf, Bytes, BytesMut};
use h2::{
    RecvStream, SendStream,
    client::{Builder, ResponseFuture, SendRequest},
};
use http::HeaderMap;
use prost::Message as _;
use raincheck_wire::framing;
use tokio::{
    io::{AsyncRead, AsyncWrite},
    net::TcpStream,
    task::JoinHandle,
};
use tonic::{Code, Status};

use super::{Message, stays_pending, with_timeout};

pub(crate) struct RawClient {
    requests: SendRequest<Bytes>,
    pub(crate) connection: JoinHandle<Result<(), h2::Error>>,
}

pub(crate) struct RawCall {
    pub(crate) request: SendStream<Bytes>,
    response_future: ResponseFuture,
    head: Option<(HeaderMap, RecvStream)>,
    http_status: u16,
    buffer: BytesMut,
}

#[derive(Debug)]
pub(crate) struct RawResponse {
    pub(crate) http_status: u16,
    pub(crate) code: Code,
    pub(crate) messages: Vec<Bytes>,
    pub(crate) trailers: HeaderMap,
    pub(crate) is_trailers_only: bool,
}

pub(crate) fn encode_message(body: impl Into<Bytes>) -> Bytes {
    let message = Message { body: body.into() }.encode_to_vec();
    framing::frame_message(&message, false).into()
}

pub(crate) fn encode_prefix(length: usize) -> Bytes {
    framing::encode_prefix(length as u32, false).to_vec().into()
}

impl RawClient {
    pub(crate) async fn connect(address: SocketAddr) -> Self {
        Self::connect_with(address, 65_535).await
    }

    pub(crate) async fn connect_with(address: SocketAddr, stream_window: u32) -> Self {
        let socket = TcpStream::connect(address).await.unwrap();
        socket.set_nodelay(true).unwrap();
        Self::from_io(socket, stream_window).await
    }

    pub(crate) async fn from_io(
        socket: impl AsyncRead + AsyncWrite + Send + Unpin + 'static,
        stream_window: u32,
    ) -> Self {
        let mut builder = Builder::new();
        builder
            .initial_window_size(stream_window)
            .initial_connection_window_size(1 << 30)
            .max_local_error_reset_streams(None)
            .data_frame_budget(usize::MAX);
        let (requests, connection) = builder.handshake(socket).await.unwrap();
        Self { requests, connection: tokio::spawn(connection) }
    }

    /// Sends a call's headers. `method` is a method of `ClosureService`, or a full path.
    pub(crate) fn open(&self, method: &str, metadata: &[(&str, &str)]) -> RawCall {
        self.open_with(http::Method::POST, method, metadata)
    }

    pub(crate) fn open_with(
        &self,
        http_method: http::Method,
        method: &str,
        metadata: &[(&str, &str)],
    ) -> RawCall {
        let service = if method.starts_with('/') { "" } else { "/test.Probe/" };
        let mut request = http::Request::builder()
            .method(http_method)
            .uri(format!("http://test{service}{method}"));
        for (name, value) in metadata.iter().chain(&[("content-type", "application/grpc")]) {
            request = request.header(*name, *value);
        }
        let (response, request) =
            self.requests.clone().send_request(request.body(()).unwrap(), false).unwrap();
        RawCall {
            request,
            response_future: response,
            head: None,
            http_status: 0,
            buffer: BytesMut::new(),
        }
    }

    pub(crate) fn call_with(
        &self,
        method: &str,
        metadata: &[(&str, &str)],
        body: impl Into<Bytes>,
    ) -> RawCall {
        let mut call = self.open(method, metadata);
        call.request.send_data(encode_message(body), true).unwrap();
        call
    }

    pub(crate) fn call(&self, method: &str, body: impl Into<Bytes>) -> RawCall {
        self.call_with(method, &[], body)
    }

    pub(crate) async fn assert_serves(&self) {
        assert_eq!(self.call("Echo", "alive").response().await.messages, ["alive"]);
    }
}

impl RawCall {
    pub(crate) fn send(&mut self, body: impl Into<Bytes>) {
        self.request.send_data(encode_message(body), false).unwrap();
    }

    pub(crate) fn cancel(&mut self) {
        self.request.send_reset(h2::Reason::CANCEL);
    }

    /// Whether response headers have still not arrived after 100 ms.
    pub(crate) async fn stays_unanswered(&mut self) -> bool {
        stays_pending(self.body()).await
    }

    pub(crate) async fn header(&mut self, name: &str) -> Option<http::HeaderValue> {
        with_timeout(self.body()).await.unwrap();
        self.head.as_ref()?.0.get(name).cloned()
    }

    async fn body(&mut self) -> Result<&mut RecvStream, h2::Error> {
        if self.head.is_none() {
            let (head, body) = (&mut self.response_future).await?.into_parts();
            self.http_status = head.status.as_u16();
            self.head = Some((head.headers, body));
        }
        Ok(&mut self.head.as_mut().unwrap().1)
    }

    pub(crate) async fn try_message(&mut self) -> Result<Option<Bytes>, h2::Error> {
        loop {
            let length = self.buffer.get(1..5).map(|mut length| length.get_u32() as usize);
            if let Some(length) = length.filter(|length| self.buffer.len() >= 5 + length) {
                return Ok(Some(
                    Message::decode(&self.buffer.split_to(5 + length)[5..])
                        .map_or_else(|_| Bytes::new(), |message| message.body),
                ));
            }
            let body = with_timeout(self.body()).await?;
            let Some(chunk) = with_timeout(body.data()).await.transpose()? else {
                assert!(self.buffer.is_empty(), "the response ended inside a message");
                return Ok(None);
            };
            body.flow_control().release_capacity(chunk.len())?;
            self.buffer.extend_from_slice(&chunk);
        }
    }

    pub(crate) async fn message(&mut self) -> Option<Bytes> {
        self.try_message().await.unwrap()
    }

    pub(crate) async fn try_response(mut self) -> Result<RawResponse, h2::Error> {
        let mut messages = Vec::new();
        while let Some(message) = self.try_message().await? {
            messages.push(message);
        }
        let (headers, mut body) = self.head.unwrap();
        let trailers = body.trailers().await?;
        let is_trailers_only = trailers.is_none();
        let trailers = trailers.unwrap_or(headers);
        Ok(RawResponse {
            http_status: self.http_status,
            code: Status::from_header_map(&trailers).unwrap().code(),
            messages,
            trailers,
            is_trailers_only,
        })
    }

    pub(crate) async fn response(self) -> RawResponse {
        self.try_response().await.unwrap()
    }

    pub(crate) async fn code(self) -> Code {
        self.response().await.code
    }
}

impl RawResponse {
    pub(crate) fn trailer(&self, name: &str) -> Option<&str> {
        self.trailers.get(name).map(|value| value.to_str().unwrap())
    }

    /// Asserts that this is a refusal for `reason`, and returns its pushback in milliseconds.
    pub(crate) fn assert_refused(&self, reason: &str) -> u64 {
        let code = if reason == "quota" { Code::ResourceExhausted } else { Code::Unavailable };
        assert_eq!(
            (self.code, self.trailer("raincheck-refused")),
            (code, Some(reason)),
            "{self:?}"
        );
        assert!(self.is_trailers_only);
        self.trailer("grpc-retry-pushback-ms").unwrap().parse().unwrap()
    }
}
