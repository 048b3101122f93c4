//! Sends arbitrary HTTP/2 frames to a real store, and checks that the server releases every
//! resource after the client disconnects.
//!
//! The input is a list of frames: one byte each for the type, flags, stream ID and length, then the
//! payload. A HEADERS payload is text, a path followed by `name:value` lines, so that mutations
//! reach Raincheck's parsers and not only HPACK's.

use std::{convert::Infallible, env, fs, sync::LazyLock, time::Duration};

use raincheck::{Control, Server};
use raincheck_proto::store::{write::Kind, *};
use raincheck_store::{Settings, engine::Embedded};
use raincheck_wire::{frames::*, framing::frame_message};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt, DuplexStream, duplex},
    runtime::Runtime,
    sync::mpsc::{UnboundedSender, unbounded_channel},
    time::{sleep, timeout},
};
use tokio_stream::{StreamExt, wrappers::UnboundedReceiverStream};

use crate::parsers::framed_message;

/// The client disconnects after the server has sent nothing for this long.
const IDLE_TIMEOUT: Duration = Duration::from_millis(2);

struct FuzzFixture {
    runtime: Runtime,
    sockets: UnboundedSender<DuplexStream>,
    control: Control,
}

static FIXTURE: LazyLock<FuzzFixture> = LazyLock::new(|| {
    let directory =
        env::current_exe().expect("cannot find the executable's path").with_extension("data");
    let _ = fs::remove_dir_all(&directory);
    let engine = Embedded::open(&directory).expect("cannot open the data directory");
    let server = Server::builder().io_threads(1).identify_by_metadata(http::header::FROM);
    let server = raincheck_store::add_to(server, engine, Settings::default())
        .expect("cannot start the store");
    let runtime = Runtime::new().expect("cannot start the runtime");
    let control = server.control();
    let (sockets, incoming) = unbounded_channel();
    let incoming = UnboundedReceiverStream::new(incoming).map(Ok::<_, Infallible>);
    runtime.spawn(server.serve_with_incoming(incoming));
    FuzzFixture { runtime, sockets, control }
});

pub(crate) fn check_connection(input: &[u8]) {
    let FuzzFixture { runtime, sockets, control } = &*FIXTURE;
    let (mut peer, socket) = duplex(1 << 20);
    let session = async {
        peer.write_all(&encode_frames(input)).await.expect("the input exceeds the duplex buffer");
        sockets.send(socket).expect("the server has stopped");
        let mut buffer = [0; 4096];
        assert_ne!(peer.read(&mut buffer).await.ok(), Some(0), "the server sent no settings");
        while let Ok(Ok(1..)) = timeout(IDLE_TIMEOUT, peer.read(&mut buffer)).await {}
        drop(peer);
        while {
            let stats = control.stats();
            stats.connections
                + stats.in_flight
                + stats.long_lived
                + stats.queued
                + stats.buffered_bytes
                > 0
        } {
            sleep(Duration::from_millis(1)).await;
        }
    };
    let result = runtime.block_on(async { timeout(Duration::from_secs(30), session).await });
    assert!(result.is_ok(), "resources leaked: {:?}", control.stats());
}

fn encode_frames(mut input: &[u8]) -> Vec<u8> {
    let mut encoded = PREFACE.to_vec();
    while let Some((&[kind, flags, stream, length], rest)) = input.split_first_chunk() {
        let payload;
        (payload, input) = rest.split_at(rest.len().min(length.into()));
        let payload = if kind == HEADERS { encode_header_block(payload) } else { payload.to_vec() };
        append_frame(&mut encoded, kind, flags, stream.into(), &payload);
    }
    encoded
}

fn encode_header_block(text: &[u8]) -> Vec<u8> {
    let mut lines = text.split(|byte| *byte == b'\n');
    let path = (&b":path"[..], lines.next().unwrap_or_default());
    let required = [(&b":authority"[..], &b"a"[..]), path, (b"content-type", b"application/grpc")];
    let extra = lines.map(|line| {
        let mut parts = line.splitn(2, |byte| *byte == b':');
        (parts.next().unwrap_or_default(), parts.next().unwrap_or_default())
    });
    let truncate = |text: &[u8]| text[..text.len().min(MAX_LITERAL)].to_vec();
    let fields =
        required.into_iter().chain(extra).map(|(name, value)| (truncate(name), truncate(value)));
    [&POST_HTTP, &encode_literals(fields)[..]].concat()
}

pub(crate) fn examples() -> Vec<Vec<u8>> {
    let frame = |kind, flags, stream, payload: &[u8]| {
        [&[kind, flags, stream, payload.len() as u8], payload].concat()
    };
    let call = |stream, header_text: &str, body: Vec<u8>| {
        let header_text = if header_text.starts_with('/') {
            header_text.into()
        } else {
            format!("/raincheck.store.v1.StoreService/{header_text}")
        };
        let (first, rest) = body.split_at(3);
        [
            frame(HEADERS, END_HEADERS, stream, header_text.as_bytes()),
            frame(DATA, 0, stream, first),
            frame(DATA, END_STREAM, stream, rest),
        ]
        .concat()
    };
    let put =
        PutRequest { key: "a".into(), value: " 12\n".into(), ttl_millis: 9, if_revision: None };
    let increment = IncrementRequest { key: "a".into(), delta: -1, ttl_millis: 0 };
    let writes = [Kind::Put(put.clone()), Kind::Increment(increment.clone())];
    let commit = CommitRequest { writes: writes.map(|kind| Write { kind: Some(kind) }).into() };
    let list = ListRequest { page_size: 1, page_token: "a".into(), ..ListRequest::default() };
    let wait = WaitRequest { key: "b".into(), max_wait_millis: 9, ..WaitRequest::default() };
    let traced_get = "Get\ntraceparent:00-0af7651916cd43dd8448eb211c80319c-b7ad6b7169203331-01";
    let reflection_path = "/grpc.reflection.v1.ServerReflection/ServerReflectionInfo";
    vec![
        [
            call(1, "Put\nidempotency-key:k\ngrpc-timeout:1S", framed_message(&put)),
            call(3, traced_get, frame_message(b"\n\x01a", false)),
        ]
        .concat(),
        call(1, "Increment\ngrpc-previous-rpc-attempts:1\nfrom:a, b", framed_message(&increment)),
        call(1, "Commit\nidempotency-key:c\ngrpc-encoding:gzip", framed_message(&commit)),
        [call(1, "List", framed_message(&list)), call(3, "Export", frame_message(b"", false))]
            .concat(),
        [call(1, "Wait", framed_message(&wait)), frame(RST_STREAM, 0, 1, CANCEL)].concat(),
        [
            call(1, reflection_path, frame_message(b"\x3a\0", false).repeat(2)),
            call(3, "/grpc.health.v1.Health/Watch", frame_message(b"", false)),
        ]
        .concat(),
    ]
}
