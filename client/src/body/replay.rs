//! Buffers a request's body so that retries and hedges can send it again.

use std::{
    pin::Pin,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
    task::{Context, Poll, ready},
};

use bytes::Bytes;
use http_body::Body as _;
use raincheck_wire::framing::COPY_BELOW_BYTES;
use smallvec::SmallVec;
use tonic::{Status, body::Body};

use super::size_limit::SizeLimit;

/// Limits the request bytes that a channel buffers, for each call and in total.
pub(crate) struct ReplayBudget {
    bytes_per_call: usize,
    available_bytes: AtomicUsize,
}

impl ReplayBudget {
    pub(crate) fn new(bytes_per_call: usize, total_bytes: usize) -> Self {
        Self { bytes_per_call, available_bytes: total_bytes.into() }
    }
}

/// The bytes that one call has reserved from the budget. Dropping it releases them.
struct ReplayReservation {
    budget: Arc<ReplayBudget>,
    bytes: usize,
}

impl ReplayReservation {
    fn try_grow(&mut self, bytes: usize) -> bool {
        let available = &self.budget.available_bytes;
        let is_reserved = self.bytes + bytes <= self.budget.bytes_per_call
            && available
                .try_update(Relaxed, Relaxed, |available| available.checked_sub(bytes))
                .is_ok();
        self.bytes += if is_reserved { bytes } else { 0 };
        is_reserved
    }
}

impl Drop for ReplayReservation {
    fn drop(&mut self) {
        self.budget.available_bytes.fetch_add(self.bytes, Relaxed);
    }
}

pub(crate) struct ReplayBuffer {
    /// `None` once the body has ended.
    source: Option<Body>,
    limit: SizeLimit,
    chunks: SmallVec<Bytes, 1>,
    /// The index of `chunks[0]` in the body.
    discarded_count: usize,
    /// `None` once the call is committed to one attempt.
    reservation: Option<ReplayReservation>,
}

impl ReplayBuffer {
    pub(crate) fn new(source: Body, limit: SizeLimit, budget: Arc<ReplayBudget>) -> Self {
        let reservation = Some(ReplayReservation { budget, bytes: 0 });
        Self {
            source: Some(source),
            limit,
            chunks: SmallVec::new(),
            discarded_count: 0,
            reservation,
        }
    }

    pub(crate) fn has_ended(&self) -> bool {
        self.source.is_none()
    }

    pub(crate) fn is_committed(&self) -> bool {
        self.reservation.is_none()
    }

    pub(crate) fn commit(&mut self) {
        self.reservation = None;
    }

    /// Returns the buffered chunks, starting at `first_index` in the body.
    pub(crate) fn chunks_from(&self, first_index: usize) -> &[Bytes] {
        &self.chunks[first_index - self.discarded_count..]
    }

    pub(crate) fn discard_before(&mut self, first_index: usize) {
        self.chunks.drain(..first_index - self.discarded_count);
        self.discarded_count = first_index;
    }

    /// Reads the next chunk or the end of the body. Exceeding the budget commits the call.
    pub(crate) fn poll_next_chunk(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), Status>> {
        ready!(self.poll_frame(cx))?;
        // Reading one frame ahead lets a unary request's only DATA frame carry END_STREAM.
        let _ = self.poll_frame(cx)?;
        Poll::Ready(Ok(()))
    }

    fn poll_frame(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), Status>> {
        let Some(source) = &mut self.source else { return Poll::Ready(Ok(())) };
        match ready!(Pin::new(source).poll_frame(cx)).transpose()?.map(|frame| frame.into_data()) {
            Some(Ok(chunk)) => {
                self.limit.check(&chunk)?;
                let cost_bytes = size_of::<Bytes>() + chunk.len();
                self.reservation.take_if(|reservation| !reservation.try_grow(cost_bytes));
                let is_small = chunk.len() < COPY_BELOW_BYTES;
                self.chunks.push(if is_small { Bytes::copy_from_slice(&chunk) } else { chunk });
            }
            // gRPC has no request trailers.
            Some(Err(_)) | None => self.source = None,
        }
        Poll::Ready(Ok(()))
    }
}
