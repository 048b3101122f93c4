//! Moves bytes between a socket and its HTTP/2 state machine, with few system calls.

use std::{
    cell::RefCell,
    io::{self, IoSlice},
    pin::{Pin, pin},
    task::{Context, Poll, ready},
};

use bytes::{Buf, BufMut, Bytes, BytesMut};
use raincheck_http2::Output;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite};

/// A large payload takes two slices for each frame.
const MAX_WRITE_SLICES: usize = 128;

thread_local! {
    /// Shared by the thread's connections. It is reallocated only while a slice of it is retained.
    static READ_BUFFER: RefCell<BytesMut> = RefCell::new(BytesMut::new());
}

/// A socket, with or without TLS.
pub struct SocketIo<S> {
    /// The socket itself.
    pub socket: S,
    /// TLS may hold written bytes until it is flushed.
    needs_flush: bool,
    /// Reported after the bytes that preceded it.
    read_error: Option<io::Error>,
}

impl<S: AsyncRead + AsyncWrite + Unpin> SocketIo<S> {
    /// Wraps `socket`.
    pub fn new(socket: S) -> Self {
        Self { socket, needs_flush: false, read_error: None }
    }

    /// Reads all that has arrived, up to `max_bytes`. The end of the stream is an error.
    ///
    /// The task is woken when there is more to read, so one call for each poll suffices. A slice of
    /// the result retains an allocation of at least `max_bytes`.
    pub fn poll_read(&mut self, max_bytes: usize, cx: &mut Context<'_>) -> Poll<io::Result<Bytes>> {
        self.read_error.take().map_or(Ok(()), Err)?;
        READ_BUFFER.with_borrow_mut(|buffer| {
            if !buffer.try_reclaim(max_bytes) {
                *buffer = BytesMut::with_capacity(max_bytes);
            }
            let filled = self.poll_fill(&mut (&mut *buffer).limit(max_bytes), cx);
            if buffer.is_empty() {
                return filled.map_ok(|()| Bytes::new());
            }
            if let Poll::Ready(result) = filled {
                self.read_error = result.err();
                cx.waker().wake_by_ref();
            }
            Poll::Ready(Ok(buffer.split().freeze()))
        })
    }

    fn poll_fill(
        &mut self,
        buffer: &mut impl BufMut,
        cx: &mut Context<'_>,
    ) -> Poll<io::Result<()>> {
        while buffer.has_remaining_mut() {
            if ready!(pin!(self.socket.read_buf(buffer)).poll(cx))? == 0 {
                let message = "the peer closed the connection";
                return Poll::Ready(Err(io::Error::new(io::ErrorKind::UnexpectedEof, message)));
            }
        }
        Poll::Ready(Ok(()))
    }

    /// Ready when the socket has taken all of `output`.
    pub fn poll_flush(
        &mut self,
        output: &mut Output,
        cx: &mut Context<'_>,
    ) -> Poll<io::Result<()>> {
        while output.has_remaining() {
            self.needs_flush = true;
            let socket = Pin::new(&mut self.socket);
            let written = if output.chunk().len() == output.remaining() {
                socket.poll_write(cx, output.chunk())
            } else {
                let mut slices = [IoSlice::new(&[]); MAX_WRITE_SLICES];
                let slice_count = Output::chunks_vectored(output, &mut slices);
                socket.poll_write_vectored(cx, &slices[..slice_count])
            };
            match ready!(written)? {
                0 => return Poll::Ready(Err(io::ErrorKind::WriteZero.into())),
                byte_count => output.advance(byte_count),
            }
        }
        if self.needs_flush {
            ready!(Pin::new(&mut self.socket).poll_flush(cx))?;
            self.needs_flush = false;
        }
        Poll::Ready(Ok(()))
    }
}
