//! Why a stream was not opened or ended early, and what that means for its call.

use std::sync::Arc;

use http::HeaderName;
use raincheck_http2::ErrorCode;

use crate::status::Code;

/// Why [`Session::open_stream`](super::Session::open_stream) sent nothing.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum OpenStreamError {
    /// The connection is closed, has received GOAWAY or has used all of its stream ids.
    #[error("the connection accepts no more streams")]
    ConnectionClosed,
    /// The connection can open a stream later. See [`max_streams`](super::Session::max_streams).
    #[error("the connection is at its stream limit")]
    StreamLimit,
    /// The request would fail on any connection.
    #[error("HTTP/2 does not allow this request's metadata: {0} is connection-specific")]
    InvalidHeader(HeaderName),
    /// The request's headers exceed the server's SETTINGS_MAX_HEADER_LIST_SIZE.
    #[error(
        "the request's metadata of {list_bytes} bytes exceeds the server's limit of {max_bytes}"
    )]
    HeaderListTooLarge {
        /// The size of the request's header list.
        list_bytes: usize,
        /// The server's limit.
        max_bytes: u32,
    },
}

/// Why a stream ended before its response was complete.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum StreamError {
    /// The server sent RST_STREAM.
    #[error("the server reset the stream with {0:?}")]
    Reset(ErrorCode),
    /// The response violated HTTP/2 or a limit, so the client sent RST_STREAM.
    #[error("the response is invalid: {reason}")]
    InvalidResponse {
        /// The code that was sent.
        code: ErrorCode,
        /// The rule that the server violated.
        reason: &'static str,
    },
    /// The client sent RST_STREAM, because the request's body failed.
    #[error("the client cancelled the stream")]
    Cancelled,
    /// The stream is above the last id of the server's GOAWAY.
    #[error("the server's GOAWAY with {0:?} excluded the stream")]
    Excluded(ErrorCode),
    /// The connection failed.
    #[error("the connection failed: {cause}")]
    ConnectionLost {
        /// Describes the I/O or protocol error.
        cause: Arc<str>,
        /// Whether any of the request may have been written to the socket.
        may_be_written: bool,
    },
}

impl StreamError {
    /// The call's status code, as gRPC's HTTP/2 protocol document maps it.
    pub fn code(&self) -> Code {
        match self.reset_code() {
            None | Some(ErrorCode::REFUSED_STREAM) => Code::Unavailable,
            Some(ErrorCode::CANCEL) => Code::Cancelled,
            Some(ErrorCode::ENHANCE_YOUR_CALM) => Code::ResourceExhausted,
            Some(ErrorCode::INADEQUATE_SECURITY) => Code::PermissionDenied,
            Some(_) => Code::Internal,
        }
    }

    /// Whether the error proves that the server did not process the call.
    ///
    /// The last id of a GOAWAY with an error is not trusted, because some servers send 0 there.
    pub fn is_not_processed(&self) -> bool {
        matches!(
            self,
            Self::Reset(ErrorCode::REFUSED_STREAM)
                | Self::Excluded(ErrorCode::NO_ERROR)
                | Self::ConnectionLost { may_be_written: false, .. }
        )
    }

    /// The code of the RST_STREAM frame, unless the error concerns the whole connection.
    pub fn reset_code(&self) -> Option<ErrorCode> {
        match *self {
            Self::Reset(code) | Self::InvalidResponse { code, .. } => Some(code),
            Self::Cancelled => Some(ErrorCode::CANCEL),
            Self::Excluded(_) | Self::ConnectionLost { .. } => None,
        }
    }
}
