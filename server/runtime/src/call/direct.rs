//! Direct dispatch: decodes a unary request, calls its handler and encodes the response, with no
//! tower service, body or codec buffer in between.
//!
//! It takes only the common case. A request that is compressed, too large or not yet complete goes
//! to the same service through tower, so that tonic alone has the rules for those.

use std::sync::Arc;

use bytes::{BufMut, Bytes};
use futures_util::future::BoxFuture;
use http::{HeaderMap, StatusCode, header::CONTENT_TYPE};
use prost::Message;
use raincheck_wire::framing::{PREFIX_BYTES, encode_prefix};
use tonic::{Code, Request, Response, Status, metadata::GRPC_CONTENT_TYPE};

use super::{
    response::{Chunk, ResponseEnd, ResponseHeaders, ResponsePart},
    shared::{SharedCall, Task},
};

/// tonic's default for `max_decoding_message_size`.
pub(crate) const DEFAULT_MAX_REQUEST_BYTES: usize = 4 << 20;

/// The metadata that tonic removes from a response, apart from `content-type`.
const RESERVED_METADATA: [&str; 4] = ["te", "grpc-message", "grpc-message-type", "grpc-status"];

/// A unary method of a service trait.
pub type UnaryHandler<T, Input, Output> =
    for<'a> fn(&'a Arc<T>, Request<Input>) -> BoxFuture<'a, Result<Response<Output>, Status>>;

/// The settings of a generated server that direct dispatch must observe.
#[derive(Clone, Copy, Debug)]
pub struct MessageSettings {
    /// `max_decoding_message_size`.
    pub max_request_bytes: Option<usize>,
    /// `max_encoding_message_size`.
    pub max_response_bytes: Option<usize>,
    /// Whether `send_compressed` has enabled an encoding.
    pub compresses_responses: bool,
}

/// The direct entry point of one unary method.
#[derive(Clone)]
pub struct UnaryMethod {
    pub(crate) path: &'static str,
    settings: MessageSettings,
    pub(crate) dispatch: Arc<dyn DirectDispatch>,
}

/// A [`UnaryMethod`]'s handler, with its types erased.
pub(crate) trait DirectDispatch: Send + Sync {
    /// `request` holds one encoded message without its prefix. No user code runs until the task is
    /// first polled.
    fn new_call_task(self: Arc<Self>, request: Request<Bytes>, call: Arc<SharedCall>) -> Task;

    /// Returns a copy with a reference count of its own.
    fn duplicate(&self) -> Arc<dyn DirectDispatch>;
}

struct TypedMethod<T, Input, Output> {
    service: Arc<T>,
    handler: UnaryHandler<T, Input, Output>,
    max_response_bytes: usize,
}

impl UnaryMethod {
    /// Serves `path`, such as `/package.Service/Method`, with `handler` of `service`.
    pub fn new<T, Input, Output>(
        path: &'static str,
        settings: MessageSettings,
        service: Arc<T>,
        handler: UnaryHandler<T, Input, Output>,
    ) -> Self
    where
        T: Send + Sync + 'static,
        Input: Message + Default + 'static,
        Output: Message + 'static,
    {
        let max_response_bytes =
            settings.max_response_bytes.unwrap_or(usize::MAX).min(u32::MAX as usize);
        Self {
            path,
            settings,
            dispatch: Arc::new(TypedMethod { service, handler, max_response_bytes }),
        }
    }

    /// Returns a copy for one connection, so that its calls share no reference count with the calls
    /// on other cores.
    pub(crate) fn duplicate(&self) -> Self {
        Self { dispatch: self.dispatch.duplicate(), ..*self }
    }

    /// Whether a call can be dispatched directly. `body` is its one message, with the prefix.
    pub(crate) fn accepts(&self, body: &[u8], accepts_compression: bool) -> bool {
        let max_request_bytes =
            self.settings.max_request_bytes.unwrap_or(DEFAULT_MAX_REQUEST_BYTES);
        body[0] == 0
            && body.len() - PREFIX_BYTES <= max_request_bytes
            && !(accepts_compression && self.settings.compresses_responses)
    }
}

impl<T, Input, Output> DirectDispatch for TypedMethod<T, Input, Output>
where
    T: Send + Sync + 'static,
    Input: Message + Default + 'static,
    Output: Message + 'static,
{
    fn new_call_task(self: Arc<Self>, request: Request<Bytes>, call: Arc<SharedCall>) -> Task {
        Box::pin(async move {
            let result = match decode_request(request) {
                Ok(request) => (self.handler)(&self.service, request).await,
                Err(status) => Err(status),
            };
            // The response is dropped here, so a hold inside it ends before the status is decided.
            let encoded =
                result.and_then(|response| encode_response(response, self.max_response_bytes));
            publish_response(encoded, &call);
        })
    }

    fn duplicate(&self) -> Arc<dyn DirectDispatch> {
        Arc::new(Self { service: self.service.clone(), ..*self })
    }
}

fn decode_request<M: Message + Default>(request: Request<Bytes>) -> Result<Request<M>, Status> {
    let (metadata, extensions, bytes) = request.into_parts();
    let message = M::decode(bytes).map_err(|error| Status::internal(error.to_string()))?;
    Ok(Request::from_parts(metadata, extensions, message))
}

fn encode_response(
    response: Response<impl Message>,
    max_bytes: usize,
) -> Result<(ResponseHeaders, Bytes), Status> {
    let (metadata, message, _) = response.into_parts();
    let length = message.encoded_len();
    if length > max_bytes {
        return Err(Status::resource_exhausted(format!(
            "the response has {length} bytes, but max_encoding_message_size is {max_bytes}"
        )));
    }
    let mut body = Vec::with_capacity(PREFIX_BYTES + length);
    body.put_slice(&encode_prefix(length as u32, false));
    // `encode` would compute the length again.
    message.encode_raw(&mut body);
    let headers = match metadata.is_empty() {
        true => ResponseHeaders::Plain,
        false => build_headers(metadata.into_headers()),
    };
    Ok((headers, body.into()))
}

fn build_headers(mut metadata: HeaderMap) -> ResponseHeaders {
    for name in RESERVED_METADATA {
        metadata.remove(name);
    }
    metadata.insert(CONTENT_TYPE, GRPC_CONTENT_TYPE);
    ResponseHeaders::new(StatusCode::OK, metadata)
}

fn publish_response(encoded: Result<(ResponseHeaders, Bytes), Status>, call: &SharedCall) {
    let mut part = match encoded {
        Ok((_, body)) if !call.can_start_response(body.len()) => return call.shed_response(),
        Ok((headers, body)) => {
            let reservation = call.connection.force_reserve(body.len());
            ResponsePart {
                head: Some(headers),
                chunk: Some(Chunk::new(body, reservation)),
                end: Some((ResponseEnd::Ok, Code::Ok)),
            }
        }
        Err(status) => {
            let (parts, ()) = status.into_http().into_parts();
            let head = Some(ResponseHeaders::new(parts.status, parts.headers));
            let mut part = ResponsePart { head, chunk: None, end: None };
            part.end_from_handler(None);
            part
        }
    };
    call.publish_response_part(&mut part);
}
