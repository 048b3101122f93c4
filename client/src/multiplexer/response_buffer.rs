//! The part of a response that has arrived, and that its call has not read.

use std::collections::VecDeque;

use bytes::{Bytes, BytesMut};
use http::HeaderMap;
use raincheck_http2::{BlockId, FieldBuffer};
use raincheck_wire::{
    connect::{StreamError, StreamEvent},
    fields::build_header_map,
    framing::COPY_BELOW_BYTES,
};

/// A buffer that has stored no more than this keeps its allocations for the next stream.
const MAX_RETAINED_BYTES: usize = 2048;

/// tonic adds a unary response's trailers to its headers.
const TYPICAL_TRAILER_COUNT: usize = 2;

/// The trailers, if the response has any, or why it is incomplete.
pub(super) type ResponseEnd<Trailers = HeaderMap> = Result<Option<Trailers>, StreamError>;

/// One read from the socket.
pub(super) struct Input {
    pub(super) bytes: Bytes,
    /// Counts the connection's reads.
    pub(super) sequence: u64,
}

/// The stream's receive window limits its size.
#[derive(Default)]
pub(super) struct ResponseBuffer {
    fields: FieldBuffer,
    head: Option<(u16, BlockId)>,
    /// Slices of one [`Input`] and the data between them. They precede `copied`.
    chunks: VecDeque<Bytes>,
    input_sequence: u64,
    /// Small frames are concatenated, so that memory follows their bytes and not their number.
    copied: BytesMut,
    total_data_bytes: usize,
    end: Option<ResponseEnd<BlockId>>,
}

impl ResponseBuffer {
    /// Stores `event`, which refers to `input` and `fields`.
    pub(super) fn push(&mut self, event: StreamEvent<'_>, input: &Input, fields: &FieldBuffer) {
        self.end = match event {
            StreamEvent::Headers { status, block, is_end } => {
                self.head = Some((status, self.fields.copy_block(fields.get(block))));
                is_end.then_some(Ok(None))
            }
            StreamEvent::Data { data, is_end } => {
                self.push_data(data, input);
                is_end.then_some(Ok(None))
            }
            StreamEvent::Trailers(block) => {
                Some(Ok(Some(self.fields.copy_block(fields.get(block)))))
            }
            StreamEvent::Failed(error) => Some(Err(error)),
        };
    }

    /// A slice retains the whole read buffer, so a call that reads slowly may hold only one.
    fn push_data(&mut self, data: &[u8], input: &Input) {
        self.total_data_bytes += data.len();
        let may_slice = self.chunks.is_empty() || self.input_sequence == input.sequence;
        if data.len() < COPY_BELOW_BYTES || !may_slice {
            return self.copied.extend_from_slice(data);
        }
        if !self.copied.is_empty() {
            self.chunks.push_back(self.copied.split().freeze());
        }
        self.chunks.push_back(input.bytes.slice_ref(data));
        self.input_sequence = input.sequence;
    }

    pub(super) fn fail(&mut self, error: StreamError) {
        self.end = Some(Err(error));
    }

    /// Returns the HTTP status and the headers.
    pub(super) fn take_head(&mut self) -> Option<(u16, HeaderMap)> {
        let (status, block) = self.head.take()?;
        Some((status, build_header_map(self.fields.get(block), TYPICAL_TRAILER_COUNT)))
    }

    pub(super) fn take_data(&mut self) -> Option<Bytes> {
        let take_copied = || (!self.copied.is_empty()).then(|| self.copied.split().freeze());
        self.chunks.pop_front().or_else(take_copied)
    }

    /// Returns the end once all data before it has been taken.
    pub(super) fn take_end(&mut self) -> Option<ResponseEnd> {
        let end = self.end.take_if(|_| self.chunks.is_empty() && self.copied.is_empty())?;
        Some(end.map(|block| block.map(|block| build_header_map(self.fields.get(block), 0))))
    }

    pub(super) fn clear(&mut self) {
        if self.total_data_bytes + self.fields.byte_count() > MAX_RETAINED_BYTES {
            return *self = Self::default();
        }
        self.fields.clear();
        self.head = None;
        self.chunks.clear();
        self.copied.clear();
        self.total_data_bytes = 0;
        self.end = None;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn data_keeps_its_order_and_retains_one_input() {
        let mut buffer = ResponseBuffer::default();
        let inputs = [1, 2, 3].map(|sequence| Input {
            bytes: std::iter::repeat_with(|| fastrand::u8(..)).take(20_000).collect(),
            sequence,
        });
        for input in &inputs {
            for range in [0..10, 10..9000, 9000..9001, 9001..20_000] {
                let event = StreamEvent::Data { data: &input.bytes[range], is_end: false };
                buffer.push(event, input, &FieldBuffer::default());
            }
        }
        buffer.fail(StreamError::Cancelled);
        assert!(buffer.take_end().is_none());
        assert_eq!(inputs.each_ref().map(|input| input.bytes.is_unique()), [false, true, true]);
        let received: Vec<_> = std::iter::from_fn(|| buffer.take_data()).collect();
        assert_eq!(received.concat(), inputs.map(|input| input.bytes).concat());
        assert_eq!(buffer.take_end(), Some(Err(StreamError::Cancelled)));
    }
}
