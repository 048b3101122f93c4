//! Decodes the body of an `application/grpc-web-text` request.

use std::{
    pin::Pin,
    task::{Context, Poll, ready},
};

use base64::{Engine, engine::general_purpose::STANDARD_PAD_INDIFFERENT};
use bytes::Bytes;
use http_body::{Body, Frame};
use tonic::Status;

const GROUP_BYTES: usize = 4;

/// A client may encode each part of a body separately, so padding can follow any group.
pub(crate) fn decode_base64(mut text: &[u8]) -> Result<Vec<u8>, Status> {
    let mut decoded = Vec::new();
    while !text.is_empty() {
        let padding_index = text.iter().position(|byte| *byte == b'=').unwrap_or(text.len());
        let part;
        (part, text) =
            text.split_at((padding_index + 1).next_multiple_of(GROUP_BYTES).min(text.len()));
        STANDARD_PAD_INDIFFERENT.decode_vec(part, &mut decoded).map_err(|error| {
            Status::internal(format!("the grpc-web-text body is not base64: {error}"))
        })?;
    }
    Ok(decoded)
}

pub(crate) struct Base64Body<B> {
    encoded: B,
    /// Between polls, this is less than one group.
    undecoded: Vec<u8>,
}

impl<B> Base64Body<B> {
    pub(crate) fn new(encoded: B) -> Self {
        Self { encoded, undecoded: Vec::new() }
    }
}

impl<B: Body<Data = Bytes, Error = Status> + Unpin> Body for Base64Body<B> {
    type Data = Bytes;
    type Error = Status;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, Status>>> {
        let Self { encoded, undecoded } = &mut *self;
        let byte_count = match ready!(Pin::new(encoded).poll_frame(cx)).transpose()? {
            Some(frame) => {
                undecoded.extend_from_slice(&frame.into_data().unwrap_or_default());
                undecoded.len() / GROUP_BYTES * GROUP_BYTES
            }
            None if undecoded.is_empty() => return Poll::Ready(None),
            None => undecoded.len(),
        };
        let decoded = decode_base64(undecoded.drain(..byte_count).as_slice())?;
        Poll::Ready(Some(Ok(Frame::data(decoded.into()))))
    }
}
