//! Drives one endpoint with frames that a test builds by hand.

use bytes::Buf;
use raincheck_http2::{
    Config, Connection, ConnectionError, ErrorCode, Event, FieldBuffer, OutgoingField, StreamId,
};

pub(crate) const DATA: u8 = 0;
pub(crate) const HEADERS: u8 = 1;
pub(crate) const PRIORITY: u8 = 2;
pub(crate) const RST_STREAM: u8 = 3;
pub(crate) const SETTINGS: u8 = 4;
pub(crate) const PING: u8 = 6;
pub(crate) const GOAWAY: u8 = 7;
pub(crate) const WINDOW_UPDATE: u8 = 8;
pub(crate) const CONTINUATION: u8 = 9;

pub(crate) const ACK: u8 = 1;
pub(crate) const END_STREAM: u8 = 1;
pub(crate) const END_HEADERS: u8 = 4;
pub(crate) const PADDED: u8 = 8;

pub(crate) const MAX_CONCURRENT_STREAMS: u16 = 3;
pub(crate) const INITIAL_WINDOW_SIZE: u16 = 4;

/// `POST`, `http` and `/`, from the static table.
pub(crate) const REQUEST_BLOCK: &[u8] = &[0x83, 0x86, 0x84];

pub(crate) fn encode_frame(frame_type: u8, flags: u8, stream_id: u32, payload: &[u8]) -> Vec<u8> {
    let length = (payload.len() as u32).to_be_bytes();
    [&length[1..], &[frame_type, flags], &stream_id.to_be_bytes(), payload].concat()
}

/// Encodes literals with incremental indexing. Each string must be under 127 bytes.
pub(crate) fn encode_fields(fields: &[(&str, &str)]) -> Vec<u8> {
    let encode_string = |text: &str| [&[text.len() as u8], text.as_bytes()].concat();
    let encode_field = |(name, value): &(&str, &str)| {
        [vec![0x40], encode_string(name), encode_string(value)].concat()
    };
    fields.iter().flat_map(encode_field).collect()
}

pub(crate) fn encode_request(stream_id: u32, flags: u8, fields: &[(&str, &str)]) -> Vec<u8> {
    let block = [REQUEST_BLOCK, &encode_fields(fields)].concat();
    encode_frame(HEADERS, END_HEADERS | flags, stream_id, &block)
}

pub(crate) fn encode_setting(id: u16, value: u32) -> Vec<u8> {
    encode_frame(SETTINGS, 0, 0, &[&id.to_be_bytes()[..], &value.to_be_bytes()].concat())
}

pub(crate) fn encode_window_update(stream_id: u32, increment: u32) -> Vec<u8> {
    encode_frame(WINDOW_UPDATE, 0, stream_id, &increment.to_be_bytes())
}

#[derive(Debug, PartialEq)]
pub(crate) struct SentFrame {
    pub(crate) frame_type: u8,
    pub(crate) flags: u8,
    pub(crate) stream_id: u32,
    pub(crate) payload: Vec<u8>,
}

pub(crate) struct Endpoint {
    pub(crate) connection: Connection,
    pub(crate) fields: FieldBuffer,
}

impl Endpoint {
    /// A server that has received a preface. Its own SETTINGS are not acknowledged.
    pub(crate) fn new_server(config: Config) -> Self {
        let preface = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n";
        Self::establish(Connection::new_server(config).unwrap(), preface)
    }

    pub(crate) fn new_client() -> Self {
        Self::establish(Connection::new_client(Config::default()).unwrap(), b"")
    }

    fn establish(connection: Connection, preface: &[u8]) -> Self {
        let mut endpoint = Self { connection, fields: FieldBuffer::default() };
        let input = [preface, &encode_frame(SETTINGS, 0, 0, b"")].concat();
        assert_eq!(endpoint.receive(&input), [Event::Settings]);
        endpoint.discard_output();
        endpoint
    }

    pub(crate) fn try_receive<'a>(
        &mut self,
        mut input: &'a [u8],
    ) -> Result<Vec<Event<'a>>, ConnectionError> {
        std::iter::from_fn(|| self.connection.receive(&mut input, &mut self.fields).transpose())
            .collect()
    }

    pub(crate) fn receive<'a>(&mut self, input: &'a [u8]) -> Vec<Event<'a>> {
        self.try_receive(input).unwrap()
    }

    /// Has a server receive a request whose body is still to come.
    pub(crate) fn accept_request(&mut self, stream_id: u32) -> StreamId {
        match self.receive(&encode_request(stream_id, 0, &[]))[..] {
            [Event::Request { stream_id, .. }] => stream_id,
            ref other => panic!("expected a request, but got {other:?}"),
        }
    }

    /// Has a client send a request without a body.
    pub(crate) fn send_request(&mut self, method: &str, token: usize) -> StreamId {
        let fields = [(":method", method), (":scheme", "http"), (":path", "/")];
        let fields = fields.map(|(name, value)| OutgoingField::indexed(name, value));
        self.connection.open_stream(fields, true, token).unwrap()
    }

    pub(crate) fn discard_output(&mut self) {
        let output = self.connection.output_mut();
        output.advance(output.remaining());
    }

    pub(crate) fn take_frames(&mut self) -> Vec<SentFrame> {
        let output = self.connection.output_mut();
        let mut frames = Vec::new();
        while output.has_remaining() {
            let payload_bytes = output.get_uint(3) as usize;
            frames.push(SentFrame {
                frame_type: output.get_u8(),
                flags: output.get_u8(),
                stream_id: output.get_u32(),
                payload: output.copy_to_bytes(payload_bytes).into(),
            });
        }
        frames
    }

    /// The stream id and code of each RST_STREAM in the output.
    pub(crate) fn take_resets(&mut self) -> Vec<(u32, ErrorCode)> {
        let resets = self.take_frames().into_iter().filter(|frame| frame.frame_type == RST_STREAM);
        resets.map(|frame| (frame.stream_id, ErrorCode((&frame.payload[..]).get_u32()))).collect()
    }
}
