//! A call that has been read but not yet admitted.
//!
//! Its fields stay in the connection's `FieldBuffer`. A `HeaderMap` is built only if the call is
//! admitted, or if a hook or a trace needs one.

use std::{
    mem,
    panic::{AssertUnwindSafe, catch_unwind},
    sync::Arc,
    time::Duration,
};

use bytes::{Buf, Bytes};
use http::{Extensions, HeaderMap, Method, StatusCode, Uri, Version, request::Parts};
use raincheck_http2::{BlockId, FieldBlock, FieldBuffer, StreamId};
use raincheck_wire::{
    fields::{MAX_FIELD_COUNT, build_header_map},
    framing::{PREFIX_BYTES, Scanner, is_native_grpc},
    refusal::HopId,
    timeout, trace,
};
use tonic::{Code, Status, metadata::MetadataMap};

use super::{
    response_writer::ResponseWriter,
    routes::Route,
    socket::Peer,
    translation::{
        BodyFormat, Rejection, Translation, check_origin, decode_base64, translate_request,
    },
};
use crate::{
    call::UnaryMethod,
    config::{Hooks, HttpConfig},
    telemetry::Trace,
    types::{Caller, PREFLIGHT_PATH, UnauthenticatedPreflight},
};

/// The memory of a header map's entry, beyond its name and value.
const HEADER_OVERHEAD_BYTES: usize = 112;

/// The limit of a `HeaderName`.
const MAX_NAME_BYTES: usize = u16::MAX as usize;

/// Calls that are read and not yet admitted, in order of stream id, with their fields.
#[derive(Default)]
pub(super) struct IncomingCalls {
    pub(super) calls: Vec<IncomingCall>,
    pub(super) fields: FieldBuffer,
    /// The calls whose request has neither ended nor been reset.
    pub(super) incomplete_count: usize,
}

impl IncomingCalls {
    pub(super) fn clear(&mut self) {
        self.calls.clear();
        self.fields.clear();
        self.incomplete_count = 0;
    }
}

pub(super) struct IncomingCall {
    pub(super) stream_id: StreamId,
    pub(super) info: RequestInfo,
    /// As much of the body as has arrived.
    pub(super) body: Vec<u8>,
    pub(super) trailers: Option<Box<HeaderMap>>,
    pub(super) is_request_ended: bool,
    pub(super) is_reset: bool,
    pub(super) route: Arc<Route>,
    block: BlockId,
    head: Option<Box<Parts>>,
    /// `None` for native gRPC, and for a request that is rejected.
    translation: Option<Box<Translation>>,
}

/// What admission needs from a request's headers.
#[derive(Default)]
pub(super) struct RequestInfo {
    pub(super) timeout: Option<Duration>,
    pub(super) is_retry: bool,
    pub(super) hop_id: Option<HopId>,
    pub(super) header_bytes: usize,
    /// Set if one of the server's hooks identifies the caller.
    pub(super) caller: Option<Caller>,
    /// Set if the server responds by itself, as to a malformed or unauthenticated request.
    pub(super) error: Option<Status>,
    /// The HTTP status to respond with. A request that is not gRPC must not get 200.
    pub(super) http_status: StatusCode,
    /// The request is well-formed, but is not native gRPC.
    pub(super) needs_translation: bool,
    /// Only a browser, or a proxy for one, sends `Origin`.
    pub(super) has_origin: bool,
    has_trace_context: bool,
    has_encoding: bool,
    accepts_compression: bool,
}

impl IncomingCall {
    pub(super) fn new(
        stream_id: StreamId,
        block: BlockId,
        is_request_ended: bool,
        fields: FieldBlock<'_>,
        route: Option<Arc<Route>>,
    ) -> Self {
        let is_post = fields.method().is_some_and(|method| method.value == b"POST");
        let pairs = fields.fields().map(|field| (field.name, field.value));
        Self {
            stream_id,
            info: RequestInfo::parse(pairs, route.as_ref().map(|route| &route.uri), is_post),
            body: Vec::new(),
            trailers: None,
            is_request_ended,
            is_reset: false,
            route: route.unwrap_or_default(),
            block,
            head: None,
            translation: None,
        }
    }

    /// The call must be [translated](Self::translate), and `route` is replaced after that.
    pub(super) fn from_http1(head: Parts, body: Vec<u8>, is_request_ended: bool) -> Self {
        let pairs = head.headers.iter().map(|(name, value)| (name.as_ref(), value.as_bytes()));
        Self {
            stream_id: StreamId::default(),
            info: RequestInfo::parse(pairs, Some(&head.uri), false),
            body,
            trailers: None,
            is_request_ended,
            is_reset: false,
            route: Arc::default(),
            block: BlockId::default(),
            head: Some(Box::new(head)),
            translation: None,
        }
    }

    /// Prepares a request that is not native gRPC, or rejects it.
    #[inline(never)]
    pub(super) fn translate(&mut self, config: &HttpConfig, fields: &FieldBuffer) {
        let has_body = !self.is_request_ended || !self.body.is_empty();
        match translate_request(self.get_head(fields), has_body, config) {
            Ok(translation) => {
                if translation
                    .response
                    .as_ref()
                    .is_some_and(|response| response.is_accepted_preflight())
                {
                    self.info.error = Some(Status::ok(""));
                }
                self.translation = Some(Box::new(translation));
            }
            Err(rejection) => self.info.reject(rejection),
        }
    }

    /// Rejects native gRPC from a page whose origin is not listed. A page of the server's own origin
    /// can send that without a preflight.
    #[cold]
    pub(super) fn check_origin(&mut self, config: &HttpConfig, fields: &FieldBuffer) {
        if let Err(rejection) = check_origin(self.get_head(fields), config) {
            self.info.reject(rejection);
        }
    }

    /// The path by which admission and metrics know the call's method.
    #[inline]
    pub(super) fn get_method_path(&self) -> &str {
        let translated =
            self.translation.as_ref().and_then(|translation| translation.method_path.as_deref());
        translated.unwrap_or_else(|| self.uri().path())
    }

    pub(super) fn is_translated(&self) -> bool {
        self.translation.is_some()
    }

    pub(super) fn is_preflight(&self) -> bool {
        self.is_translated() && self.get_method_path() == PREFLIGHT_PATH
    }

    #[inline]
    pub(super) fn take_response_writer(&mut self) -> ResponseWriter {
        let translator =
            self.translation.as_mut().and_then(|translation| translation.response.take());
        ResponseWriter::new(self.stream_id, self.info.hop_id, translator)
    }

    /// Decodes a base64 body that is complete. Returns the format that the body then has, and
    /// whether it needs no reader.
    #[inline]
    pub(super) fn prepare_body(&mut self) -> (BodyFormat, bool) {
        let has_ended = self.is_request_ended && self.trailers.is_none();
        match self.translation.as_ref().map(|translation| translation.body_format) {
            Some(BodyFormat::Opaque) => return (BodyFormat::Opaque, has_ended),
            Some(BodyFormat::Base64) => match has_ended.then(|| decode_base64(&self.body)) {
                Some(Ok(decoded)) => self.body = decoded,
                _ => return (BodyFormat::Base64, false),
            },
            Some(BodyFormat::Messages) | None => {}
        }
        (BodyFormat::Messages, self.is_complete_unary())
    }

    /// A hook may have replaced it.
    pub(super) fn uri(&self) -> &Uri {
        self.head.as_ref().map_or(&self.route.uri, |head| &head.uri)
    }

    pub(super) fn is_incomplete(&self) -> bool {
        !self.is_request_ended && !self.is_reset
    }

    /// Returns the call's method if it can be dispatched directly. The body must be
    /// [complete](Self::is_complete_unary).
    pub(super) fn find_unary_method(&self) -> Option<&UnaryMethod> {
        self.route.unary_method.as_ref().filter(|method| {
            !self.info.has_encoding
                && method.accepts(&self.body, self.info.accepts_compression)
                && self.head.as_ref().is_none_or(|head| head.uri.path() == method.path)
        })
    }

    /// Whether the body is one message and has ended, as that of a unary call does.
    fn is_complete_unary(&self) -> bool {
        let mut rest = &self.body[..];
        let first_length = Scanner::default().next_length(&mut rest);
        self.is_request_ended
            && self.trailers.is_none()
            && first_length.is_some_and(|length| length as usize == rest.len())
    }

    /// Runs the user's hooks, which may read the peer's address and certificates. A preflight that
    /// the server has accepted needs none.
    pub(super) fn run_hooks(&mut self, hooks: &Hooks, peer: &Peer, fields: &FieldBuffer) {
        if self.info.error.as_ref().is_some_and(|status| status.code() == Code::Ok) {
            return;
        }
        let preflight_uri = self
            .translation
            .as_mut()
            .and_then(|translation| translation.unauthenticated_uri.take());
        let head = self.get_head(fields);
        (peer.add_extensions)(&mut head.extensions);
        let identified = catch_unwind(AssertUnwindSafe(|| hooks.identify_caller(head)));
        match identified.unwrap_or_else(|_| Err(Status::internal("a hook of the server panicked")))
        {
            Ok(caller) => self.info.caller = caller,
            Err(_) if let Some(uri) = preflight_uri => {
                head.uri = uri;
                head.extensions.insert(UnauthenticatedPreflight);
            }
            Err(status) => _ = self.info.error.get_or_insert(status),
        }
    }

    #[inline]
    pub(super) fn begin_trace(
        &mut self,
        hooks: &Hooks,
        peer: &Peer,
        fields: &FieldBuffer,
    ) -> Option<Trace> {
        if hooks.sampler.is_none() && !self.info.has_trace_context {
            return None;
        }
        let parent = match self.info.has_trace_context {
            true => trace::extract(&self.get_head(fields).headers),
            false => None,
        };
        let begin = || {
            Trace::begin(hooks.sampler.as_deref(), parent, self.uri(), &peer.caller, peer.address)
        };
        // The sampler is the user's, and the call already has its permit.
        catch_unwind(AssertUnwindSafe(begin)).ok()?
    }

    pub(super) fn take_body(&mut self) -> Bytes {
        mem::take(&mut self.body).into_boxed_slice().into()
    }

    /// Returns a request that holds the body's one message.
    pub(super) fn take_unary_request(&mut self, fields: &FieldBuffer) -> tonic::Request<Bytes> {
        let (headers, extensions) = match self.head.take() {
            Some(head) => (head.headers, head.extensions),
            None => (build_header_map(fields.get(self.block), 0), Extensions::new()),
        };
        let mut message = self.take_body();
        message.advance(PREFIX_BYTES);
        tonic::Request::from_parts(MetadataMap::from_headers(headers), extensions, message)
    }

    pub(super) fn take_head(&mut self, fields: &FieldBuffer) -> Parts {
        if let Some(head) = self.head.take() {
            return *head;
        }
        let block = fields.get(self.block);
        let (mut head, ()) = http::Request::new(()).into_parts();
        let method = block.method().and_then(|field| Method::from_bytes(field.value).ok());
        head.method = method.unwrap_or_default();
        head.uri = self.route.uri.clone();
        head.version = Version::HTTP_2;
        head.headers = build_header_map(block, 0);
        head
    }

    fn get_head(&mut self, fields: &FieldBuffer) -> &mut Parts {
        let head = self.head.take().unwrap_or_else(|| Box::new(self.take_head(fields)));
        self.head.insert(head)
    }
}

impl RequestInfo {
    #[inline]
    fn parse<'a>(
        fields: impl Iterator<Item = (&'a [u8], &'a [u8])>,
        uri: Option<&Uri>,
        is_http2_post: bool,
    ) -> Self {
        let mut info =
            Self { header_bytes: uri.map_or(0, |uri| uri.path().len()), ..Self::default() };
        let mut is_grpc = None;
        let mut is_too_large = false;
        for (index, (name, value)) in fields.enumerate() {
            info.header_bytes += name.len() + value.len() + HEADER_OVERHEAD_BYTES;
            is_too_large |= index >= MAX_FIELD_COUNT || name.len() > MAX_NAME_BYTES;
            match name {
                b"content-type" => _ = is_grpc.get_or_insert(is_native_grpc(value)),
                b"grpc-timeout" => match timeout::parse(value) {
                    Ok(timeout) => info.timeout = Some(timeout),
                    Err(error) => info.error = Some(Status::internal(error.to_string())),
                },
                b"grpc-previous-rpc-attempts" => info.is_retry |= value != b"0",
                b"raincheck-unexecuted-attempts" => info.is_retry = true,
                b"user-agent" => info.hop_id = HopId::from_user_agent(value),
                b"grpc-encoding" => info.has_encoding |= value != b"identity",
                b"grpc-accept-encoding" => info.accepts_compression = true,
                b"origin" => info.has_origin = true,
                b"traceparent" | b"baggage" => info.has_trace_context = true,
                _ => {}
            }
        }
        if uri.is_none() {
            info.reject(Rejection::invalid(
                StatusCode::BAD_REQUEST,
                ":path is not a valid URI path",
            ));
        } else if is_too_large {
            let message = "the request has too much metadata";
            info.reject(Rejection::invalid(StatusCode::REQUEST_HEADER_FIELDS_TOO_LARGE, message));
        } else {
            info.needs_translation = !(is_http2_post && is_grpc == Some(true));
        }
        info
    }

    fn reject(&mut self, Rejection(http_status, status): Rejection) {
        self.http_status = http_status;
        self.error = Some(status);
    }
}
