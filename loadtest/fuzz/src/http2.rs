//! The HTTP/2 state machine in both roles, with its frame parser and HPACK decoder.
//!
//! The input's first byte selects the role and the size of reads. The rest follows a valid preface.

use std::collections::HashSet;

use bytes::Buf;
use raincheck_http2::{Config, Connection, ConnectionError, Event, FieldBuffer, OutgoingField};

const CLIENT_PREFACE: &[u8] = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n";

const EMPTY_SETTINGS: &[u8] = &[0, 0, 0, 4, 0, 0, 0, 0, 0];

/// Small, so that short inputs reach the limits.
const CONFIG: Config = Config {
    max_concurrent_streams: Some(4),
    stream_window_bytes: 100,
    connection_window_bytes: 65_535,
    max_frame_bytes: 16_384,
    max_header_list_bytes: 500,
    is_strict: true,
};

pub(crate) fn check_endpoint(input: &[u8]) {
    let Some((selector, frames)) = input.split_first() else { return };
    let is_client = selector % 2 == 1;
    let unsplit = run_endpoint(is_client, frames, usize::MAX);
    let split = run_endpoint(is_client, frames, usize::from(selector / 2) + 1);
    // A stream that exceeds its window is reset at a byte that depends on the split, and what
    // follows may differ. Without DATA nothing may.
    if !unsplit.has_data && !split.has_data {
        assert_eq!(unsplit.result, split.result);
        assert_eq!(unsplit.output, split.output);
    }
}

struct Transcript {
    result: Result<(), ConnectionError>,
    output: Vec<u8>,
    has_data: bool,
}

fn run_endpoint(is_client: bool, frames: &[u8], read_bytes: usize) -> Transcript {
    let new_connection = if is_client { Connection::new_client } else { Connection::new_server };
    let mut connection = new_connection(CONFIG).expect("CONFIG is valid");
    let mut open_ids = HashSet::new();
    if is_client {
        let request = [OutgoingField::indexed(":method", "POST")];
        open_ids.extend((0..3).flat_map(|_| connection.open_stream(request, false, 0)));
    }
    let preface = [if is_client { &[] } else { CLIENT_PREFACE }, EMPTY_SETTINGS];
    let mut fields = FieldBuffer::default();
    let mut has_data = false;
    let result = preface.into_iter().chain(frames.chunks(read_bytes)).try_for_each(|mut input| {
        while let Some(event) = connection.receive(&mut input, &mut fields)? {
            match event {
                Event::Request { stream_id, block, .. } => {
                    assert!(open_ids.insert(stream_id) && fields.get(block).method().is_some());
                    let mut body = &[0; 20_000][..];
                    connection.send_data(stream_id, &mut body, false).expect("the stream is new");
                }
                Event::Response { stream_id, block, .. }
                | Event::Trailers { stream_id, block, .. } => {
                    assert!(open_ids.contains(&stream_id));
                    for field in fields.get(block).fields() {
                        http::HeaderName::from_lowercase(field.name).expect("it was validated");
                        http::HeaderValue::from_bytes(field.value).expect("it was validated");
                    }
                }
                Event::Data { stream_id, data, .. } => {
                    has_data = true;
                    assert!(open_ids.contains(&stream_id));
                    connection.release_capacity(stream_id, data.len() / 2);
                }
                Event::Reset { stream_id, .. } => assert!(open_ids.remove(&stream_id)),
                Event::GoAway { .. } | Event::Settings | Event::PingAck { .. } => {}
            }
        }
        assert!(input.is_empty());
        // This side ends no stream, so each stays open until its reset.
        assert_eq!(connection.stream_count(), open_ids.len());
        Ok(())
    });
    let output = connection.output_mut();
    Transcript { result, output: output.copy_to_bytes(output.remaining()).into(), has_data }
}

pub(crate) fn examples() -> Vec<Vec<u8>> {
    let encode_frame = |frame_type: u8, flags: u8, stream_id: u8, payload: &[u8]| {
        [&[0, 0, payload.len() as u8, frame_type, flags, 0, 0, 0, stream_id], payload].concat()
    };
    let common = [
        encode_frame(0, 8, 1, b"\x02body\0\0"),
        encode_frame(8, 0, 1, &[0, 0, 1, 0]),
        encode_frame(4, 0, 0, &[0, 4, 0, 0, 0, 9, 0, 1, 0, 0, 0, 0]),
        encode_frame(4, 1, 0, b""),
        encode_frame(1, 5, 1, b"\x40\x01a\x81\x1f"),
        encode_frame(3, 0, 1, &[0, 0, 0, 8]),
        encode_frame(6, 0, 0, &[0; 8]),
        encode_frame(7, 0, 0, &[0, 0, 0, 3, 0, 0, 0, 0]),
    ]
    .concat();
    let request = [encode_frame(1, 0, 1, b"\x83\x86"), encode_frame(9, 4, 1, b"\x84")].concat();
    let response = encode_frame(1, 4, 1, b"\x88\x5c\x014");
    vec![[&[6], &request[..], &common].concat(), [&[7], &response[..], &common].concat()]
}
