//! Error codes, and the errors of each operation.

use std::fmt;

/// The code of a RST_STREAM or GOAWAY frame (RFC 9113, section 7). A peer may send any value.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct ErrorCode(pub u32);

macro_rules! define_error_codes {
    ($($name:ident = $value:literal,)*) => {
        impl ErrorCode {
            $(
                #[doc = concat!("`", stringify!($name), "`.")]
                pub const $name: Self = Self($value);
            )*
        }

        impl fmt::Debug for ErrorCode {
            fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
                match self.0 {
                    $($value => formatter.write_str(stringify!($name)),)*
                    unknown => write!(formatter, "error code {unknown:#x}"),
                }
            }
        }
    };
}

define_error_codes! {
    NO_ERROR = 0x0,
    PROTOCOL_ERROR = 0x1,
    INTERNAL_ERROR = 0x2,
    FLOW_CONTROL_ERROR = 0x3,
    SETTINGS_TIMEOUT = 0x4,
    STREAM_CLOSED = 0x5,
    FRAME_SIZE_ERROR = 0x6,
    REFUSED_STREAM = 0x7,
    CANCEL = 0x8,
    COMPRESSION_ERROR = 0x9,
    CONNECT_ERROR = 0xa,
    ENHANCE_YOUR_CALM = 0xb,
    INADEQUATE_SECURITY = 0xc,
    HTTP_1_1_REQUIRED = 0xd,
}

/// The peer violated the protocol. A GOAWAY is queued: write the output, then close the socket.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{code:?}: {reason}")]
pub struct ConnectionError {
    /// The code in the GOAWAY.
    pub code: ErrorCode,
    /// The rule that the peer violated.
    pub reason: &'static str,
}

impl ConnectionError {
    pub(crate) fn new(code: ErrorCode, reason: &'static str) -> Self {
        Self { code, reason }
    }

    pub(crate) fn protocol(reason: &'static str) -> Self {
        Self::new(ErrorCode::PROTOCOL_ERROR, reason)
    }

    pub(crate) fn compression(reason: &'static str) -> Self {
        Self::new(ErrorCode::COMPRESSION_ERROR, reason)
    }
}

/// The peer violated the protocol in a way that affects only one stream.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct StreamError {
    pub(crate) code: ErrorCode,
    pub(crate) reason: &'static str,
}

impl StreamError {
    pub(crate) fn new(code: ErrorCode, reason: &'static str) -> Self {
        Self { code, reason }
    }

    pub(crate) fn protocol(reason: &'static str) -> Self {
        Self::new(ErrorCode::PROTOCOL_ERROR, reason)
    }
}

/// Why a stream was not opened. Nothing was sent.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum OpenError {
    /// The connection can open another stream when one closes or the peer raises its limit.
    #[error("the peer's limit of {0} concurrent streams is reached")]
    StreamLimit(u32),
    /// The request needs a new connection.
    #[error("the connection is closing or has used all of its stream ids")]
    ConnectionExhausted,
}

/// The stream was reset, or its sending side has already ended. Nothing was sent.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("the stream is closed for sending")]
pub struct StreamClosed;
