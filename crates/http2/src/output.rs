//! The bytes that wait to be written to the socket.

use std::{collections::VecDeque, io::IoSlice};

use bytes::{Buf, Bytes, BytesMut};

/// A shorter payload is copied, since a vector element would cost more and pin its allocation.
const MIN_SHARED_PAYLOAD_BYTES: usize = 4096;

/// Enough for a few small responses.
const INITIAL_TAIL_BYTES: usize = 1024;

/// Encoded frames. Write them through [`Buf`], preferably with [`Buf::chunks_vectored`].
#[derive(Debug, Default)]
pub struct Output {
    /// These precede `tail`. None is empty.
    chunks: VecDeque<Bytes>,
    chunk_bytes: usize,
    tail: BytesMut,
    written_bytes: u64,
}

impl Output {
    /// Moves all bytes into `empty`, so that they can be written without access to the connection,
    /// for which they count as written. The two exchange their allocations.
    ///
    /// # Panics
    ///
    /// If `empty` holds any bytes.
    pub fn move_into(&mut self, empty: &mut Self) {
        assert!(!empty.has_remaining(), "the destination has unwritten bytes");
        empty.written_bytes = self.end_offset();
        std::mem::swap(self, empty);
    }

    /// The buffer to append to.
    pub(crate) fn tail_mut(&mut self) -> &mut BytesMut {
        if self.tail.capacity() == 0 {
            self.tail.reserve(INITIAL_TAIL_BYTES);
        }
        &mut self.tail
    }

    /// Moves the first `byte_count` bytes of `payload` here.
    pub(crate) fn put_payload(&mut self, payload: &mut impl Buf, byte_count: usize) {
        if byte_count < MIN_SHARED_PAYLOAD_BYTES {
            bytes::BufMut::put(&mut self.tail, payload.take(byte_count));
            return;
        }
        self.chunk_bytes += self.tail.len() + byte_count;
        // The tail holds at least this payload's frame header.
        self.chunks.push_back(self.tail.split().freeze());
        self.chunks.push_back(payload.copy_to_bytes(byte_count));
    }

    /// The stream offset up to which the owner has written.
    pub(crate) fn written_offset(&self) -> u64 {
        self.written_bytes
    }

    /// The stream offset of the next byte to be appended.
    pub(crate) fn end_offset(&self) -> u64 {
        self.written_bytes + self.remaining() as u64
    }

    pub(crate) fn release_memory(&mut self) {
        if !self.has_remaining() {
            *self = Self { written_bytes: self.written_bytes, ..Self::default() };
        }
    }
}

impl Buf for Output {
    fn remaining(&self) -> usize {
        self.chunk_bytes + self.tail.len()
    }

    fn chunk(&self) -> &[u8] {
        self.chunks.front().map_or(&self.tail, |chunk| chunk)
    }

    fn chunks_vectored<'a>(&'a self, slices: &mut [IoSlice<'a>]) -> usize {
        let tail = Some(&self.tail[..]).filter(|tail| !tail.is_empty());
        let chunks = self.chunks.iter().map(|chunk| &chunk[..]).chain(tail);
        slices.iter_mut().zip(chunks).map(|(slice, chunk)| *slice = IoSlice::new(chunk)).count()
    }

    fn advance(&mut self, mut byte_count: usize) {
        self.written_bytes += byte_count as u64;
        self.chunk_bytes = self.chunk_bytes.saturating_sub(byte_count);
        while let Some(chunk) = self.chunks.pop_front_if(|chunk| chunk.len() <= byte_count) {
            byte_count -= chunk.len();
        }
        match self.chunks.front_mut() {
            Some(chunk) => chunk.advance(byte_count),
            None => self.tail.advance(byte_count),
        }
    }
}
