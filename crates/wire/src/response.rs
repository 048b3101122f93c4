//! Classifies a response by its headers, so that the client and the load tester agree on which
//! calls failed and which are safe to send again.

use http::{HeaderMap, HeaderValue, StatusCode, header::CONTENT_TYPE};

use crate::{
    refusal::{HopId, REFUSED, SHUTTING_DOWN},
    status::{self, Code},
};

/// What a response's headers mean for its call.
#[derive(Debug, PartialEq, Eq)]
pub enum ResponseKind {
    /// Messages and trailers follow.
    InitialHeaders,
    /// The headers hold the call's final status, which may be `OK`.
    TrailersOnly(Code, Execution),
    /// The call failed, because the response is not gRPC.
    NonGrpc(NonGrpcResponse),
}

/// Whether the server ran the call's handler.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Execution {
    /// The server is shutting down. Like `REFUSED_STREAM`, this permits a transparent retry.
    NotProcessed,
    /// The server refused the call before its handler ran.
    Refused,
    /// The handler may have run.
    Possible,
}

/// A response that is not gRPC, such as a proxy's error page.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum NonGrpcResponse {
    /// The HTTP status is not 200.
    #[error("HTTP status {0}")]
    HttpStatus(StatusCode),
    /// The `content-type`, which is empty if absent, is not `application/grpc`.
    #[error("non-gRPC content-type {0:?}")]
    ContentType(HeaderValue),
}

impl NonGrpcResponse {
    /// The status code with which the call fails.
    pub fn code(&self) -> Code {
        match self {
            Self::HttpStatus(http_status) => status::map_http_status(*http_status),
            Self::ContentType(_) => Code::Unknown,
        }
    }
}

/// Classifies the response to a request that carried `hop_id`. A refusal without the proof for
/// `hop_id` is ignored, and removed from `headers`.
pub fn classify_response(
    http_status: StatusCode,
    headers: &mut HeaderMap,
    hop_id: HopId,
) -> ResponseKind {
    hop_id.verify_refusal(headers);
    if let Some(code) = status::read_code(headers) {
        let execution = match headers.get(REFUSED) {
            Some(reason) if reason == SHUTTING_DOWN => Execution::NotProcessed,
            Some(_) => Execution::Refused,
            None => Execution::Possible,
        };
        return ResponseKind::TrailersOnly(code, execution);
    }
    if http_status != StatusCode::OK {
        return ResponseKind::NonGrpc(NonGrpcResponse::HttpStatus(http_status));
    }
    match headers.get(CONTENT_TYPE) {
        Some(content_type) if is_grpc_content_type(content_type.as_bytes()) => {
            ResponseKind::InitialHeaders
        }
        content_type => ResponseKind::NonGrpc(NonGrpcResponse::ContentType(
            content_type.cloned().unwrap_or(HeaderValue::from_static("")),
        )),
    }
}

/// Whether a response is [`ResponseKind::InitialHeaders`] with no refusal to remove. For such a
/// response, [`classify_response`] and its `HeaderMap` can be skipped.
#[cfg(feature = "http2")]
pub fn is_initial_headers(http_status: u16, block: raincheck_http2::FieldBlock<'_>) -> bool {
    let mut content_type = None;
    for field in block.fields() {
        match field.name {
            b"content-type" => content_type = content_type.or(Some(field.value)),
            b"grpc-status" | b"raincheck-refused" => return false,
            _ => {}
        }
    }
    http_status == 200 && content_type.is_some_and(is_grpc_content_type)
}

/// Whether `trailers` have the status `OK`. As with [`is_initial_headers`], no `HeaderMap` is needed.
#[cfg(feature = "http2")]
pub fn has_ok_status(trailers: raincheck_http2::FieldBlock<'_>) -> bool {
    let status = trailers.fields().find(|field| field.name == b"grpc-status");
    status.is_some_and(|status| status.value == b"0")
}

fn is_grpc_content_type(content_type: &[u8]) -> bool {
    let suffix = content_type.strip_prefix(b"application/grpc");
    matches!(suffix, Some([] | [b'+' | b';', ..]))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn initial_headers_require_status_200_and_grpc_content_type() {
        for (http_status, content_type, expected_code) in [
            (StatusCode::OK, Some("application/grpc"), None),
            (StatusCode::OK, Some("application/grpc+proto"), None),
            (StatusCode::OK, Some("application/grpc-web"), Some(Code::Unknown)),
            (StatusCode::OK, None, Some(Code::Unknown)),
            (StatusCode::BAD_GATEWAY, Some("application/grpc"), Some(Code::Unavailable)),
        ] {
            let header = content_type.map(|value| (CONTENT_TYPE, HeaderValue::from_static(value)));
            let mut headers = HeaderMap::from_iter(header);
            let code = match classify_response(http_status, &mut headers, HopId::random()) {
                ResponseKind::InitialHeaders => None,
                ResponseKind::NonGrpc(response) => Some(response.code()),
                kind => panic!("unexpected {kind:?}"),
            };
            assert_eq!(code, expected_code, "{http_status} {content_type:?}");
        }
    }

    #[test]
    fn only_proven_refusal_rules_out_execution() {
        let hop_id = HopId::random();
        for (reason, proven_hop_id, expected) in [
            (SHUTTING_DOWN, hop_id, Execution::NotProcessed),
            ("quota", hop_id, Execution::Refused),
            (SHUTTING_DOWN, HopId::random(), Execution::Possible),
        ] {
            let mut headers = HeaderMap::from_iter([
                (status::STATUS, HeaderValue::from_static("14")),
                (REFUSED, HeaderValue::from_static(reason)),
            ]);
            proven_hop_id.add_proof(&mut headers);
            assert_eq!(
                classify_response(StatusCode::OK, &mut headers, hop_id),
                ResponseKind::TrailersOnly(Code::Unavailable, expected)
            );
        }
    }
}
