//! Settings for TCP and HTTP.

use std::{io, time::Duration};

use socket2::{SockRef, TcpKeepalive};
use tokio::net::TcpStream;

const MAX_WINDOW_BYTES: u32 = i32::MAX as u32;
const FRAME_SIZES: std::ops::RangeInclusive<u32> = 16_384..=16_777_215;

#[derive(Clone, Debug)]
pub(crate) struct TransportConfig {
    pub(crate) stream_window: u32,
    pub(crate) connection_window: u32,
    pub(crate) max_streams: Option<u32>,
    pub(crate) max_concurrent_handlers: Option<usize>,
    pub(crate) accepts_http1: bool,
    pub(crate) http1_idle_timeout: Duration,
    pub(crate) max_frame_size: u32,
    pub(crate) max_header_list_size: u32,
    pub(crate) keepalive_interval: Option<Duration>,
    pub(crate) keepalive_timeout: Duration,
    pub(crate) max_age: Option<Duration>,
    pub(crate) max_age_grace: Option<Duration>,
    pub(crate) nodelay: bool,
    pub(crate) tcp_keepalive: Option<Duration>,
    pub(crate) tcp_keepalive_interval: Option<Duration>,
    pub(crate) tcp_keepalive_retries: Option<u32>,
}

impl Default for TransportConfig {
    fn default() -> Self {
        Self {
            stream_window: 1 << 20,
            connection_window: 8 << 20,
            max_streams: None,
            max_concurrent_handlers: None,
            accepts_http1: false,
            // Longer than the minute for which load balancers commonly reuse an idle connection.
            http1_idle_timeout: Duration::from_secs(75),
            max_frame_size: 16_384,
            max_header_list_size: 16_384,
            keepalive_interval: Some(Duration::from_secs(120)),
            keepalive_timeout: Duration::from_secs(20),
            max_age: None,
            max_age_grace: None,
            nodelay: true,
            tcp_keepalive: None,
            tcp_keepalive_interval: None,
            tcp_keepalive_retries: None,
        }
    }
}

impl TransportConfig {
    /// Describes the first invalid setting.
    pub(crate) fn validation_error(&self) -> Option<String> {
        let windows = [
            ("initial_stream_window_size", self.stream_window),
            ("initial_connection_window_size", self.connection_window),
        ];
        if let Some((name, size)) =
            windows.iter().find(|(_, size)| !(1..=MAX_WINDOW_BYTES).contains(size))
        {
            return Some(format!("{name} must be 1 to 2^31 - 1 bytes, got {size}"));
        }
        if !FRAME_SIZES.contains(&self.max_frame_size) {
            let size = self.max_frame_size;
            return Some(format!(
                "max_frame_size is {size}, but the frame size must be 2^14 to 2^24 - 1 bytes"
            ));
        }
        [
            ("max_concurrent_streams", self.max_streams == Some(0)),
            ("http2_keepalive_interval", self.keepalive_interval == Some(Duration::ZERO)),
            ("http1_idle_timeout", self.http1_idle_timeout.is_zero()),
            ("max_connection_age", self.max_age == Some(Duration::ZERO)),
        ]
        .into_iter()
        .find_map(|(name, is_zero)| {
            is_zero.then(|| format!("{name} must be greater than 0, got 0"))
        })
    }

    pub(crate) fn configure_socket(&self, socket: &TcpStream) -> io::Result<()> {
        socket.set_nodelay(self.nodelay)?;
        let Some(time) = self.tcp_keepalive else { return Ok(()) };
        let mut keepalive = TcpKeepalive::new().with_time(time);
        if let Some(interval) = self.tcp_keepalive_interval {
            keepalive = keepalive.with_interval(interval);
        }
        if let Some(retries) = self.tcp_keepalive_retries {
            keepalive = keepalive.with_retries(retries);
        }
        SockRef::from(socket).set_tcp_keepalive(&keepalive)
    }
}
