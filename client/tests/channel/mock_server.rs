//! An HTTP/2 server that handles each attempt with the next of a test's actions.

use std::{
    future::poll_fn,
    net::SocketAddr,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::SeqCst},
    },
    time::Duration,
};

use bytes::Bytes;
use h2::{Reason, RecvStream, server::SendResponse};
use http::{HeaderMap, Request, Response};
use parking_lot::Mutex;
use raincheck_client::{Channel, RetryPolicy};
use raincheck_proto::lab::{EchoRequest, lab_service_client::LabServiceClient};
use raincheck_wire::{framing::encode_prefix, refusal::HopId};
use tokio::{
    net::{TcpListener, TcpSocket, TcpStream},
    sync::watch,
    task::{JoinHandle, JoinSet},
    time::{Instant, sleep, timeout},
};
use tonic::{Code, Status};

const TEST_TIMEOUT: Duration = Duration::from_secs(60);

#[derive(Clone, Copy, Debug)]
pub(crate) enum MockAction {
    /// Echoes the request's bytes as they arrive, then sends `OK`.
    Echo,
    /// Echoes once the test sets `may_respond`.
    EchoWhenReleased,
    /// Sends this encoded message and `OK`, after a delay.
    RespondAfter(Duration, &'static [u8]),
    /// Reads this many bytes of the request, then fails with a Trailers-Only response.
    FailAfter(usize, Code),
    /// Fails with a Trailers-Only response that has these extra headers.
    Fail(Code, &'static [(&'static str, &'static str)]),
    /// Refuses with this reason, and with the proof for the request's hop.
    Refuse(&'static str),
    /// Sends response headers, and then fails.
    FailAfterHeaders(Code),
    Reset(Reason),
    Http(u16),
    /// Sends nothing, or only headers, until the client cancels.
    Stall {
        sends_headers: bool,
    },
    /// Drops the connection.
    Disconnect,
}

pub(crate) const UNAVAILABLE: MockAction = MockAction::Fail(Code::Unavailable, &[]);
pub(crate) const STALL: MockAction = MockAction::Stall { sends_headers: false };
pub(crate) const REFUSE: MockAction = MockAction::Refuse("queue-full");

#[derive(Default)]
pub(crate) struct MockState {
    pub(crate) attempts: Mutex<Vec<(Instant, HeaderMap)>>,
    pub(crate) connection_count: AtomicUsize,
    pub(crate) cancelled_count: AtomicUsize,
    pub(crate) may_respond: watch::Sender<bool>,
    /// Each change sends GOAWAY on every connection.
    pub(crate) goaway_trigger: watch::Sender<()>,
}

/// A loopback port that stays reserved while nothing listens on it.
pub(crate) struct ReservedPort(TcpSocket);

impl ReservedPort {
    pub(crate) fn new() -> Self {
        Self(bind(([127, 0, 0, 1], 0).into()))
    }

    pub(crate) fn address(&self) -> SocketAddr {
        self.0.local_addr().unwrap()
    }

    pub(crate) fn listen(&self) -> TcpListener {
        bind(self.address()).listen(128).unwrap()
    }
}

fn bind(address: SocketAddr) -> TcpSocket {
    let socket = TcpSocket::new_v4().unwrap();
    socket.set_reuseport(true).unwrap();
    socket.bind(address).unwrap();
    socket
}

/// Dropping it closes its port and its connections.
pub(crate) struct MockServer {
    pub(crate) address: SocketAddr,
    pub(crate) state: Arc<MockState>,
    task: JoinHandle<()>,
}

impl MockServer {
    /// Performs one of `actions` for each attempt, and repeats the last one.
    pub(crate) fn start(actions: &[MockAction]) -> Self {
        Self::start_on(&ReservedPort::new(), 1000, actions)
    }

    pub(crate) fn start_on(port: &ReservedPort, max_streams: u32, actions: &[MockAction]) -> Self {
        let listener = port.listen();
        let state = Arc::<MockState>::default();
        let actions = Arc::from(actions);
        let task_state = state.clone();
        let task = tokio::spawn(async move {
            let mut connections = JoinSet::new();
            while let Ok((socket, _)) = listener.accept().await {
                connections.spawn(serve_connection(
                    socket,
                    max_streams,
                    Arc::clone(&actions),
                    task_state.clone(),
                ));
            }
        });
        Self { address: port.address(), state, task }
    }

    pub(crate) fn target(&self) -> String {
        self.address.to_string()
    }

    pub(crate) fn attempt_count(&self) -> usize {
        self.state.attempts.lock().len()
    }

    /// The value of the header `name` in each attempt, or "" if it was absent.
    pub(crate) fn header_values(&self, name: &str) -> Vec<String> {
        let read_value = |headers: &HeaderMap| {
            headers.get(name).map_or("", |value| value.to_str().unwrap()).into()
        };
        self.state.attempts.lock().iter().map(|(_, headers)| read_value(headers)).collect()
    }
}

impl Drop for MockServer {
    fn drop(&mut self) {
        self.task.abort();
    }
}

async fn serve_connection(
    socket: TcpStream,
    max_streams: u32,
    actions: Arc<[MockAction]>,
    state: Arc<MockState>,
) {
    socket.set_nodelay(true).unwrap();
    state.connection_count.fetch_add(1, SeqCst);
    let mut goaway_trigger = state.goaway_trigger.subscribe();
    let handshake = h2::server::Builder::new()
        .initial_connection_window_size(1 << 24)
        .max_concurrent_streams(max_streams)
        .handshake(socket);
    let Ok(mut connection) = handshake.await else { return };
    loop {
        let (request, respond) = tokio::select! {
            biased;
            _ = goaway_trigger.changed() => {
                connection.graceful_shutdown();
                continue;
            }
            accepted = connection.accept() => match accepted {
                Some(Ok(accepted)) => accepted,
                _ => return,
            },
        };
        let mut attempts = state.attempts.lock();
        let action = actions[attempts.len().min(actions.len() - 1)];
        attempts.push((Instant::now(), request.headers().clone()));
        if matches!(action, MockAction::Disconnect) {
            return;
        }
        tokio::spawn(perform_action(action, request, respond, state.clone()));
    }
}

async fn perform_action(
    action: MockAction,
    request: Request<RecvStream>,
    mut respond: SendResponse<Bytes>,
    state: Arc<MockState>,
) -> Result<(), h2::Error> {
    let hop_id = HopId::from_user_agent(request.headers()["user-agent"].as_bytes());
    let mut body = request.into_body();
    let build_head = || Response::builder().header("content-type", "application/grpc");
    let build_trailers =
        |code: Code| HeaderMap::from_iter([(Status::GRPC_STATUS, (code as i32).into())]);
    let build_trailers_only = |code: Code, extra_headers: &[(&str, &str)]| {
        let head = build_head().header("grpc-status", code as i32);
        extra_headers
            .iter()
            .fold(head, |head, (name, value)| head.header(*name, *value))
            .body(())
            .unwrap()
    };
    match action {
        MockAction::Echo | MockAction::EchoWhenReleased => {
            if matches!(action, MockAction::EchoWhenReleased) {
                state.may_respond.subscribe().wait_for(|may_respond| *may_respond).await.unwrap();
            }
            let mut stream = respond.send_response(build_head().body(()).unwrap(), false)?;
            while let Some(chunk) = body.data().await.transpose()? {
                body.flow_control().release_capacity(chunk.len())?;
                stream.send_data(chunk, false)?;
            }
            stream.send_trailers(build_trailers(Code::Ok))?;
        }
        MockAction::RespondAfter(delay, message) => {
            sleep(delay).await;
            let mut stream = respond.send_response(build_head().body(()).unwrap(), false)?;
            let prefix = encode_prefix(message.len() as u32, false);
            stream.send_data([&prefix, message].concat().into(), false)?;
            stream.send_trailers(build_trailers(Code::Ok))?;
        }
        MockAction::FailAfter(mut bytes, code) => {
            while bytes > 0 {
                let chunk = body.data().await.unwrap()?;
                body.flow_control().release_capacity(chunk.len())?;
                bytes = bytes.saturating_sub(chunk.len());
            }
            respond.send_response(build_trailers_only(code, &[]), true)?;
        }
        MockAction::Fail(code, extra_headers) => {
            drop(respond.send_response(build_trailers_only(code, extra_headers), true)?)
        }
        MockAction::Refuse(reason) => {
            let refusal = [("raincheck-refused", reason), ("grpc-retry-pushback-ms", "1")];
            let mut response = build_trailers_only(Code::Unavailable, &refusal);
            hop_id.unwrap().add_proof(response.headers_mut());
            respond.send_response(response, true)?;
        }
        MockAction::FailAfterHeaders(code) => {
            respond
                .send_response(build_head().body(()).unwrap(), false)?
                .send_trailers(build_trailers(code))?;
        }
        MockAction::Reset(reason) => respond.send_reset(reason),
        MockAction::Http(status) => {
            respond.send_response(Response::builder().status(status).body(()).unwrap(), true)?;
        }
        MockAction::Stall { sends_headers } => {
            if sends_headers {
                let mut stream = respond.send_response(build_head().body(()).unwrap(), false)?;
                poll_fn(|cx| stream.poll_reset(cx)).await?;
            } else {
                poll_fn(|cx| respond.poll_reset(cx)).await?;
            }
            state.cancelled_count.fetch_add(1, SeqCst);
        }
        MockAction::Disconnect => unreachable!("serve_connection handles Disconnect"),
    }
    Ok(())
}

pub(crate) async fn call_echo(channel: &Channel) -> Result<(), Status> {
    call_echo_with_timeout(channel, Duration::from_secs(30)).await
}

pub(crate) async fn call_echo_with_timeout(
    channel: &Channel,
    call_timeout: Duration,
) -> Result<(), Status> {
    let mut request = tonic::Request::new(EchoRequest { body: "hello".into() });
    request.set_timeout(call_timeout);
    let response = LabServiceClient::new(channel.clone()).echo(request).await?;
    assert_eq!(response.get_ref().body, "hello");
    Ok(())
}

pub(crate) fn fast_retry_policy() -> RetryPolicy {
    RetryPolicy { initial_backoff: Duration::from_millis(1), ..RetryPolicy::default() }
}

pub(crate) fn join_targets(servers: &[&MockServer]) -> String {
    servers.iter().map(|server| server.target()).collect::<Vec<_>>().join(",")
}

/// Polls `condition` until it is true. Panics after [`TEST_TIMEOUT`].
pub(crate) async fn wait_until(mut condition: impl AsyncFnMut() -> bool) {
    let poll = async {
        while !condition().await {
            sleep(Duration::from_millis(2)).await;
        }
    };
    with_timeout(poll).await;
}

/// Panics if `future` does not complete within [`TEST_TIMEOUT`].
pub(crate) async fn with_timeout<T>(future: impl Future<Output = T>) -> T {
    timeout(TEST_TIMEOUT, future).await.expect("the operation timed out")
}
