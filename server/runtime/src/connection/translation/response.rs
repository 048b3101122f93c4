//! Rewrites the parts of a call's response for a client that is not a native gRPC client.

use std::{mem, sync::Arc, time::SystemTime};

use base64::{Engine, engine::general_purpose::STANDARD};
use bytes::Bytes;
use http::{
    HeaderMap, HeaderValue, StatusCode, Version,
    header::{
        ACCESS_CONTROL_ALLOW_ORIGIN, CONTENT_LENGTH, CONTENT_TYPE, DATE, RETRY_AFTER,
        X_CONTENT_TYPE_OPTIONS,
    },
};
use raincheck_wire::{
    fields::is_connection_specific,
    framing::PREFIX_BYTES,
    refusal::{PUSHBACK, Pushback},
    status::{MESSAGE, STATUS, read_code, read_message},
};
use tonic::{Code, Status};

use super::cors;
use crate::{
    call::{
        Chunk, ResponseEnd, ResponseHeaders, ResponsePart, map_code_to_status, map_status_to_code,
    },
    memory::{ConnectionBudget, MemoryReservation},
};

/// Marks the gRPC-Web frame that holds the trailers.
const TRAILER_FLAG: u8 = 0x80;
const OK_TRAILER_FRAME: &[u8] = b"\x80\0\0\0\x0fgrpc-status:0\r\n";

pub(super) enum ResponseFormat {
    GrpcWeb {
        is_base64: bool,
        /// CORS is left to the user's layer, for the responses that pass through it.
        has_cors_layer: bool,
    },
    Http,
    /// Like `Http`, without the body.
    Head,
    /// A preflight for the user's layers. It may be unauthenticated, so it gets no body either.
    ForwardedPreflight,
    /// A preflight to which the server responds with these headers.
    AcceptedPreflight(Box<HeaderMap>),
}

pub(crate) struct ResponseTranslator {
    format: ResponseFormat,
    /// The origin that may read the response.
    origin: Option<HeaderValue>,
    is_http2: bool,
    /// The gRPC-Web trailers, which follow the last chunk.
    trailer_frame: Option<Bytes>,
    has_started_trailer_frame: bool,
}

/// The body of a plain HTTP response has failed, which only a reset can report.
pub(crate) struct Truncated;

impl ResponseTranslator {
    pub(super) fn new(
        format: ResponseFormat,
        origin: Option<HeaderValue>,
        version: Version,
    ) -> Self {
        let is_http2 = version == Version::HTTP_2;
        Self { format, origin, is_http2, trailer_frame: None, has_started_trailer_frame: false }
    }

    pub(crate) fn is_plain_http(&self) -> bool {
        !matches!(self.format, ResponseFormat::GrpcWeb { .. })
    }

    /// Whether the response needs no handler.
    pub(crate) fn is_accepted_preflight(&self) -> bool {
        matches!(self.format, ResponseFormat::AcceptedPreflight(_))
    }

    pub(crate) fn has_trailer_frame(&self) -> bool {
        self.trailer_frame.is_some()
    }

    /// Whether the status can no longer be replaced.
    pub(crate) fn has_started_trailer_frame(&self) -> bool {
        self.has_started_trailer_frame
    }

    pub(crate) fn take_trailer_frame(&mut self) -> Option<Chunk> {
        let frame = self.trailer_frame.take()?;
        self.has_started_trailer_frame = true;
        Some(Chunk::new(frame, MemoryReservation::default()))
    }

    /// Call it once for each chunk of the handler.
    pub(crate) fn translate_chunk(&self, chunk: &mut Chunk, budget: &Arc<ConnectionBudget>) {
        if let ResponseFormat::GrpcWeb { is_base64: true, .. } = self.format {
            let encoded = Bytes::from(STANDARD.encode(&chunk.bytes));
            let reservation = budget.force_reserve_response(encoded.len());
            *chunk = Chunk::new(encoded, reservation);
        }
    }

    /// Call it once for each part of the handler, and again for a part that an abort has changed.
    pub(crate) fn translate_head_and_end(
        &mut self,
        part: &mut ResponsePart,
    ) -> Result<(), Truncated> {
        match &mut self.format {
            &mut ResponseFormat::GrpcWeb { is_base64, has_cors_layer } => {
                if let Some(head) = part.head.take() {
                    let (status, mut headers) = head.into_parts();
                    self.translate_web_headers(&mut headers, is_base64, has_cors_layer);
                    part.head = Some(ResponseHeaders::Custom(status, headers));
                }
                if let Some((end, _)) = &mut part.end {
                    let frame = encode_trailer_frame(mem::replace(end, ResponseEnd::NoTrailers));
                    self.trailer_frame = frame
                        .map(|frame| if is_base64 { STANDARD.encode(frame).into() } else { frame });
                }
            }
            ResponseFormat::AcceptedPreflight(headers) => {
                part.head =
                    Some(ResponseHeaders::Custom(StatusCode::NO_CONTENT, mem::take(headers)));
            }
            _ => match (part.head.take(), &part.end) {
                (Some(head), _) if head.is_grpc() => *part = self.build_http_error(head),
                (_, Some((ResponseEnd::Trailers(trailers), _)))
                    if trailers.contains_key(STATUS) =>
                {
                    return Err(Truncated);
                }
                (head, _) => part.head = head,
            },
        }
        if self.is_plain_http() {
            self.finish_http_head(part);
        }
        Ok(())
    }

    fn translate_web_headers(
        &self,
        headers: &mut HeaderMap,
        is_base64: bool,
        has_cors_layer: bool,
    ) {
        let content_type = match is_base64 {
            true => const { HeaderValue::from_static("application/grpc-web-text+proto") },
            false => const { HeaderValue::from_static("application/grpc-web+proto") },
        };
        headers.insert(CONTENT_TYPE, content_type);
        // A router may have set it, without the trailer frame.
        headers.remove(CONTENT_LENGTH);
        let has_bypassed_layer =
            || headers.contains_key(STATUS) && !headers.contains_key(ACCESS_CONTROL_ALLOW_ORIGIN);
        if let Some(origin) =
            self.origin.as_ref().filter(|_| !has_cors_layer || has_bypassed_layer())
        {
            cors::allow_and_expose(headers, origin.clone());
        }
    }

    /// Replaces a gRPC response, which is usually the server's own status or that of a router.
    fn build_http_error(&self, head: ResponseHeaders) -> ResponsePart {
        let (_, mut headers) = head.into_parts();
        let status = map_code_to_status(read_code(&headers).unwrap_or(Code::Ok));
        let body = match read_message(&headers) {
            message if message.is_empty() => Bytes::new(),
            message => format!("{message}\n").into(),
        };
        if let Some(pushback) = Pushback::read(&headers) {
            headers.insert(RETRY_AFTER, round_up_to_seconds(pushback).into());
        } else if status == StatusCode::SERVICE_UNAVAILABLE {
            headers.insert(RETRY_AFTER, 1.into());
        }
        for name in [STATUS, MESSAGE, Status::GRPC_STATUS_DETAILS, PUSHBACK] {
            headers.remove(name);
        }
        if let Some(origin) = &self.origin
            && !headers.contains_key(ACCESS_CONTROL_ALLOW_ORIGIN)
        {
            cors::allow_and_expose(&mut headers, origin.clone());
        }
        headers
            .insert(CONTENT_TYPE, const { HeaderValue::from_static("text/plain; charset=utf-8") });
        headers.insert(X_CONTENT_TYPE_OPTIONS, const { HeaderValue::from_static("nosniff") });
        headers.insert(CONTENT_LENGTH, body.len().into());
        ResponsePart {
            head: Some(ResponseHeaders::Custom(status, headers)),
            chunk: (!body.is_empty()).then(|| Chunk::new(body, MemoryReservation::default())),
            end: Some((ResponseEnd::NoTrailers, map_status_to_code(status))),
        }
    }

    /// Applies the rules of HTTP that hyper applies to the responses of tonic's server.
    fn finish_http_head(&self, part: &mut ResponsePart) {
        let Some(ResponseHeaders::Custom(status, headers)) = &mut part.head else { return };
        let is_bodiless_status = matches!(status.as_u16(), ..200 | 204 | 304);
        if is_bodiless_status || !matches!(self.format, ResponseFormat::Http) {
            part.chunk = None;
            part.end = Some((ResponseEnd::NoTrailers, map_status_to_code(*status)));
        }
        if let ResponseFormat::ForwardedPreflight = self.format {
            headers.remove(CONTENT_LENGTH);
        }
        if !self.is_http2 {
            return;
        }
        while let Some((name, _)) =
            headers.iter().find(|(name, value)| is_connection_specific(name, value))
        {
            headers.remove(name.clone());
        }
        headers.entry(DATE).or_insert_with(|| {
            let date = httpdate::fmt_http_date(SystemTime::now());
            date.try_into().expect("a date is visible ASCII")
        });
    }
}

/// `Retry-After` cannot forbid a retry, and 0 would invite an immediate one.
fn round_up_to_seconds(pushback: Pushback) -> u64 {
    match pushback {
        Pushback::After(delay) => (delay.as_millis().div_ceil(1000) as u64).max(1),
        Pushback::Stop => 1,
    }
}

fn encode_trailer_frame(end: ResponseEnd) -> Option<Bytes> {
    let trailers = match end {
        ResponseEnd::Ok => return Some(Bytes::from_static(OK_TRAILER_FRAME)),
        ResponseEnd::Trailers(trailers) => trailers,
        ResponseEnd::NoTrailers => return None,
    };
    let mut frame = vec![TRAILER_FLAG; PREFIX_BYTES];
    for (name, value) in trailers.iter() {
        frame.extend(
            [name.as_str().as_bytes(), b":", value.as_bytes(), b"\r\n"].into_iter().flatten(),
        );
    }
    let length = (frame.len() - PREFIX_BYTES) as u32;
    frame[1..PREFIX_BYTES].copy_from_slice(&length.to_be_bytes());
    Some(frame.into())
}
