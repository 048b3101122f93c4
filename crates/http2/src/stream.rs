//! The state of one open or half-closed stream (RFC 9113, section 5.1).

use crate::{
    error::{ErrorCode, StreamError},
    flow::{ReceiveWindow, StreamSendWindow},
};

/// What the peer may send next.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum ReceiveState {
    /// The response's headers. A response to HEAD has no body, whatever its `content-length` says.
    Headers {
        is_head_request: bool,
    },
    /// Data or trailers. `remaining_bytes` is what `content-length` still promises.
    Body {
        remaining_bytes: Option<u64>,
    },
    Closed,
}

#[derive(Debug)]
pub(crate) struct Stream {
    pub(crate) token: usize,
    pub(crate) receive_state: ReceiveState,
    pub(crate) is_send_closed: bool,
    pub(crate) receive_window: ReceiveWindow,
    pub(crate) send_window: StreamSendWindow,
}

impl Stream {
    pub(crate) fn new(token: usize, receive_state: ReceiveState, window_bytes: u32) -> Self {
        Self {
            token,
            receive_state,
            is_send_closed: false,
            receive_window: ReceiveWindow::new(window_bytes),
            send_window: StreamSendWindow::default(),
        }
    }

    pub(crate) fn is_closed(&self) -> bool {
        self.is_send_closed && self.receive_state == ReceiveState::Closed
    }
}

impl ReceiveState {
    /// Accounts for `byte_count` bytes of the body, and for its end if `is_end`.
    pub(crate) fn record_body(
        &mut self,
        byte_count: usize,
        is_end: bool,
    ) -> Result<(), StreamError> {
        match self {
            Self::Headers { .. } => {
                return Err(StreamError::protocol("DATA precedes the response"));
            }
            Self::Closed => {
                let reason = "a frame follows END_STREAM";
                return Err(StreamError::new(ErrorCode::STREAM_CLOSED, reason));
            }
            Self::Body { remaining_bytes: Some(remaining_bytes) } => {
                let left_bytes = remaining_bytes.checked_sub(byte_count as u64);
                *remaining_bytes =
                    left_bytes.filter(|left_bytes| !is_end || *left_bytes == 0).ok_or(
                        StreamError::protocol("the body's length differs from content-length"),
                    )?;
            }
            Self::Body { remaining_bytes: None } => {}
        }
        if is_end {
            *self = Self::Closed;
        }
        Ok(())
    }
}
