//! A raw HTTP/2 server, for responses that no gRPC library would send.

use std::sync::{
    Arc,
    atomic::{AtomicU64, Ordering},
};

use bytes::Bytes;
use h2::{RecvStream, server::SendResponse};
use http::{HeaderMap, Request, Response};

use super::Server;

pub(crate) const EMPTY_MESSAGE: &[u8] = &[0; 5];

#[derive(Clone, Copy, Default)]
pub(crate) struct Limits {
    pub(crate) streams: Option<u32>,
    /// The server sends GOAWAY on a connection after this many calls.
    pub(crate) calls: Option<u64>,
}

pub(crate) struct Call {
    /// The number of earlier calls.
    pub(crate) index: u64,
    /// The client port of the call's connection.
    pub(crate) connection: u16,
    pub(crate) request: Request<RecvStream>,
    pub(crate) responder: SendResponse<Bytes>,
}

impl Call {
    /// Responds with `body`, and with an OK status if `has_status`.
    pub(crate) fn respond(mut self, body: &[u8], has_status: bool) {
        let mut response = Response::new(());
        *response.headers_mut() = build_header_map(&[("content-type", "application/grpc")]);
        let Ok(mut stream) = self.responder.send_response(response, false) else { return };
        let _ = stream.send_data(Bytes::copy_from_slice(body), !has_status);
        let _ = stream.send_trailers(build_header_map(&[("grpc-status", "0")]));
    }

    pub(crate) fn respond_ok(self) {
        self.respond(EMPTY_MESSAGE, true);
    }

    /// Responds with headers only.
    pub(crate) fn respond_with_headers(mut self, status: u16, headers: &[(&str, &str)]) {
        let mut response = Response::builder().status(status).body(()).unwrap();
        *response.headers_mut() = build_header_map(headers);
        let _ = self.responder.send_response(response, true);
    }
}

pub(crate) fn build_header_map(headers: &[(&str, &str)]) -> HeaderMap {
    headers.iter().map(|(name, value)| (name.parse().unwrap(), value.parse().unwrap())).collect()
}

/// Starts a server that passes each call to `handler`. Returns it with its call counter.
pub(crate) fn start<F: Future<Output = ()> + Send + 'static>(
    limits: Limits,
    handler: impl Fn(Call) -> F + Clone + Send + 'static,
) -> (Server, Arc<AtomicU64>) {
    start_at("127.0.0.1:0", limits, handler)
}

pub(crate) fn start_at<F: Future<Output = ()> + Send + 'static>(
    address: &str,
    limits: Limits,
    handler: impl Fn(Call) -> F + Clone + Send + 'static,
) -> (Server, Arc<AtomicU64>) {
    let calls = Arc::new(AtomicU64::new(0));
    let counter = calls.clone();
    let server = Server::start_at(address, async move |listener| {
        while let Ok((socket, peer)) = listener.accept().await {
            let handler = handler.clone();
            let counter = counter.clone();
            socket.set_nodelay(true).unwrap();
            tokio::spawn(async move {
                let mut builder = h2::server::Builder::new();
                builder.max_concurrent_streams(limits.streams.unwrap_or(100_000));
                builder
                    .max_pending_accept_reset_streams(100_000)
                    .initial_connection_window_size(1 << 24);
                let Ok(mut connection) = builder.handshake(socket).await else { return };
                let mut accepted = 0;
                while let Some(Ok((request, responder))) = connection.accept().await {
                    tokio::spawn(handler(Call {
                        index: counter.fetch_add(1, Ordering::SeqCst),
                        connection: peer.port(),
                        request,
                        responder,
                    }));
                    accepted += 1;
                    if limits.calls == Some(accepted) {
                        connection.graceful_shutdown();
                    }
                }
            });
        }
    });
    (server, calls)
}

/// Never responds.
pub(crate) async fn hang(call: Call) {
    let _pending_call = call;
    std::future::pending().await
}
