//! Sends a request stream, subject to HTTP/2 flow control.

use anyhow::Result;
use bytes::Bytes;
use raincheck_http2::StreamId;
use raincheck_wire::connect::Session;

use crate::{
    load::{Nanos, to_nanos},
    request::{CallInputs, Method},
};

/// Messages that are due together are batched into chunks of about this size.
const CHUNK_BYTES: usize = 16 * 1024;

#[derive(Default)]
pub(super) struct Upload {
    pub(super) started_at: Nanos,
    /// The number of messages sent.
    pub(super) sent_count: u64,
    /// The part of the latest chunk that flow control has blocked.
    unsent: Bytes,
    /// The request ends with `unsent`.
    is_last_chunk: bool,
}

pub(super) enum Progress {
    Finished,
    /// Waits for this time, or for send capacity.
    Waiting(Nanos),
}

impl Upload {
    pub(super) fn new(started_at: Nanos) -> Self {
        Self { started_at, ..Self::default() }
    }

    /// Creates the upload of a request that has only `unsent` left to send.
    pub(super) fn from_last_chunk(unsent: Bytes) -> Self {
        Self { unsent, is_last_chunk: true, ..Self::default() }
    }

    /// Sends the due messages. The stream must be open, since a closed one would never block.
    pub(super) fn advance(
        &mut self,
        (session, stream_id): (&mut Session, StreamId),
        method: &Method,
        inputs: CallInputs,
        now: Nanos,
    ) -> Result<Progress> {
        let count = method.messages_per_call();
        let interval = to_nanos(method.stream.interval);
        let close_at = method.stream.end(self.started_at);
        let due =
            |sent_count: u64| self.started_at.saturating_add(interval.saturating_mul(sent_count));
        self.is_last_chunk |= now >= close_at;
        loop {
            self.unsent = session.send_chunk(stream_id, &self.unsent, self.is_last_chunk);
            if self.is_last_chunk && self.unsent.is_empty() {
                return Ok(Progress::Finished);
            }
            if !self.unsent.is_empty() {
                return Ok(Progress::Waiting(if self.is_last_chunk {
                    Nanos::MAX
                } else {
                    close_at
                }));
            }
            if due(self.sent_count) > now {
                return Ok(Progress::Waiting(due(self.sent_count).min(close_at)));
            }
            let mut chunk = Vec::new();
            while self.sent_count < count
                && due(self.sent_count) <= now
                && chunk.len() < CHUNK_BYTES
            {
                chunk.extend_from_slice(&method.build_message(inputs, self.sent_count)?);
                self.sent_count += 1;
            }
            self.unsent = chunk.into();
            self.is_last_chunk = self.sent_count == count;
        }
    }
}
