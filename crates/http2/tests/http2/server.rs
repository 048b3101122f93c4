//! The server role.

use bytes::{Buf, Bytes};
use raincheck_http2::{Config, ErrorCode, Event, OutgoingField, StreamClosed};

use crate::raw_peer::*;

#[test]
fn malformed_request_fails_alone_and_keeps_hpack_in_step() {
    let malformed: [&[(&str, &str)]; _] = [
        &[("Upper", "a")],
        &[("", "a")],
        &[("a b", "c")],
        &[("a", "b\r\nc")],
        &[("a", "b\0")],
        &[("a", " b")],
        &[(":path", "/again")],
        &[(":status", "200")],
        &[(":protocol", "websocket")],
        &[("a", "b"), (":authority", "late")],
        &[(":authority", "a"), ("host", "b")],
        &[("connection", "close")],
        &[("te", "gzip")],
        &[("content-length", "1")],
        &[("content-length", "+0")],
        &[("content-length", "1"), ("content-length", "0")],
    ];
    for fields in malformed {
        let mut server = Endpoint::new_server(Config::default());
        let request = encode_request(1, END_STREAM, &[fields, &[("x-last", "kept")]].concat());
        assert_eq!(server.receive(&request), [], "{fields:?}");
        assert_eq!(server.take_resets(), [(1, ErrorCode::PROTOCOL_ERROR)], "{fields:?}");
        assert_eq!(server.fields.byte_count(), 0);

        let request =
            encode_frame(HEADERS, END_HEADERS, 3, &[REQUEST_BLOCK, &[0x80 | 62]].concat());
        let [Event::Request { block, .. }] = server.receive(&request)[..] else {
            panic!("{fields:?}")
        };
        assert_eq!(server.fields.get(block).fields().next().unwrap().value, b"kept");
    }
}

#[test]
fn lenient_server_accepts_untrimmed_value_and_other_host() {
    let mut server = Endpoint::new_server(Config { is_strict: false, ..Config::default() });
    let request = encode_request(1, 0, &[(":authority", "a"), ("host", "b"), ("token", "Bearer ")]);
    assert!(matches!(server.receive(&request)[..], [Event::Request { .. }]));
}

#[test]
fn authority_may_be_a_socket_path() {
    let mut server = Endpoint::new_server(Config::default());
    let request = encode_request(1, 0, &[(":authority", "tmp%2Fa/b.sock")]);
    let [Event::Request { block, .. }] = server.receive(&request)[..] else { panic!() };
    assert_eq!(server.fields.get(block).authority().unwrap().value, b"tmp%2Fa/b.sock");
}

#[test]
fn stream_limit_changes_on_a_live_connection() {
    let mut server = Endpoint::new_server(Config::default());
    server.accept_request(1);
    server.connection.set_max_concurrent_streams(1);
    assert_eq!(server.take_frames()[0].payload, [0, 3, 0, 0, 0, 1]);
    let refused = [encode_request(3, 0, &[]), encode_frame(DATA, END_STREAM, 3, b"in transit")];
    assert_eq!(server.receive(&refused.concat()), []);
    assert_eq!(server.take_resets(), [(3, ErrorCode::REFUSED_STREAM)]);
    server.connection.set_max_concurrent_streams(2);
    server.accept_request(5);
}

#[test]
fn graceful_shutdown_serves_requests_in_transit() {
    let mut server = Endpoint::new_server(Config::default());
    server.connection.announce_shutdown();
    let stream_id = server.accept_request(1);
    server.connection.send_goaway(ErrorCode::NO_ERROR, b"");
    let late = [encode_request(3, 0, &[]), encode_frame(DATA, END_STREAM, 3, b"late")];
    assert_eq!(server.receive(&late.concat()), []);
    server.connection.send_goaway(ErrorCode::NO_ERROR, b"");
    let last_ids = server.take_frames().into_iter().map(|frame| (&frame.payload[..]).get_u32());
    assert_eq!(last_ids.collect::<Vec<_>>(), [u32::MAX >> 1, 1, 1]);

    let status = || [OutgoingField::indexed(":status", "200")];
    assert_eq!(server.connection.send_headers(stream_id, status(), true), Ok(()));
    assert_eq!(server.connection.send_headers(stream_id, status(), true), Err(StreamClosed));
}

#[test]
fn small_window_is_enforced_only_after_its_acknowledgement() {
    let mut server = Endpoint::new_server(Config { stream_window_bytes: 10, ..Config::default() });
    server.accept_request(1);
    server.receive(&encode_frame(DATA, 0, 1, &[0; 1000]));
    server.receive(&encode_frame(SETTINGS, ACK, 0, b""));
    server.accept_request(3);
    server.receive(&encode_frame(DATA, 0, 3, &[0; 11]));
    assert_eq!(server.take_resets(), [(3, ErrorCode::FLOW_CONTROL_ERROR)]);
}

#[test]
fn frames_decode_identically_at_every_split() {
    let input = [
        encode_frame(HEADERS, PADDED, 1, &[2, 0x83, 0, 0]),
        encode_frame(CONTINUATION, END_HEADERS, 1, &[0x86, 0x84]),
        encode_frame(DATA, PADDED, 1, b"\x03abc\0\0\0"),
        encode_frame(PING, ACK, 0, b"12345678"),
        encode_frame(DATA, PADDED | END_STREAM, 1, b"\x01de\0"),
    ]
    .concat();
    for chunk_bytes in 1..=input.len() {
        let mut server = Endpoint::new_server(Config::default());
        let mut transcript = Vec::new();
        for event in input.chunks(chunk_bytes).flat_map(|chunk| server.receive(chunk)) {
            match event {
                Event::Request { .. } => transcript.push(b'<'),
                Event::Data { data, is_end: false, .. } => transcript.extend(data),
                Event::Data { data, is_end: true, .. } => transcript.extend([data, b">"].concat()),
                Event::PingAck { payload } => transcript.extend(payload),
                other => panic!("{other:?}"),
            }
        }
        assert_eq!(transcript, b"<abc12345678de>", "{chunk_bytes}");
    }
}

#[test]
fn large_payload_is_not_copied() {
    let mut server = Endpoint::new_server(Config::default());
    let stream_id = server.accept_request(1);
    let payload = Bytes::from(vec![7; 10_000]);
    server.connection.send_data(stream_id, &mut payload.clone(), true).unwrap();
    let mut slices = [std::io::IoSlice::new(&[]); 4];
    let output = server.connection.output();
    assert_eq!(output.chunks_vectored(&mut slices), 2);
    assert_eq!(slices[1].as_ptr_range(), payload.as_ptr_range());
}
