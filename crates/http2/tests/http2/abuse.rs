//! Abusive peers cost bounded memory, and unusual but valid ones keep their connection.

use bytes::Buf;
use raincheck_http2::{Config, ErrorCode, Event};

use crate::raw_peer::*;

/// The size of a connection's debug output, which lists every element that it stores.
fn measure_state(server: &mut Endpoint) -> usize {
    server.discard_output();
    server.connection.release_memory();
    format!("{:?}", server.connection).len()
}

#[test]
fn resets_from_either_side_leave_no_state_and_close_nothing() {
    let mut server = Endpoint::new_server(Config::default());
    server.accept_request(1);
    let initial_size = measure_state(&mut server);
    for index in 1..=30_000 {
        let id = index * 2 + 1;
        let stream_id = server.accept_request(id);
        server.receive(&encode_window_update(id, 1));
        match index % 3 {
            0 => server.connection.reset_stream(stream_id, ErrorCode::CANCEL),
            1 => _ = server.receive(&encode_frame(RST_STREAM, 0, id, &[0, 0, 0, 8])),
            _ => _ = server.receive(&encode_window_update(id, 0)),
        }
    }
    assert!(measure_state(&mut server) < initial_size + 100);
    let data = encode_frame(DATA, END_STREAM, 1, b"unrelated");
    assert!(matches!(server.receive(&data)[..], [Event::Data { data: b"unrelated", .. }]));
}

#[test]
fn endless_continuation_closes_the_connection() {
    for fragment in [&[][..], &[0x82; 16_000]] {
        let mut server = Endpoint::new_server(Config::default());
        server.receive(&encode_frame(HEADERS, 0, 1, b""));
        let continuation = encode_frame(CONTINUATION, 0, 1, fragment);
        let flood = continuation.repeat((300 << 10) / continuation.len());
        assert_eq!(server.try_receive(&flood).unwrap_err().code, ErrorCode::ENHANCE_YOUR_CALM);
        assert_eq!(server.take_frames().last().unwrap().frame_type, GOAWAY);
    }
}

#[test]
fn repeated_index_or_cookie_crumbs_get_431() {
    let large_field = encode_fields(&[("a", &"v".repeat(126))]);
    let empty_cookie_index = 0x80 | 32;
    for repeated_index in [0x80 | 62, empty_cookie_index] {
        let mut server = Endpoint::new_server(Config::default());
        let block = [REQUEST_BLOCK, &large_field, &[repeated_index; 16_000]].concat();
        assert_eq!(server.receive(&encode_frame(HEADERS, END_HEADERS, 1, &block)), []);
        assert_eq!(server.fields.byte_count(), 0);
        let frames = server.take_frames();
        assert!(frames[0].payload.ends_with(b"431") && frames[1].frame_type == RST_STREAM);
        server.accept_request(3);
    }
}

#[test]
fn repeated_copies_of_a_long_name_close_the_connection() {
    let mut server = Endpoint::new_server(Config::default());
    let long_name = [&[0x40, 0x7f, 0x81, 0x1e][..], &[b'n'; 3968], &[0]].concat();
    let block = [long_name, [0x40 | 62, 0].repeat(20)].concat();
    let error = server.try_receive(&encode_frame(HEADERS, END_HEADERS, 1, &block)).unwrap_err();
    assert_eq!(error.code, ErrorCode::ENHANCE_YOUR_CALM);
}

#[test]
fn unread_replies_stop_reading_until_they_are_written() {
    let floods: [fn(u32) -> Vec<u8>; _] = [
        |_| encode_frame(PING, 0, 0, &[0; 8]),
        |_| encode_frame(SETTINGS, 0, 0, b""),
        |index| encode_frame(HEADERS, END_HEADERS, index * 2 + 1, b""),
    ];
    for encode_flood_frame in floods {
        let mut server = Endpoint::new_server(Config::default());
        for index in 0..10_000 {
            if server.connection.can_receive() {
                server.receive(&encode_flood_frame(index));
            }
        }
        assert!(server.connection.output().remaining() < 40_000);
        assert!(!server.connection.can_receive());
        server.discard_output();
        assert!(server.connection.can_receive());
    }
}

#[test]
fn unwritten_response_does_not_stop_reading() {
    let mut server = Endpoint::new_server(Config::default());
    let stream_id = server.accept_request(1);
    server.receive(&[encode_window_update(0, 1 << 24), encode_window_update(1, 1 << 24)].concat());
    server.connection.send_data(stream_id, &mut &vec![0; 1 << 22][..], false).unwrap();
    server.receive(&encode_frame(PING, 0, 0, &[0; 8]));
    assert!(server.connection.can_receive());
}

#[test]
fn frames_without_effect_cause_no_event_output_or_state() {
    let mut server = Endpoint::new_server(Config::default());
    server.accept_request(1);
    let initial_size = measure_state(&mut server);
    let frames = [
        encode_frame(PRIORITY, 0, 99, &[0; 5]),
        encode_frame(DATA, 0, 1, b""),
        encode_frame(0xee, 0, 1, b"unknown"),
        encode_window_update(0, 1),
    ];
    assert_eq!(server.receive(&frames.concat().repeat(20_000)), []);
    assert_eq!(server.take_frames(), []);
    assert!(measure_state(&mut server) < initial_size + 100);
}

#[test]
fn one_byte_grants_resume_waiting_streams_in_turn() {
    let mut server = Endpoint::new_server(Config::default());
    let stream_ids = [1, 3, 5].map(|id| server.accept_request(id));
    let body = vec![0; 100_000];
    server.receive(&encode_setting(INITIAL_WINDOW_SIZE, 1 << 20));
    for stream_id in stream_ids {
        server.connection.send_data(stream_id, &mut &body[..], false).unwrap();
    }
    let initial_size = measure_state(&mut server);
    for expected in stream_ids.into_iter().cycle().take(3000) {
        assert_eq!(server.connection.poll_writable(), None);
        server.receive(&encode_window_update(0, 1));
        assert_eq!(server.connection.poll_writable(), Some((expected, 0)));
        server.connection.send_data(expected, &mut &body[..], false).unwrap();
    }
    assert!(measure_state(&mut server) < initial_size + 100);
}

#[test]
fn initial_window_change_wakes_only_streams_that_it_unblocks() {
    let mut server = Endpoint::new_server(Config::default());
    server.receive(&encode_setting(INITIAL_WINDOW_SIZE, 100));
    let stream_ids = [1, 3].map(|id| server.accept_request(id));
    server.connection.send_data(stream_ids[0], &mut &[0; 200][..], false).unwrap();
    server.receive(&encode_setting(INITIAL_WINDOW_SIZE, 0));
    server.connection.send_data(stream_ids[1], &mut &[0; 200][..], false).unwrap();
    for (window_bytes, expected) in
        [(0, None), (100, Some(stream_ids[1])), (101, Some(stream_ids[0]))]
    {
        server.receive(&encode_setting(INITIAL_WINDOW_SIZE, window_bytes));
        assert_eq!(server.connection.poll_writable(), expected.map(|stream_id| (stream_id, 0)));
        assert_eq!(server.connection.poll_writable(), None);
    }
}

#[test]
fn connection_window_is_returned_once_despite_padding_and_resets() {
    const WINDOW_BYTES: u32 = 65_535;
    let config = Config { connection_window_bytes: WINDOW_BYTES, ..Config::default() };
    let mut server = Endpoint::new_server(config);
    let mut random = fastrand::Rng::with_seed(4);
    let mut window_bytes = WINDOW_BYTES;
    for id in (1..4000).step_by(2) {
        let stream_id = server.accept_request(id);
        for _ in 0..3 {
            let padding_bytes = random.u8(..);
            let payload = vec![padding_bytes; random.usize(256..16_000)];
            server.receive(&encode_frame(DATA, PADDED, id, &payload));
            window_bytes -= payload.len() as u32;
            server.connection.release_capacity(stream_id, random.usize(..));
            if random.bool() {
                server.connection.reset_stream(stream_id, ErrorCode::CANCEL);
            }
            let updates = server.take_frames().into_iter().filter(|frame| frame.stream_id == 0);
            window_bytes += updates.map(|frame| (&frame.payload[..]).get_u32()).sum::<u32>();
            assert!((WINDOW_BYTES / 2..=WINDOW_BYTES).contains(&window_bytes), "{window_bytes}");
        }
    }
}

#[test]
fn window_overflow_and_illegal_settings_get_the_specified_error() {
    const MAX_WINDOW: u32 = u32::MAX >> 1;
    let enlarge_stream = encode_window_update(1, MAX_WINDOW - 65_535);
    for (input, expected) in [
        (encode_window_update(0, MAX_WINDOW), ErrorCode::FLOW_CONTROL_ERROR),
        (encode_setting(INITIAL_WINDOW_SIZE, MAX_WINDOW + 1), ErrorCode::FLOW_CONTROL_ERROR),
        (
            [enlarge_stream, encode_setting(INITIAL_WINDOW_SIZE, 65_536)].concat(),
            ErrorCode::FLOW_CONTROL_ERROR,
        ),
        (encode_setting(5, 0), ErrorCode::PROTOCOL_ERROR),
        (encode_setting(2, 2), ErrorCode::PROTOCOL_ERROR),
    ] {
        let mut server = Endpoint::new_server(Config::default());
        server.accept_request(1);
        let error = server.try_receive(&input).unwrap_err();
        assert_eq!(error.code, expected, "{error}");
        assert_eq!(server.try_receive(b""), Err(error));
    }
}
