//! An established connection.

use std::{future::poll_fn, io};

use bytes::Bytes;
use raincheck_http2::FieldBuffer;

use super::{plaintext::PlaintextError, session::Session, transport::Transport};

/// One HTTP/2 connection, which has no task of its own.
///
/// Its owner passes the input from [`Transport::poll_read`] to [`Session::receive`], opens streams
/// and sends on them, and then calls [`Transport::flush`], so that a batch of calls costs one write.
pub struct Connection {
    /// The protocol state.
    pub session: Session,
    /// The socket.
    pub transport: Transport,
    /// Why this connection must not carry an `authorization` header. It is `None` with TLS, on
    /// loopback or a Unix socket, and with [`Options::allow_plaintext`](super::Options).
    pub plaintext_error: Option<PlaintextError>,
}

impl Connection {
    /// Returns once the server's SETTINGS allow a stream, so a peer that is not ready, does not
    /// support HTTP/2 or rejects the client certificate fails here instead of in a call.
    pub(super) async fn handshake(mut self) -> io::Result<Self> {
        let mut fields = FieldBuffer::default();
        while self.session.max_streams() == 0 {
            let mut input = &self.read_input().await?[..];
            while self.session.receive(&mut input, &mut fields)?.is_some() {}
            if self.session.is_exhausted() {
                return Err(io::Error::other("the server closed the connection"));
            }
        }
        Ok(self)
    }

    /// Writes the session's output until there is input, for an owner that makes one call at a time.
    pub async fn read_input(&mut self) -> io::Result<Bytes> {
        poll_fn(|cx| {
            self.transport.flush(&mut self.session, cx);
            self.transport.poll_read(cx)
        })
        .await
    }
}
