//! The socket that hyper owns, which reports what hyper does not: how far writes have progressed.

use std::{
    io::{self, IoSlice},
    pin::Pin,
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed},
    },
    task::{Context, Poll},
};

use bytes::Bytes;
use tokio::{
    io::{AsyncRead, AsyncWrite, ReadBuf},
    sync::oneshot,
};

use crate::connection::socket::Socket;

pub(super) struct TrackedSocket {
    pub(super) socket: Socket,
    /// What was read to detect the protocol.
    prefix: Bytes,
    progress: Arc<WriteProgress>,
    _open: oneshot::Sender<()>,
}

#[derive(Default)]
pub(super) struct WriteProgress {
    written_bytes: AtomicUsize,
    is_blocked: AtomicBool,
}

impl WriteProgress {
    /// Returns the bytes that were written since the previous call.
    pub(super) fn take_written_bytes(&self) -> usize {
        self.written_bytes.swap(0, Relaxed)
    }

    /// Whether there is output that the socket has not taken.
    pub(super) fn is_blocked(&self) -> bool {
        self.is_blocked.load(Relaxed)
    }
}

impl TrackedSocket {
    /// `open` is dropped with the socket.
    pub(super) fn new(
        socket: Socket,
        prefix: Bytes,
        progress: Arc<WriteProgress>,
        open: oneshot::Sender<()>,
    ) -> Self {
        Self { socket, prefix, progress, _open: open }
    }

    fn record_write(&self, written: Poll<io::Result<usize>>) -> Poll<io::Result<usize>> {
        self.progress.is_blocked.store(written.is_pending(), Relaxed);
        if let Poll::Ready(Ok(byte_count @ 1..)) = written {
            self.progress.written_bytes.fetch_add(byte_count, Relaxed);
        }
        written
    }
}

impl AsyncRead for TrackedSocket {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        output: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let byte_count = self.prefix.len().min(output.remaining());
        if byte_count == 0 {
            return Pin::new(&mut self.socket).poll_read(cx, output);
        }
        output.put_slice(&self.prefix.split_to(byte_count));
        Poll::Ready(Ok(()))
    }
}

impl AsyncWrite for TrackedSocket {
    fn poll_write(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        let written = Pin::new(&mut self.socket).poll_write(cx, bytes);
        self.record_write(written)
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        slices: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        let written = Pin::new(&mut self.socket).poll_write_vectored(cx, slices);
        self.record_write(written)
    }

    fn is_write_vectored(&self) -> bool {
        self.socket.is_write_vectored()
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        let flushed = Pin::new(&mut self.socket).poll_flush(cx);
        self.record_write(flushed.map_ok(|()| 0)).map_ok(drop)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.socket).poll_shutdown(cx)
    }
}
