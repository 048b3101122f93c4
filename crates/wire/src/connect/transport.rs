//! The socket of a client's connection.

use std::{
    future::poll_fn,
    io,
    task::{Context, Poll, Waker, ready},
};

use bytes::{Buf, Bytes};
use raincheck_http2::Output;
use tokio::io::AsyncWriteExt;

use super::{session::Session, socket::Socket, stream_error::StreamError};
use crate::socket_io::SocketIo;

/// The most that one poll reads before it yields to other tasks.
const MAX_READ_BYTES: usize = 256 << 10;

/// Reads and writes for a [`Session`]. It takes the session's output in batches, so that a shared
/// session is not locked during a system call. Dropping it closes the socket.
pub struct Transport {
    io: SocketIo<Socket>,
    batch: Output,
    /// Set while the server provokes replies that it does not read.
    is_read_paused: bool,
    /// Reported after what the server had sent, which can include responses and a GOAWAY.
    write_error: Option<io::Error>,
}

impl Transport {
    pub(super) fn new(socket: Socket) -> Self {
        let io = SocketIo::new(socket);
        Self { io, batch: Output::default(), is_read_paused: false, write_error: None }
    }

    /// Returns input for [`Session::receive`], or the error for [`abort`](Self::abort). Call it once in
    /// each poll of the task. A slice of the input retains a buffer of 256 KiB.
    pub fn poll_read(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<Bytes>> {
        let input = match self.is_read_paused {
            true => Poll::Pending,
            false => self.io.poll_read(MAX_READ_BYTES, cx),
        };
        match self.write_error.take_if(|_| input.is_pending()) {
            Some(error) => Poll::Ready(Err(error)),
            None => input,
        }
    }

    /// Takes the output of `session` as the next batch, unless the previous one is still unwritten.
    /// Wakes `task` if that lets the session send or receive again.
    pub fn take_output(&mut self, session: &mut Session, task: &Waker) {
        let mut is_unblocked = false;
        if session.has_output() && !self.batch.has_remaining() && self.write_error.is_none() {
            is_unblocked = session.move_output(&mut self.batch);
        }
        let was_read_paused = std::mem::replace(&mut self.is_read_paused, !session.can_receive());
        if is_unblocked || (was_read_paused && !self.is_read_paused) {
            task.wake_by_ref();
        }
    }

    /// Writes the batch. An error is reported by a later [`poll_read`](Self::poll_read).
    pub fn poll_write(&mut self, cx: &mut Context<'_>) -> Poll<()> {
        if self.write_error.is_none() {
            match ready!(self.io.poll_flush(&mut self.batch, cx)) {
                Ok(()) => return Poll::Ready(()),
                Err(error) => self.write_error = Some(error),
            }
        }
        cx.waker().wake_by_ref();
        Poll::Pending
    }

    /// Writes all output of `session`, or as much as the socket accepts.
    pub fn flush(&mut self, session: &mut Session, cx: &mut Context<'_>) {
        loop {
            self.take_output(session, cx.waker());
            if self.poll_write(cx).is_pending() || !session.has_output() {
                return;
            }
        }
    }

    /// Closes every stream of `session` after a read or [`Session::receive`] failed with `error`.
    /// Returns the token and the error of each.
    pub fn abort(&mut self, session: &mut Session, error: &io::Error) -> Vec<(usize, StreamError)> {
        // A protocol violation has queued a GOAWAY that describes it.
        if error.kind() == io::ErrorKind::InvalidData {
            self.flush(session, &mut Context::from_waker(Waker::noop()));
        }
        session.abort(error)
    }

    /// Writes the batch, for a connection that is no longer read.
    pub async fn write_batch(&mut self) -> io::Result<()> {
        poll_fn(|cx| self.io.poll_flush(&mut self.batch, cx)).await
    }

    /// Writes the batch, and then closes the sending side of the socket.
    pub async fn shut_down(&mut self) -> io::Result<()> {
        self.write_batch().await?;
        self.io.socket.shutdown().await
    }
}
