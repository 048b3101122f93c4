//! The local endpoint's settings and limits.

use std::ops::RangeInclusive;

/// The initial size of every flow-control window.
pub(crate) const DEFAULT_WINDOW_BYTES: u32 = 65_535;

pub(crate) const MAX_WINDOW_BYTES: u32 = (1 << 31) - 1;

/// The valid values of SETTINGS_MAX_FRAME_SIZE. The lowest is the initial one.
pub(crate) const FRAME_BYTES_RANGE: RangeInclusive<u32> = 1 << 14..=(1 << 24) - 1;

/// What a [`Connection`](crate::Connection) accepts from its peer.
#[derive(Clone, Copy, Debug)]
pub struct Config {
    /// How many streams a client may have open. A server refuses further ones with REFUSED_STREAM.
    pub max_concurrent_streams: Option<u32>,
    /// How many body bytes the peer may send on a stream before the owner
    /// [releases](crate::Connection::release_capacity) any.
    pub stream_window_bytes: u32,
    /// How many body bytes may be in transit on all streams together. This window is replenished as
    /// bytes arrive, so a stream whose body is not read never blocks another.
    pub connection_window_bytes: u32,
    /// The largest frame payload.
    pub max_frame_bytes: u32,
    /// The largest field section, counting 32 bytes for each field beyond its name and value. This
    /// also limits the number of fields.
    pub max_header_list_bytes: u32,
    /// Whether a server resets a request in which a value starts or ends with white space, or `host`
    /// differs from `:authority`. RFC 9113 asks for both, to protect those who forward requests.
    pub is_strict: bool,
}

/// A [`Config`] value that HTTP/2 does not allow.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{name} must be from {} to {}, got {value}", range.start(), range.end())]
pub struct ConfigError {
    name: &'static str,
    value: u32,
    range: RangeInclusive<u32>,
}

impl Default for Config {
    fn default() -> Self {
        Self {
            max_concurrent_streams: Some(1024),
            stream_window_bytes: 1 << 20,
            connection_window_bytes: 16 << 20,
            max_frame_bytes: *FRAME_BYTES_RANGE.start(),
            max_header_list_bytes: 16 << 10,
            is_strict: true,
        }
    }
}

impl Config {
    pub(crate) fn validate(&self) -> Result<(), ConfigError> {
        let connection_window_range = DEFAULT_WINDOW_BYTES..=MAX_WINDOW_BYTES;
        for (name, value, range) in [
            ("stream_window_bytes", self.stream_window_bytes, 1..=MAX_WINDOW_BYTES),
            ("connection_window_bytes", self.connection_window_bytes, connection_window_range),
            ("max_frame_bytes", self.max_frame_bytes, FRAME_BYTES_RANGE),
        ] {
            if !range.contains(&value) {
                return Err(ConfigError { name, value, range });
            }
        }
        Ok(())
    }

    /// The largest encoded field block. It is far above `max_header_list_bytes`, so that a request
    /// that is merely too large fails alone and leaves the connection open.
    pub(crate) fn max_block_bytes(&self) -> usize {
        (self.max_header_list_bytes as usize).saturating_mul(4).max(256 << 10)
    }
}
