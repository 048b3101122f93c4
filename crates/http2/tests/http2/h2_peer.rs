//! Each role against the `h2` crate, with seeded random windows, byte splits, resets and settings.

use std::{collections::HashMap, future::poll_fn, time::Duration};

use bytes::{Buf, Bytes};
use fastrand::Rng;
use futures_util::future::join_all;
use h2::{Reason, RecvStream};
use http::{Request, Response};
use raincheck_http2::{
    Config, Connection, ErrorCode, Event, FieldBuffer, OutgoingField, ResetCause, StreamId,
};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt, DuplexStream, ReadHalf, WriteHalf, duplex, split},
    task::yield_now,
    time::timeout,
};

use crate::echo::EchoService;

const SEED_COUNT: u64 = 30;

const CALL_COUNT: usize = 16;

/// The clock is paused, so this elapses only in a deadlock.
const TEST_TIMEOUT: Duration = Duration::from_secs(120);

/// What a client sends, and so what it expects back.
#[derive(Clone)]
struct Call {
    body: Bytes,
    field_value: String,
    is_cancelled: bool,
}

fn generate_calls(random: &mut Rng) -> Vec<Call> {
    let generate_call = |_| {
        let mut body = vec![0; choose(random, &[0, 1, 100, 20_000, 70_000])];
        random.fill(&mut body);
        // The longest needs CONTINUATION frames, and the others recur, so they are indexed.
        let field_value = choose(random, &["a", "Q~"]).repeat(choose(random, &[0, 3, 600, 12_000]));
        Call { body: body.into(), field_value, is_cancelled: random.u8(..5) == 0 }
    };
    (0..CALL_COUNT).map(generate_call).collect()
}

fn choose<T: Copy>(random: &mut Rng, options: &[T]) -> T {
    options[random.usize(..options.len())]
}

fn choose_window(random: &mut Rng) -> u32 {
    choose(random, &[300, 5000, 65_535, 1 << 20])
}

fn generate_config(random: &mut Rng) -> Config {
    Config {
        max_concurrent_streams: None,
        stream_window_bytes: choose_window(random),
        connection_window_bytes: choose(random, &[65_535, 1 << 20]),
        max_frame_bytes: choose(random, &[16_384, 50_000]),
        max_header_list_bytes: 64 << 10,
        is_strict: true,
    }
}

/// This crate's side of an in-memory socket.
struct Socket {
    reader: ReadHalf<DuplexStream>,
    writer: WriteHalf<DuplexStream>,
    random: Rng,
}

impl Socket {
    fn new_pair(random: &mut Rng) -> (Self, DuplexStream) {
        let (local, remote) = duplex(choose(random, &[200, 5000, 1 << 20]));
        let (reader, writer) = split(local);
        (Self { reader, writer, random: random.fork() }, remote)
    }

    /// Writes output until input arrives. Returns `None` when the peer has closed the socket.
    async fn exchange(&mut self, connection: &mut Connection) -> Option<Vec<u8>> {
        let mut input = vec![0; choose(&mut self.random, &[1, 9, 10, 500, 40_000])];
        loop {
            let can_receive = connection.can_receive();
            let output = connection.output_mut();
            tokio::select! {
                biased;
                written = self.writer.write_buf(output), if output.has_remaining() => { written.ok()?; }
                read = self.reader.read(&mut input), if can_receive => {
                    input.truncate(read.ok().filter(|byte_count| *byte_count > 0)?);
                    return Some(input);
                }
            }
        }
    }
}

async fn read_body(stream: &mut RecvStream) -> Result<Vec<u8>, h2::Error> {
    let mut body = Vec::new();
    while let Some(data) = stream.data().await.transpose()? {
        stream.flow_control().release_capacity(data.len())?;
        body.extend(data);
    }
    Ok(body)
}

async fn call_with_h2(sender: h2::client::SendRequest<Bytes>, call: Call, delay_polls: u8) {
    let request = Request::post("http://test/path").header("x-field", &call.field_value);
    let mut sender = sender.ready().await.unwrap();
    let (response, mut upload) = sender.send_request(request.body(()).unwrap(), false).unwrap();
    upload.send_data(call.body.clone(), !call.is_cancelled).unwrap();
    // Before the response, h2 can queue a reset behind data that flow control has blocked.
    let mut download = response.await.unwrap().into_body();
    if call.is_cancelled {
        for _ in 0..delay_polls {
            yield_now().await;
        }
        return upload.send_reset(Reason::CANCEL);
    }
    assert!(read_body(&mut download).await.unwrap() == [b"echo:", &call.body[..]].concat());
    assert_eq!(download.trailers().await.unwrap().unwrap()["x-field"], call.field_value);
}

async fn check_server(random: &mut Rng) {
    let (mut socket, remote) = Socket::new_pair(random);
    let mut service = EchoService::new(generate_config(random));
    let server = tokio::spawn(async move {
        while let Some(input) = socket.exchange(&mut service.connection).await {
            service.receive(&input).unwrap();
        }
    });
    let mut builder = h2::client::Builder::new();
    // The echo of a read of one byte is a DATA frame of one byte.
    builder.data_frame_budget(usize::MAX);
    builder.initial_window_size(choose(random, &[65_535, 1 << 20]));
    builder.header_table_size(choose(random, &[0, 200, 4096, 65_536]));
    let (sender, mut connection) = builder.handshake(remote).await.unwrap();
    let next_window_bytes = choose_window(random);
    let mut polls_until_change = random.u8(..50);
    let mut has_changed = false;
    let client = tokio::spawn(poll_fn(move |context| {
        polls_until_change = polls_until_change.saturating_sub(1);
        // It fails while earlier SETTINGS are unacknowledged.
        if polls_until_change == 0 && !has_changed {
            has_changed = connection.set_initial_window_size(next_window_bytes).is_ok();
        }
        std::pin::Pin::new(&mut connection).poll(context)
    }));
    let calls = generate_calls(random).into_iter();
    join_all(calls.map(|call| call_with_h2(sender.clone(), call, random.u8(..20)))).await;
    drop(sender);
    client.await.unwrap().unwrap();
    server.await.unwrap();
}

#[tokio::test(start_paused = true)]
async fn server_serves_an_h2_client() {
    for seed in 0..SEED_COUNT {
        println!("seed {seed}");
        timeout(TEST_TIMEOUT, check_server(&mut Rng::with_seed(seed))).await.unwrap();
    }
}

/// Echoes the body and the headers, or resets the stream if the path says so.
async fn respond_with_h2(
    request: Request<RecvStream>,
    mut responder: h2::server::SendResponse<Bytes>,
) -> Result<(), h2::Error> {
    let (head, mut upload) = request.into_parts();
    if head.uri.path() == "/reset" {
        responder.send_reset(Reason::ENHANCE_YOUR_CALM);
        return Ok(());
    }
    let mut download = responder.send_response(Response::new(()), false)?;
    download.send_data(read_body(&mut upload).await?.into(), false)?;
    download.send_trailers(head.headers)
}

struct PendingCall {
    call: Call,
    unsent: Bytes,
    received: Vec<u8>,
}

struct Client {
    connection: Connection,
    pending: HashMap<StreamId, PendingCall>,
}

impl Client {
    fn start_call(&mut self, call: Call, is_reset_by_server: bool) {
        let path = if is_reset_by_server { "/reset" } else { "/" };
        let fields = [
            (":method", "POST"),
            (":scheme", "http"),
            (":authority", "test"),
            (":path", path),
            ("x-field", &call.field_value),
        ];
        let fields = fields.map(|(name, value)| OutgoingField::indexed(name, value));
        let stream_id =
            self.connection.open_stream(fields, false, is_reset_by_server.into()).unwrap();
        self.pending.insert(
            stream_id,
            PendingCall { unsent: call.body.clone(), call, received: Vec::new() },
        );
        self.send_body(stream_id);
    }

    fn send_body(&mut self, stream_id: StreamId) {
        let unsent = &mut self.pending.get_mut(&stream_id).unwrap().unsent;
        self.connection.send_data(stream_id, unsent, true).unwrap();
    }

    fn handle_event(&mut self, event: Event<'_>, fields: &FieldBuffer) {
        match event {
            Event::Response { stream_id, status: 200, is_end: false, .. } => {
                if self.pending[&stream_id].call.is_cancelled {
                    self.connection.reset_stream(stream_id, ErrorCode::CANCEL);
                    self.pending.remove(&stream_id);
                }
            }
            Event::Data { stream_id, data, is_end: false, .. } => {
                self.pending.get_mut(&stream_id).unwrap().received.extend(data);
                self.connection.release_capacity(stream_id, data.len());
            }
            Event::Trailers { stream_id, block, .. } => {
                let PendingCall { call, received, .. } = self.pending.remove(&stream_id).unwrap();
                assert!(received == call.body);
                let values: Vec<_> = fields.get(block).fields().map(|field| field.value).collect();
                assert!(values == [call.field_value.as_bytes()]);
            }
            Event::Reset {
                stream_id,
                token: 1,
                cause: ResetCause::Peer(ErrorCode::ENHANCE_YOUR_CALM),
            } => {
                self.pending.remove(&stream_id).unwrap();
            }
            Event::Settings => {}
            other => panic!("unexpected {other:?}"),
        }
    }
}

async fn check_client(random: &mut Rng) {
    let (mut socket, remote) = Socket::new_pair(random);
    let mut builder = h2::server::Builder::new();
    builder.initial_window_size(choose_window(random));
    builder.header_table_size(choose(random, &[0, 200, 4096]));
    builder.max_frame_size(choose(random, &[16_384, 50_000]));
    let next_window_bytes = choose_window(random);
    let server = tokio::spawn(async move {
        let mut connection = builder.handshake(remote).await.unwrap();
        while let Some(Ok((request, responder))) = connection.accept().await {
            tokio::spawn(respond_with_h2(request, responder));
            // It fails while earlier SETTINGS are unacknowledged.
            let _ = connection.set_initial_window_size(next_window_bytes);
        }
    });
    let connection = Connection::new_client(generate_config(random)).unwrap();
    let mut client = Client { connection, pending: HashMap::new() };
    let mut calls = generate_calls(random);
    let mut fields = FieldBuffer::default();
    while !calls.is_empty() || !client.pending.is_empty() {
        while client.pending.len() < 6
            && let Some(call) = calls.pop()
        {
            client.start_call(call, random.u8(..6) == 0);
        }
        let input = socket.exchange(&mut client.connection).await.expect("the server has failed");
        let mut input = &input[..];
        while let Some(event) = client.connection.receive(&mut input, &mut fields).unwrap() {
            client.handle_event(event, &fields);
        }
        while let Some((stream_id, _)) = client.connection.poll_writable() {
            client.send_body(stream_id);
        }
    }
    assert_eq!(client.connection.stream_count(), 0);
    drop(socket);
    server.await.unwrap();
}

#[tokio::test(start_paused = true)]
async fn client_calls_an_h2_server() {
    for seed in 0..SEED_COUNT {
        println!("seed {seed}");
        timeout(TEST_TIMEOUT, check_client(&mut Rng::with_seed(seed))).await.unwrap();
    }
}
