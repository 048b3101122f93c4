//! The client role.

use raincheck_http2::{
    Config, Connection, ErrorCode, Event, OpenError, OutgoingField, Output, ResetCause,
};

use crate::raw_peer::*;

fn encode_response(stream_id: u32, flags: u8, fields: &[(&str, &str)]) -> Vec<u8> {
    encode_frame(HEADERS, END_HEADERS | flags, stream_id, &encode_fields(fields))
}

#[test]
fn goaway_reports_exactly_the_unprocessed_streams() {
    let mut client = Endpoint::new_client();
    for token in 0..4 {
        client.send_request("GET", token);
    }
    for (last_stream_id, expected_tokens) in
        [(u32::MAX >> 1, &[][..]), (3, &[2, 3]), (3, &[]), (1, &[1])]
    {
        let goaway = encode_frame(GOAWAY, 0, 0, &[last_stream_id.to_be_bytes(), [0; 4]].concat());
        let events = client.receive(&goaway);
        assert_eq!(events[0], Event::GoAway { code: ErrorCode::NO_ERROR });
        let tokens = events[1..].iter().map(|event| match event {
            Event::Reset { token, cause: ResetCause::NotProcessed, .. } => *token,
            other => panic!("{other:?}"),
        });
        assert_eq!(tokens.collect::<Vec<_>>(), expected_tokens);
        assert_eq!(client.connection.get_next_stream_id(), Err(OpenError::ConnectionExhausted));
    }
    let response = encode_response(1, END_STREAM, &[(":status", "200")]);
    assert!(matches!(
        client.receive(&response)[..],
        [Event::Response { token: 0, status: 200, .. }]
    ));
}

#[test]
fn stream_limit_follows_the_server() {
    let mut client = Endpoint::new_client();
    client.receive(&encode_setting(MAX_CONCURRENT_STREAMS, 1));
    let stream_id = client.send_request("GET", 0);
    assert_eq!(client.connection.get_next_stream_id(), Err(OpenError::StreamLimit(1)));
    client.connection.reset_stream(stream_id, ErrorCode::CANCEL);
    client.send_request("GET", 1);
    let in_transit = [encode_response(1, 0, &[(":status", "200")]), encode_frame(DATA, 0, 1, b"a")];
    assert_eq!(client.receive(&in_transit.concat()), []);
}

#[test]
fn response_is_validated_against_its_request() {
    let promised = [(":status", "200"), ("content-length", "5")];
    for (method, fields, is_valid) in [
        ("HEAD", &promised[..], true),
        ("GET", &promised, false),
        ("GET", &[(":status", "304"), ("content-length", "5")], true),
        ("POST", &[(":status", "200"), ("grpc-message", "ends with a space ")], true),
        ("GET", &[(":status", "100")], false),
        ("GET", &[(":status", "2000")], false),
        ("GET", &[(":status", "200"), (":path", "/")], false),
        ("GET", &[], false),
    ] {
        let mut client = Endpoint::new_client();
        client.send_request(method, 0);
        assert_eq!(client.receive(&encode_response(1, 0, &[(":status", "103")])), []);
        match client.receive(&encode_response(1, END_STREAM, fields))[..] {
            [Event::Response { .. }] if is_valid => {}
            [Event::Reset { cause: ResetCause::Violation { .. }, .. }] if !is_valid => {}
            ref other => panic!("{method} {fields:?}: {other:?}"),
        }
        assert_eq!(client.connection.stream_count(), 0);
    }
}

#[test]
fn server_may_not_open_a_stream() {
    for stream_id in [1, 2] {
        let response = encode_response(stream_id, 0, &[(":status", "200")]);
        let error = Endpoint::new_client().try_receive(&response).unwrap_err();
        assert_eq!(error.code, ErrorCode::PROTOCOL_ERROR);
    }
}

#[test]
fn invalid_config_names_its_field() {
    let error = Connection::new_client(Config { max_frame_bytes: 0, ..Config::default() });
    let expected = "max_frame_bytes must be from 16384 to 16777215, got 0";
    assert_eq!(error.unwrap_err().to_string(), expected);
}

#[test]
fn connection_error_leaves_open_streams_to_abort() {
    let mut client = Endpoint::new_client();
    let stream_ids = [7, 8, 9].map(|token| client.send_request("GET", token));
    client.receive(&encode_response(3, END_STREAM, &[(":status", "200")]));
    client.try_receive(&encode_window_update(0, 0)).unwrap_err();
    assert_eq!(client.connection.abort_streams(), [(stream_ids[0], 7), (stream_ids[2], 9)]);
    assert_eq!(client.connection.abort_streams(), []);
}

#[test]
fn streams_take_turns_when_output_is_full() {
    let mut client = Endpoint::new_client();
    let stream_ids = [0, 1].map(|token| client.connection.open_stream([], false, token).unwrap());
    client.discard_output();
    client.connection.set_max_output_bytes(1000);
    let mut bodies = [&[0; 2500][..]; 2];
    for (stream_id, body) in stream_ids.into_iter().zip(&mut bodies) {
        client.connection.send_data(stream_id, body, true).unwrap();
    }
    assert_eq!(bodies.map(<[u8]>::len), [1500, 2500]);
    for expected_token in [0, 1, 0] {
        assert_eq!(client.connection.poll_writable(), None);
        client.connection.output_mut().move_into(&mut Output::default());
        let (stream_id, token) = client.connection.poll_writable().unwrap();
        assert_eq!(token, expected_token);
        client.connection.send_data(stream_id, &mut bodies[token], true).unwrap();
    }
    assert_eq!(bodies.map(<[u8]>::len), [0, 1500]);
    assert_eq!(client.connection.poll_writable(), Some((stream_ids[1], 1)));
}

#[test]
fn preencoded_block_is_valid_until_table_changes() {
    const HEADER_TABLE_SIZE: u16 = 1;
    let fields = [(":method", "POST"), (":scheme", "http"), (":path", "/a")];
    let fields = fields.map(|(name, value)| OutgoingField::indexed(name, value));
    let changes: [fn(&mut Endpoint); _] = [
        |client| _ = client.send_request("PUT", 0),
        |client| _ = client.receive(&encode_setting(HEADER_TABLE_SIZE, 1000)),
    ];
    for change_table in changes {
        let mut client = Endpoint::new_client();
        assert!(client.connection.preencode(fields).is_none());
        client.connection.open_stream(fields, true, 0).unwrap();
        client.discard_output();
        let block = client.connection.preencode(fields).unwrap();
        client.connection.open_stream(fields, true, 0).unwrap();
        client.connection.open_preencoded_stream(&block, true, 0).unwrap();
        let frames = client.take_frames();
        assert_eq!((frames[0].flags, &frames[0].payload), (frames[1].flags, &frames[1].payload));
        change_table(&mut client);
        assert_eq!(client.connection.open_preencoded_stream(&block, true, 0), None);
    }
}
