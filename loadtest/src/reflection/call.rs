//! Makes one call on a connection that has no other.

use anyhow::{Context, Result};
use bytes::Bytes;
use http::{HeaderMap, StatusCode};
use raincheck_http2::FieldBuffer;
use raincheck_wire::{
    connect::{Connection, RequestHead, SessionEvent, StreamEvent},
    fields::build_header_map,
    response::{ResponseKind, classify_response},
    status::{self, Code},
};
use tonic_reflection::pb::v1::ServerReflectionResponse;

use super::response::decode_first_response;
use crate::request::HOP_ID;

/// A response message, or the status of a call that has none.
pub(super) type CallResult = Result<ServerReflectionResponse, (Code, String)>;

/// Sends the framed `request`, and cancels the call after its first response message. Subtracts the
/// bytes received from `remaining_bytes`, and fails if there are more.
pub(super) async fn fetch_first_response(
    connection: &mut Connection,
    head: RequestHead<'_>,
    mut request: Bytes,
    remaining_bytes: &mut usize,
) -> Result<CallResult> {
    let stream_id = connection.session.open_stream(head, 0)?;
    request = connection.session.send_chunk(stream_id, &request, true);
    let mut fields = FieldBuffer::default();
    let mut body = Vec::new();
    let mut result = None;
    loop {
        let mut input = &connection.read_input().await?[..];
        let session = &mut connection.session;
        // All of the input is processed, since the next call continues after it.
        while let Some(event) = session.receive(&mut input, &mut fields)? {
            let SessionEvent::Stream(_, event) = event else { continue };
            let is_last = event.is_last();
            result = match event {
                StreamEvent::Headers { status, block, .. } => {
                    classify_headers(status, build_header_map(fields.get(block), 0))?.map(Err)
                }
                StreamEvent::Data { data, .. } => {
                    *remaining_bytes = remaining_bytes
                        .checked_sub(data.len())
                        .context("the schema exceeds 64 MiB")?;
                    session.release_capacity(stream_id, data.len());
                    body.extend_from_slice(data);
                    decode_first_response(&body)?.map(Ok)
                }
                StreamEvent::Trailers(block) => {
                    Some(Err(read_status(&build_header_map(fields.get(block), 0))))
                }
                StreamEvent::Failed(error) => return Err(error.into()),
            }
            .or_else(|| is_last.then(|| Err((Code::Unknown, String::new()))));
            if result.is_some() {
                session.cancel_stream(stream_id);
            }
        }
        if let Some(result) = result {
            return Ok(result);
        }
        if session.poll_writable().is_some() {
            request = session.send_chunk(stream_id, &request, true);
        }
    }
}

/// Returns the call's status if the response ends with its `headers`.
fn classify_headers(http_status: u16, mut headers: HeaderMap) -> Result<Option<(Code, String)>> {
    Ok(match classify_response(StatusCode::from_u16(http_status)?, &mut headers, *HOP_ID) {
        ResponseKind::InitialHeaders => None,
        ResponseKind::TrailersOnly(..) => Some(read_status(&headers)),
        ResponseKind::NonGrpc(error) => Some((error.code(), error.to_string())),
    })
}

fn read_status(trailers: &HeaderMap) -> (Code, String) {
    let code = status::read_code(trailers).unwrap_or(Code::Unknown);
    (code, status::read_message(trailers).into_owned())
}
