//! Reads a socket in large pieces on behalf of rustls, which asks for 4 KiB at a time.

use std::{
    io::{self, IoSlice},
    pin::{Pin, pin},
    task::{Context, Poll, ready},
};

use bytes::{Buf, Bytes};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, ReadBuf};
use tonic::transport::server::Connected;

const READ_AHEAD_BYTES: usize = 64 * 1024;

/// Unlike a `BufReader`, it has a buffer only while that holds data, and so none when it is idle.
pub(super) struct ReadAhead<S> {
    socket: S,
    buffered: Bytes,
    /// The last read filled its destination, so the socket probably has more.
    expects_more: bool,
}

impl<S> ReadAhead<S> {
    pub(super) fn new(socket: S) -> Self {
        Self { socket, buffered: Bytes::new(), expects_more: false }
    }
}

impl<S: AsyncRead + Unpin> AsyncRead for ReadAhead<S> {
    fn poll_read(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        output: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let Self { socket, buffered, expects_more } = self.get_mut();
        if buffered.is_empty() {
            if !std::mem::take(expects_more) {
                ready!(Pin::new(socket).poll_read(cx, output))?;
                *expects_more = output.remaining() == 0;
                return Poll::Ready(Ok(()));
            }
            let mut buffer = Vec::with_capacity(READ_AHEAD_BYTES);
            ready!(pin!(socket.read_buf(&mut buffer)).poll(cx))?;
            *expects_more = buffer.len() == READ_AHEAD_BYTES;
            *buffered = buffer.into();
        }
        let byte_count = buffered.len().min(output.remaining());
        output.put_slice(&buffered[..byte_count]);
        buffered.advance(byte_count);
        if buffered.is_empty() {
            *buffered = Bytes::new();
        }
        Poll::Ready(Ok(()))
    }
}

impl<S: AsyncWrite + Unpin> AsyncWrite for ReadAhead<S> {
    fn poll_write(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.socket).poll_write(cx, bytes)
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        slices: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.socket).poll_write_vectored(cx, slices)
    }

    fn is_write_vectored(&self) -> bool {
        self.socket.is_write_vectored()
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.socket).poll_flush(cx)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.socket).poll_shutdown(cx)
    }
}

impl<S: Connected> Connected for ReadAhead<S> {
    type ConnectInfo = S::ConnectInfo;

    fn connect_info(&self) -> Self::ConnectInfo {
        self.socket.connect_info()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn bytes_arrive_in_order_whatever_the_size_of_the_reads() {
        let expected: Vec<_> = (0..200_000_u32).map(|index| (index % 251) as u8).collect();
        for read_bytes in [1, 4096, 100_000] {
            let mut reader = ReadAhead::new(&expected[..]);
            let mut buffer = vec![0; read_bytes];
            let mut actual = Vec::new();
            while let byte_count @ 1.. = reader.read(&mut buffer).await.unwrap() {
                actual.extend_from_slice(&buffer[..byte_count]);
            }
            assert!(actual == expected, "reads of {read_bytes} bytes");
        }
    }
}
