//! Sanitizes a server's trailers before tonic parses them.
//!
//! gRPC requires a client to preserve the code and the message even if `grpc-message` is badly
//! encoded. tonic would discard both, and panics on status details that are not base64.

use http::HeaderMap;
use raincheck_wire::{
    lookup::find_header,
    status::{self, MESSAGE},
};
use tonic::{Status, metadata::MetadataMap};

const DETAILS: &str = "grpc-status-details-bin";

pub(crate) fn sanitize_trailers(trailers: &mut HeaderMap) {
    let message = status::read_message(trailers);
    if message.contains(char::REPLACEMENT_CHARACTER) {
        let mut response = Status::unknown(message).into_http::<()>();
        if let Some(encoded) = response.headers_mut().remove(MESSAGE) {
            trailers.insert(MESSAGE, encoded);
        }
    }
    if find_header(trailers, &Status::GRPC_STATUS_DETAILS).is_some() {
        let metadata = MetadataMap::from_headers(trailers.clone());
        if metadata.get_bin(DETAILS).is_some_and(|details| details.to_bytes().is_err()) {
            trailers.remove(DETAILS);
        }
    }
}
