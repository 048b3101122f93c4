//! The parts of a response, as passed from the handler to the connection.
//!
//! Nearly every response has the same headers and trailers, and a `HeaderMap` takes most of a
//! kilobyte. The common ones are therefore stored as enum variants, which need no map.

use bytes::Bytes;
use http::{HeaderMap, HeaderValue, StatusCode, header::CONTENT_TYPE};
use raincheck_wire::{
    framing::COPY_BELOW_BYTES,
    refusal::{HopId, REFUSED},
};
use tonic::{Code, Status, metadata::GRPC_CONTENT_TYPE};

use crate::memory::MemoryReservation;

/// The next part of a response. A unary response is a single part.
#[derive(Default)]
pub(crate) struct ResponsePart {
    pub(crate) head: Option<ResponseHeaders>,
    pub(crate) chunk: Option<Chunk>,
    /// The end of the response, and the call's status code.
    pub(crate) end: Option<(ResponseEnd, Code)>,
}

pub(crate) enum ResponseHeaders {
    /// HTTP 200 with only `content-type`.
    Plain,
    Custom(StatusCode, Box<HeaderMap>),
}

/// One or more complete messages, or any part of a plain HTTP body.
pub(crate) struct Chunk {
    pub(crate) bytes: Bytes,
    _reservation: MemoryReservation,
}

impl Chunk {
    /// `reservation` lasts for as long as the memory of `bytes` does.
    pub(crate) fn new(bytes: Bytes, reservation: MemoryReservation) -> Self {
        if bytes.len() < COPY_BELOW_BYTES {
            return Self { bytes, _reservation: reservation };
        }
        // Slices of a large chunk wait in the connection's output, even after the call has ended.
        let bytes = Bytes::from_owner(Self { bytes, _reservation: reservation });
        Self { bytes, _reservation: MemoryReservation::default() }
    }
}

impl AsRef<[u8]> for Chunk {
    fn as_ref(&self) -> &[u8] {
        &self.bytes
    }
}

pub(crate) enum ResponseEnd {
    /// Trailers with only `grpc-status: 0`.
    Ok,
    Trailers(Box<HeaderMap>),
    /// For a response whose headers carry the status.
    NoTrailers,
}

impl ResponsePart {
    /// Builds a Trailers-Only response from `headers`, which contain the status. A refusal echoes
    /// `hop_id`.
    pub(crate) fn trailers_only(mut headers: HeaderMap, hop_id: Option<HopId>) -> Self {
        headers.insert(CONTENT_TYPE, GRPC_CONTENT_TYPE);
        hop_id.inspect(|hop_id| hop_id.add_proof(&mut headers));
        let end = Some((ResponseEnd::NoTrailers, read_status_code(&headers)));
        Self {
            head: Some(ResponseHeaders::Custom(StatusCode::OK, Box::new(headers))),
            chunk: None,
            end,
        }
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.head.is_none() && self.chunk.is_none() && self.end.is_none()
    }

    pub(super) fn is_failure(&self) -> bool {
        matches!(self.end, Some((_, code)) if code != Code::Ok)
    }

    pub(crate) fn end_with(&mut self, trailers: HeaderMap) {
        let code = read_status_code(&trailers);
        self.end = Some((ResponseEnd::Trailers(Box::new(trailers)), code));
    }

    /// Ends the handler's own response, whose error status may come from tonic or from another
    /// server.
    pub(super) fn end_from_handler(&mut self, trailers: Option<HeaderMap>) {
        self.end = Some(match (trailers, &mut self.head) {
            (Some(trailers), _) if has_only_header(&trailers, "grpc-status", "0") => {
                (ResponseEnd::Ok, Code::Ok)
            }
            (Some(mut trailers), _) => {
                let code = normalize_status(&mut trailers);
                (ResponseEnd::Trailers(Box::new(trailers)), code)
            }
            (None, Some(ResponseHeaders::Custom(_, headers))) => {
                (ResponseEnd::NoTrailers, normalize_status(headers))
            }
            (None, _) => (ResponseEnd::NoTrailers, Code::Unknown),
        });
    }
}

fn has_only_header(headers: &HeaderMap, name: &str, value: &str) -> bool {
    headers.len() == 1
        && headers.iter().all(|header| header.0.as_str() == name && header.1 == value)
}

fn read_status_code(headers: &HeaderMap) -> Code {
    let status = headers.get(Status::GRPC_STATUS);
    status.map_or(Code::Unknown, |status| Code::from_bytes(status.as_bytes()))
}

pub(super) fn normalize_status(headers: &mut HeaderMap) -> Code {
    let mut code = read_status_code(headers);
    if code != Code::Ok {
        headers.remove(REFUSED);
    }
    if code == Code::OutOfRange && is_message_size_error(headers) {
        code = Code::ResourceExhausted;
        headers.insert(Status::GRPC_STATUS, (code as i32).into());
    }
    code
}

/// tonic reports an oversized message as OUT_OF_RANGE, where gRPC specifies RESOURCE_EXHAUSTED.
fn is_message_size_error(headers: &HeaderMap) -> bool {
    const SIZE_ERROR_PREFIXES: [&[u8]; 2] = [
        b"Error,%20decoded%20message%20length%20too%20large",
        b"Error,%20encoded%20message%20length%20too%20large",
    ];
    let message = headers.get(Status::GRPC_MESSAGE).map_or(&[][..], HeaderValue::as_bytes);
    SIZE_ERROR_PREFIXES.iter().any(|prefix| message.starts_with(prefix))
}

impl ResponseHeaders {
    pub(super) fn new(status: StatusCode, mut headers: HeaderMap) -> Self {
        if status == StatusCode::OK && has_only_header(&headers, "content-type", "application/grpc")
        {
            Self::Plain
        } else {
            // These headers may be sent before the end of the handler's body is known.
            headers.remove(REFUSED);
            Self::Custom(status, Box::new(headers))
        }
    }

    pub(crate) fn is_grpc(&self) -> bool {
        let Self::Custom(_, headers) = self else { return true };
        headers
            .get(CONTENT_TYPE)
            .is_some_and(|value| value.as_bytes().starts_with(b"application/grpc"))
    }

    pub(crate) fn into_parts(self) -> (StatusCode, Box<HeaderMap>) {
        match self {
            Self::Plain => (
                StatusCode::OK,
                Box::new(HeaderMap::from_iter([(CONTENT_TYPE, GRPC_CONTENT_TYPE)])),
            ),
            Self::Custom(status, headers) => (status, headers),
        }
    }
}

impl ResponseEnd {
    /// Builds the trailers for a failure. Only a refusal may state that the handler never ran.
    pub(crate) fn trailers_for(status: &Status) -> HeaderMap {
        let mut trailers = HeaderMap::new();
        status.add_header(&mut trailers).expect("a status encodes its message and details");
        trailers.remove(REFUSED);
        trailers
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use super::*;
    use crate::memory::MemoryBudget;

    #[test]
    fn slice_of_a_large_chunk_keeps_its_reservation() {
        const CHUNK_BYTES: usize = 100_000;
        let budget = Arc::new(MemoryBudget::default());
        let reservation = budget.new_connection_budget().force_reserve_response(CHUNK_BYTES);
        let slice = Chunk::new(vec![0; CHUNK_BYTES].into(), reservation).bytes.slice(..1);
        assert_eq!(budget.used(), CHUNK_BYTES);
        drop(slice);
        assert_eq!(budget.used(), 0);
    }
}
