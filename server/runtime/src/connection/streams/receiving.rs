//! Routes received frames to their calls, and collects new calls for admission.

use http::HeaderMap;
use raincheck_http2::{ConnectionError, Event, FieldBuffer, StreamId};
use raincheck_wire::fields::build_header_map;
use tonic::Code;

use super::table::Streams;
use crate::connection::{
    incoming::{IncomingCall, IncomingCalls},
    routes::Route,
};

/// The token of a stream whose call awaits admission. Any other is its key in the table plus one.
const INCOMING_TOKEN: usize = 0;

/// So many calls are admitted, run and responded to together. More would not stay in the CPU cache.
const BATCH_CALLS: usize = 32;

/// A few received bytes can decode to many, so a batch also ends when its fields take this much
/// memory, which no other limit counts. It must hold a thousand calls whose bodies follow all their
/// headers, since a handler that starts without its body waits with tonic's 8 KiB buffer.
const MAX_BATCH_FIELD_BYTES: usize = 1 << 20;

/// What a frame does to a request.
pub(crate) enum RequestEvent<'a> {
    Data { data: &'a [u8], is_end: bool },
    Trailers(HeaderMap),
    Reset,
}

impl Streams {
    /// Consumes `input` until it is empty or `incoming` has a batch of calls.
    pub(crate) fn receive_batch(
        &mut self,
        input: &mut &[u8],
        incoming: &mut IncomingCalls,
        mut on_connection_event: impl FnMut(Event<'_>),
    ) -> Result<(), ConnectionError> {
        let mut receiving_keys = Vec::new();
        // Some clients send the headers of many calls before their bodies.
        while (incoming.calls.len() < BATCH_CALLS || incoming.incomplete_count > 0)
            && incoming.fields.byte_count() < MAX_BATCH_FIELD_BYTES
            && let Some(event) = self.http2_mut().receive(input, &mut incoming.fields)?
        {
            match event {
                Event::PingAck { .. } | Event::GoAway { .. } => on_connection_event(event),
                _ => self.apply_event(event, incoming, &mut receiving_keys),
            }
        }
        // Streams that have waited for the window get it before those that just received data.
        while let Some((_, token)) = self.http2_mut().poll_writable() {
            self.poll_stream(token - 1);
        }
        receiving_keys.into_iter().for_each(|key| self.poll_stream(key));
        Ok(())
    }

    fn apply_event(
        &mut self,
        event: Event<'_>,
        incoming: &mut IncomingCalls,
        receiving_keys: &mut Vec<usize>,
    ) {
        let IncomingCalls { calls, fields, incomplete_count } = incoming;
        let (stream_id, token, event) = match event {
            Event::Request { stream_id, block, is_end } => {
                let head = fields.get(block);
                let route =
                    self.routes.find_route(head, |uri| Route::new(uri, &self.context.server));
                *incomplete_count += usize::from(!is_end);
                let call = calls.push_mut(IncomingCall::new(stream_id, block, is_end, head, route));
                return self.translate_call(call, fields);
            }
            Event::Data { stream_id, token, data, is_end } => {
                (stream_id, token, RequestEvent::Data { data, is_end })
            }
            Event::Trailers { stream_id, token, block } => {
                (stream_id, token, RequestEvent::Trailers(build_header_map(fields.get(block), 0)))
            }
            Event::Reset { stream_id, token, .. } => (stream_id, token, RequestEvent::Reset),
            _ => return,
        };
        if token == INCOMING_TOKEN {
            return apply_to_incoming(incoming, stream_id, event);
        }
        let key = token - 1;
        if self.apply_to_stream(key, event) && receiving_keys.last() != Some(&key) {
            receiving_keys.push(key);
        }
    }

    /// Prepares `call` if it is not native gRPC. Its route then follows its method, not its URI.
    #[inline]
    pub(super) fn translate_call(&mut self, call: &mut IncomingCall, fields: &FieldBuffer) {
        let server = &self.context.server;
        if !call.info.needs_translation {
            if call.info.has_origin {
                call.check_origin(&server.http, fields);
            }
            return;
        }
        call.translate(&server.http, fields);
        let route = self.routes.find_path(call.get_method_path(), |uri| Route::new(uri, server));
        call.route = route.unwrap_or_default();
    }

    /// Returns whether the stream must be polled.
    pub(super) fn apply_to_stream(&mut self, key: usize, event: RequestEvent<'_>) -> bool {
        match (event, self.table[key].get_reader()) {
            (RequestEvent::Reset, _) => {
                self.close_stream(key, Code::Cancelled);
                return false;
            }
            (_, None) => return false,
            (RequestEvent::Trailers(trailers), Some(reader)) => reader.receive_end(Some(trailers)),
            (RequestEvent::Data { data, is_end }, Some(reader)) => {
                reader.receive_data(data);
                if is_end {
                    reader.receive_end(None);
                }
            }
        }
        true
    }
}

fn apply_to_incoming(incoming: &mut IncomingCalls, stream_id: StreamId, event: RequestEvent<'_>) {
    // A body usually follows its headers directly.
    let calls = &mut incoming.calls[..];
    let call = match calls {
        [.., last] if last.stream_id == stream_id => last,
        _ => {
            let index = calls.binary_search_by_key(&stream_id, |call| call.stream_id);
            &mut calls[index.expect("a stream that is not admitted or closed is incoming")]
        }
    };
    incoming.incomplete_count -= usize::from(call.is_incomplete());
    match event {
        RequestEvent::Data { data, is_end } => {
            call.body.extend_from_slice(data);
            call.is_request_ended = is_end;
        }
        RequestEvent::Trailers(trailers) => {
            call.trailers = Some(Box::new(trailers));
            call.is_request_ended = true;
        }
        RequestEvent::Reset => call.is_reset = true,
    }
    incoming.incomplete_count += usize::from(call.is_incomplete());
}
