//! A server that answers each request with `echo:` and its body, and repeats its `x-` fields in the
//! trailers. It holds at most one flow-control window of each request.

use std::collections::HashMap;

use bytes::BytesMut;
use raincheck_http2::{
    Config, Connection, ConnectionError, Event, FieldBuffer, OutgoingField, StreamId,
};

pub(crate) struct EchoService {
    pub(crate) connection: Connection,
    fields: FieldBuffer,
    responses: HashMap<StreamId, Response>,
}

struct Response {
    unsent: BytesMut,
    trailers: Vec<(Vec<u8>, Vec<u8>)>,
    is_request_ended: bool,
}

impl EchoService {
    pub(crate) fn new(config: Config) -> Self {
        let connection = Connection::new_server(config).expect("the config is valid");
        Self { connection, fields: FieldBuffer::default(), responses: HashMap::new() }
    }

    pub(crate) fn receive(&mut self, mut input: &[u8]) -> Result<(), ConnectionError> {
        while let Some(event) = self.connection.receive(&mut input, &mut self.fields)? {
            match event {
                Event::Request { stream_id, block, is_end } => {
                    let fields = self.fields.get(block).fields();
                    let echoed = fields.filter(|field| field.name.starts_with(b"x-"));
                    let response = Response {
                        unsent: "echo:".into(),
                        trailers: echoed
                            .map(|field| (field.name.into(), field.value.into()))
                            .collect(),
                        is_request_ended: false,
                    };
                    self.responses.insert(stream_id, response);
                    let headers = [OutgoingField::indexed(":status", "200")];
                    self.connection.send_headers(stream_id, headers, false).expect("it is new");
                    self.respond(stream_id, b"", is_end);
                }
                Event::Data { stream_id, data, is_end, .. } => {
                    self.respond(stream_id, data, is_end)
                }
                Event::Trailers { stream_id, .. } => self.respond(stream_id, b"", true),
                Event::Reset { stream_id, .. } => _ = self.responses.remove(&stream_id),
                _ => {}
            }
            self.fields.clear();
        }
        while let Some((stream_id, _)) = self.connection.poll_writable() {
            self.respond(stream_id, b"", false);
        }
        Ok(())
    }

    fn respond(&mut self, stream_id: StreamId, data: &[u8], is_request_ended: bool) {
        let response = self.responses.get_mut(&stream_id).expect("closed streams have no events");
        response.unsent.extend_from_slice(data);
        response.is_request_ended |= is_request_ended;
        let unsent_bytes = response.unsent.len();
        self.connection.send_data(stream_id, &mut response.unsent, false).expect("it is open");
        self.connection.release_capacity(stream_id, unsent_bytes - response.unsent.len());
        if response.is_request_ended && response.unsent.is_empty() {
            let trailers =
                response.trailers.iter().map(|(name, value)| OutgoingField::indexed(name, value));
            self.connection.send_headers(stream_id, trailers, true).expect("it is open");
            self.responses.remove(&stream_id);
        }
    }
}
