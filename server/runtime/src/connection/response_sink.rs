//! The connection that responses are written to. In HTTP/2, headers that recur are encoded only once.

use std::sync::Arc;

use bytes::{Buf, Bytes};
use http::{HeaderMap, HeaderValue};
use raincheck_http2::{Connection, EncodedBlock, ErrorCode, OutgoingField, StreamClosed, StreamId};
use raincheck_wire::{
    fields::to_outgoing_field,
    refusal::{HopId, PUSHBACK},
};

use super::http1_exchange::Http1Exchange;
use crate::{
    admission::Refusal,
    call::{ResponseEnd, ResponseHeaders, ResponsePart},
    memory::ConnectionBudget,
    types::RefusalReason,
};

#[expect(clippy::large_enum_variant, reason = "a box would cost each HTTP/2 frame an indirection")]
pub(super) enum Transport {
    Http2(Connection),
    /// It has one stream at a time, whose id means nothing.
    Http1(Http1Exchange),
}

pub(super) struct ResponseSink {
    pub(super) transport: Transport,
    /// The body bytes that may still be queued in this iteration.
    pub(super) budget_bytes: usize,
    /// For a chunk that is encoded again.
    pub(super) memory_budget: Arc<ConnectionBudget>,
    plain_headers: Option<EncodedBlock>,
    ok_trailers: Option<EncodedBlock>,
    refusal: Option<Box<EncodedRefusal>>,
}

/// The latest refusal without its pushback.
struct EncodedRefusal {
    key: (RefusalReason, Option<HopId>),
    block: EncodedBlock,
}

impl ResponseSink {
    pub(super) fn new(transport: Transport, memory_budget: Arc<ConnectionBudget>) -> Self {
        Self {
            transport,
            budget_bytes: 0,
            memory_budget,
            plain_headers: None,
            ok_trailers: None,
            refusal: None,
        }
    }

    pub(super) fn is_http2(&self) -> bool {
        matches!(self.transport, Transport::Http2(_))
    }

    #[inline]
    pub(super) fn send_headers(
        &mut self,
        stream_id: StreamId,
        headers: ResponseHeaders,
        is_end: bool,
    ) -> Result<(), StreamClosed> {
        match (&mut self.transport, headers) {
            (Transport::Http2(http2), ResponseHeaders::Plain) => {
                let fields = [(":status", "200"), ("content-type", "application/grpc")];
                send_constant_fields(http2, stream_id, &mut self.plain_headers, &fields, is_end)
            }
            (Transport::Http2(http2), ResponseHeaders::Custom(status, headers)) => {
                http2.send_headers(stream_id, list_fields(status.as_str(), &headers), is_end)
            }
            (Transport::Http1(exchange), headers) => {
                let (status, headers) = headers.into_parts();
                exchange.send_headers(status, *headers, is_end);
                Ok(())
            }
        }
    }

    /// Sends as much of `data` as the peer and the budget allow, and advances it. `is_end` takes
    /// effect only if nothing remains.
    #[inline]
    pub(super) fn send_data(
        &mut self,
        stream_id: StreamId,
        data: &mut Bytes,
        is_end: bool,
    ) -> Result<(), StreamClosed> {
        match &mut self.transport {
            Transport::Http2(http2) => {
                let byte_count = data.len();
                let is_end = is_end && byte_count <= self.budget_bytes;
                // The output is a FIFO, in which a huge message would delay pings and other calls.
                http2.send_data(stream_id, &mut (&mut *data).take(self.budget_bytes), is_end)?;
                self.budget_bytes -= byte_count - data.len();
            }
            Transport::Http1(exchange) => exchange.send_data(data, is_end),
        }
        Ok(())
    }

    #[inline]
    pub(super) fn send_end(
        &mut self,
        stream_id: StreamId,
        end: ResponseEnd,
    ) -> Result<(), StreamClosed> {
        match (&mut self.transport, end) {
            (Transport::Http2(http2), ResponseEnd::Ok) => {
                let fields = [("grpc-status", "0")];
                send_constant_fields(http2, stream_id, &mut self.ok_trailers, &fields, true)
            }
            (Transport::Http2(http2), ResponseEnd::Trailers(trailers)) => {
                http2.send_headers(stream_id, to_outgoing_fields(&trailers), true)
            }
            (Transport::Http1(exchange), ResponseEnd::Trailers(trailers)) => {
                exchange.send_trailers(*trailers);
                Ok(())
            }
            _ => self.send_data(stream_id, &mut Bytes::new(), true),
        }
    }

    /// After a complete response, `NO_ERROR` tells the client to stop sending its request.
    #[inline]
    pub(super) fn reset_stream(&mut self, stream_id: StreamId, code: ErrorCode) {
        match &mut self.transport {
            Transport::Http2(http2) => http2.reset_stream(stream_id, code),
            Transport::Http1(_) if code == ErrorCode::NO_ERROR => {}
            Transport::Http1(exchange) => exchange.reset(),
        }
    }

    /// Lets the client send `byte_count` more bytes of its request.
    pub(super) fn release_capacity(&mut self, stream_id: StreamId, byte_count: usize) {
        match &mut self.transport {
            Transport::Http2(http2) => http2.release_capacity(stream_id, byte_count),
            Transport::Http1(exchange) => exchange.window_bytes += byte_count as isize,
        }
    }

    /// Responds to a native gRPC call that was refused on arrival, and closes its stream.
    pub(super) fn send_refusal(
        &mut self,
        stream_id: StreamId,
        refusal: Refusal,
        hop_id: Option<HopId>,
    ) {
        let Transport::Http2(http2) = &mut self.transport else {
            unreachable!("native gRPC over HTTP/1.1 is rejected before admission")
        };
        let key = (refusal.reason, hop_id);
        let pushback_value = HeaderValue::from(refusal.pushback);
        let pushback_name = PUSHBACK;
        let pushback = OutgoingField::literal(&pushback_name, &pushback_value);
        let cached = self.refusal.as_deref().filter(|cached| cached.key == key);
        let sent = cached.and_then(|EncodedRefusal { block, .. }| {
            http2.send_preencoded_headers(stream_id, block, Some(pushback), true)
        });
        if sent.is_none()
            && let Some(ResponseHeaders::Custom(status, mut headers)) =
                ResponsePart::trailers_only(refusal.trailers(false), hop_id).head
        {
            headers.remove(PUSHBACK);
            let fields = || list_fields(status.as_str(), &headers);
            let _ = http2.send_headers(stream_id, fields().chain([pushback]), true);
            self.refusal =
                http2.preencode(fields()).map(|block| Box::new(EncodedRefusal { key, block }));
        }
        // If the request is still open, this tells the client to stop sending it.
        http2.reset_stream(stream_id, ErrorCode::NO_ERROR);
    }
}

fn list_fields<'a>(
    status: &'a str,
    headers: &'a HeaderMap,
) -> impl Iterator<Item = OutgoingField<'a>> {
    std::iter::once(OutgoingField::indexed(":status", status)).chain(to_outgoing_fields(headers))
}

fn to_outgoing_fields(headers: &HeaderMap) -> impl Iterator<Item = OutgoingField<'_>> {
    headers.iter().map(|(name, value)| to_outgoing_field(name, value, true))
}

fn send_constant_fields(
    http2: &mut Connection,
    stream_id: StreamId,
    cache: &mut Option<EncodedBlock>,
    fields: &[(&str, &str)],
    is_end: bool,
) -> Result<(), StreamClosed> {
    let sent = cache
        .as_ref()
        .and_then(|block| http2.send_preencoded_headers(stream_id, block, None, is_end));
    sent.unwrap_or_else(|| {
        let fields = || fields.iter().map(|(name, value)| OutgoingField::indexed(*name, *value));
        http2.send_headers(stream_id, fields(), is_end)?;
        *cache = http2.preencode(fields());
        Ok(())
    })
}
