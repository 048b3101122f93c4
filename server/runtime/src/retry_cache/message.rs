//! Fully buffered requests and responses.

use std::{
    future::poll_fn,
    pin::Pin,
    task::{Context, Poll},
};

use bytes::Bytes;
use http::{HeaderMap, HeaderValue, Response, StatusCode};
use http_body::{Body as _, Frame};
use raincheck_wire::framing::PREFIX_BYTES;
use tonic::{Status, body::Body};

/// A body in an exactly sized buffer, so that it does not keep tonic's larger buffers alive.
#[derive(Clone)]
pub(super) struct BufferedBody {
    pub(super) data: Bytes,
    trailers: Option<HeaderMap>,
}

impl BufferedBody {
    pub(super) async fn read_request(body: Body, max_bytes: usize) -> Result<Self, Status> {
        Self::read(body, max_bytes.saturating_add(PREFIX_BYTES)).await?.ok_or_else(|| {
            Status::resource_exhausted(format!(
                "a keyed request may be at most {max_bytes} bytes (max_request_bytes)"
            ))
        })
    }

    /// Returns `None` if `body` is larger than `max_bytes`.
    async fn read(mut body: Body, max_bytes: usize) -> Result<Option<Self>, Status> {
        let mut data = Vec::new();
        let mut trailers = None;
        while let Some(frame) = poll_fn(|cx| Pin::new(&mut body).poll_frame(cx)).await {
            match frame?.into_data() {
                Ok(chunk) if data.len() + chunk.len() > max_bytes => return Ok(None),
                Ok(chunk) => data.extend_from_slice(&chunk),
                Err(frame) => trailers = frame.into_trailers().ok(),
            }
        }
        Ok(Some(Self { data: data.into_boxed_slice().into(), trailers }))
    }
}

impl http_body::Body for BufferedBody {
    type Data = Bytes;
    type Error = Status;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        _: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, Status>>> {
        Poll::Ready(match self.data.is_empty() {
            false => Some(Ok(Frame::data(std::mem::take(&mut self.data)))),
            true => self.trailers.take().map(Frame::trailers).map(Ok),
        })
    }

    fn is_end_stream(&self) -> bool {
        self.data.is_empty() && self.trailers.is_none()
    }
}

pub(super) struct CachedResponse {
    status: StatusCode,
    headers: CompactHeaders,
    data: Bytes,
    trailers: Option<CompactHeaders>,
}

/// Much smaller than a `HeaderMap`.
type CompactHeaders = Box<[(http::HeaderName, HeaderValue)]>;

impl CachedResponse {
    pub(super) async fn read(response: Response<Body>) -> Result<Self, Status> {
        let (parts, body) = response.into_parts();
        let body = BufferedBody::read(body, u32::MAX as usize).await?;
        let body =
            body.ok_or_else(|| Status::internal("the retry cache supports only unary responses"))?;
        let headers = copy_headers(&parts.headers);
        let trailers = body.trailers.as_ref().map(copy_headers);
        Ok(Self { status: parts.status, headers, data: body.data, trailers })
    }

    pub(super) fn is_ok(&self) -> bool {
        let last = self.trailers.as_ref().unwrap_or(&self.headers);
        last.iter().any(|(name, value)| name == Status::GRPC_STATUS && value == "0")
    }

    pub(super) fn size_bytes(&self) -> usize {
        let headers = self.headers.iter().chain(self.trailers.iter().flatten());
        let sizes =
            headers.map(|header| size_of_val(header) + header.0.as_str().len() + header.1.len());
        size_of::<Self>() + self.data.len() + sizes.sum::<usize>()
    }

    pub(super) fn to_response(&self) -> Response<Body> {
        let map = |headers: &CompactHeaders| headers.iter().cloned().collect();
        let body =
            BufferedBody { data: self.data.clone(), trailers: self.trailers.as_ref().map(map) };
        let mut response = Response::new(Body::new(body));
        *response.status_mut() = self.status;
        *response.headers_mut() = map(&self.headers);
        response
    }
}

/// Copies the values, since one that a handler took from its request is a slice of a read buffer.
fn copy_headers(map: &HeaderMap) -> CompactHeaders {
    let copy = |value: &HeaderValue| {
        let mut copy = HeaderValue::from_bytes(value.as_bytes()).unwrap_or_else(|_| value.clone());
        copy.set_sensitive(value.is_sensitive());
        copy
    };
    map.iter().map(|(name, value)| (name.clone(), copy(value))).collect()
}

#[cfg(test)]
#[tokio::test]
async fn cached_response_retains_no_source_buffer() {
    let buffer = Bytes::from(vec![b'x'; 8192]);
    let mut response =
        Response::new(Body::new(BufferedBody { data: buffer.slice(..9), trailers: None }));
    response.headers_mut().insert("a", HeaderValue::from_maybe_shared(buffer.slice(..9)).unwrap());
    let cached = CachedResponse::read(response).await.unwrap();
    assert!(buffer.is_unique() && cached.data == "xxxxxxxxx");
}
