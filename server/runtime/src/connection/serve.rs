//! The life of a connection: handshake, event loop and lingering close.

use std::{
    io, mem,
    sync::Arc,
    task::{Context, Poll, Waker},
    time::Duration,
};

use futures_util::{FutureExt, future::BoxFuture};
use raincheck_http2::{CLIENT_PREFACE, Config, FieldBuffer};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    time::{sleep, timeout},
};
use tonic::transport::server::Connected;
use tower::BoxError;

use super::{
    context::{CONNECTION_LOG_TARGET, ConnectionContext},
    event_loop::{EventLoop, Step},
    events::ConnectionEvents,
    http1::Http1Loop,
    lifecycle::DRAIN_PEER_TIMEOUT,
    socket::{self, Io, Socket, linger},
    thread_state::ThreadState,
};
use crate::{config::TransportConfig, telemetry::ThreadMetrics, types::ServerPhase};

const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(10);

pub(super) struct Connection {
    stage: Stage,
    events: Arc<ConnectionEvents>,
    waker: Waker,
    _guards: Box<dyn Send>,
}

enum Stage {
    Handshake(BoxFuture<'static, Result<Stage, BoxError>>),
    Http2(Box<EventLoop>),
    Http1(Box<Http1Loop>),
    Lingering(BoxFuture<'static, ()>),
    Closed,
}

impl Connection {
    /// `guards` are dropped after the socket.
    pub(super) fn new(
        socket: impl Io + Connected,
        events: Arc<ConnectionEvents>,
        context: Arc<ConnectionContext>,
        metrics: Arc<ThreadMetrics>,
        guards: Box<dyn Send>,
    ) -> Self {
        tracing::debug!(target: CONNECTION_LOG_TARGET, peer = events.info.peer, "connected");
        let waker = Waker::from(events.clone());
        let handshake_events = events.clone();
        let handshake = async move {
            let tls_timeout = context.tls.get().and_then(|tls| tls.handshake_timeout);
            let handshake = complete_handshake(socket, handshake_events, &context, metrics);
            tokio::select! {
                biased;
                opened = timeout(tls_timeout.unwrap_or(HANDSHAKE_TIMEOUT), handshake) => opened?,
                () = wait_for_drain(&context) => Err("the server is shutting down".into()),
            }
        };
        Self { stage: Stage::Handshake(handshake.boxed()), events, waker, _guards: guards }
    }

    pub(super) fn key(&self) -> usize {
        self.events.key
    }

    pub(super) fn poll(&mut self, thread: &mut ThreadState) -> Step {
        let cx = &mut Context::from_waker(&self.waker);
        loop {
            if !matches!(self.stage, Stage::Http2(_) | Stage::Http1(_))
                && self.events.take_events(&mut Vec::new()).is_err()
            {
                return Step::Close;
            }
            let step = match &mut self.stage {
                Stage::Handshake(handshake) => match handshake.poll_unpin(cx) {
                    Poll::Pending => return Step::Wait,
                    Poll::Ready(Ok(stage)) => {
                        self.stage = stage;
                        continue;
                    }
                    Poll::Ready(Err(error)) => {
                        let peer = &self.events.info.peer;
                        tracing::debug!(target: CONNECTION_LOG_TARGET, peer, %error, "no handshake");
                        return Step::Close;
                    }
                },
                Stage::Http2(event_loop) => event_loop.poll(thread, cx),
                Stage::Http1(event_loop) => event_loop.poll(thread, cx),
                Stage::Lingering(lingering) => {
                    return if lingering.poll_unpin(cx).is_ready() {
                        Step::Close
                    } else {
                        Step::Wait
                    };
                }
                Stage::Closed => return Step::Close,
            };
            if !matches!(step, Step::Close) {
                return step;
            }
            thread.incoming.clear();
            self.stage = mem::replace(&mut self.stage, Stage::Closed).into_lingering();
        }
    }
}

impl Stage {
    fn into_lingering(self) -> Self {
        let lingering = match self {
            Self::Http2(event_loop) => event_loop
                .into_lingering()
                .map(|(socket, deadline)| linger(socket, deadline).boxed()),
            Self::Http1(event_loop) => event_loop.into_lingering(),
            _ => None,
        };
        lingering.map_or(Self::Closed, Self::Lingering)
    }
}

impl Drop for Connection {
    fn drop(&mut self) {
        // Calls are cancelled and the socket is closed before the connection stops being counted.
        self.stage = Stage::Closed;
        self.events.record_close();
        let info = &self.events.info;
        tracing::debug!(target: CONNECTION_LOG_TARGET, peer = info.peer, age = ?info.opened_at.elapsed(), "disconnected");
    }
}

async fn complete_handshake(
    socket: impl Io + Connected,
    events: Arc<ConnectionEvents>,
    context: &Arc<ConnectionContext>,
    metrics: Arc<ThreadMetrics>,
) -> Result<Stage, BoxError> {
    let (mut socket, peer) = socket::open(socket, context).await?;
    let mut preface = Vec::with_capacity(CLIENT_PREFACE.len());
    // The server's own preface must wait until the client is known to expect it.
    if context.transport.accepts_http1 && !read_preface(&mut socket, &mut preface).await? {
        let event_loop =
            Http1Loop::new(preface.into(), socket, peer, events, context.clone(), metrics);
        return Ok(Stage::Http1(Box::new(event_loop)));
    }
    let mut http2 = raincheck_http2::Connection::new_server(to_http2_config(&context.transport))?;
    socket.write_all_buf(http2.output_mut()).await?;
    socket.flush().await?;
    read_preface(&mut socket, &mut preface).await?;
    http2.receive(&mut &preface[..], &mut FieldBuffer::default())?;
    Ok(Stage::Http2(Box::new(EventLoop::new(
        http2,
        socket,
        peer,
        events,
        context.clone(),
        metrics,
    ))))
}

/// Appends to `received` until it is HTTP/2's preface or differs from it. Returns whether it is.
async fn read_preface(socket: &mut Socket, received: &mut Vec<u8>) -> io::Result<bool> {
    while let Some(missing @ [_, ..]) = CLIENT_PREFACE.strip_prefix(&received[..]) {
        if socket.take(missing.len() as u64).read_buf(received).await? == 0 {
            return Err(io::ErrorKind::UnexpectedEof.into());
        }
    }
    Ok(received == CLIENT_PREFACE)
}

fn to_http2_config(transport: &TransportConfig) -> Config {
    Config {
        max_concurrent_streams: transport.max_streams,
        stream_window_bytes: transport.stream_window,
        // HTTP/2 cannot shrink the connection's window below its initial size.
        connection_window_bytes: transport.connection_window.max(65_535),
        max_frame_bytes: transport.max_frame_size,
        max_header_list_bytes: transport.max_header_list_size,
        // tonic accepts such requests, and gRPC clients pass metadata values on untrimmed.
        is_strict: false,
    }
}

/// Completes when the server has been draining for as long as a peer may take to connect.
async fn wait_for_drain(context: &ConnectionContext) {
    context.wait_for_phase(|phase| phase != ServerPhase::Serving).await;
    sleep(DRAIN_PEER_TIMEOUT).await;
}
