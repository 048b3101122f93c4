//! Performs a connection's I/O.

use std::{
    io,
    sync::Arc,
    task::{Context, Poll, Waker},
    time::Duration,
};

use raincheck_http2::FieldBuffer;
use raincheck_wire::connect::{Session, SessionEvent, Transport};

use super::{
    handles::Sender,
    response_buffer::Input,
    state::{Shared, State},
};

/// How long a connection that is no longer used may take to write its remaining output.
const CLOSE_TIMEOUT: Duration = Duration::from_secs(10);

/// Dropping it closes the socket and fails the open streams.
pub(crate) struct Driver {
    shared: Arc<Shared>,
    transport: Transport,
    fields: FieldBuffer,
    read_count: u64,
    /// The tasks to wake once the lock is released.
    wakers: Vec<Waker>,
}

pub(crate) fn split_connection(session: Session, transport: Transport) -> (Sender, Driver) {
    let shared = Arc::new(Shared::new(session));
    let sender = Sender(shared.clone());
    let fields = FieldBuffer::default();
    (sender, Driver { shared, transport, fields, read_count: 0, wakers: Vec::new() })
}

impl Driver {
    /// Ready when the connection has failed or is unused, and needs [`close`](Self::close). Calls
    /// `on_limit_increase` when [`Sender::max_streams`] has increased.
    pub(crate) fn poll(
        &mut self,
        cx: &mut Context<'_>,
        on_limit_increase: impl FnOnce(),
    ) -> Poll<io::Result<()>> {
        let _is_written = self.transport.poll_write(cx);
        // Reading comes first, so that no request is written to a connection that is known to be
        // closed, which would make it unsafe to retry.
        let input = self.transport.poll_read(cx);
        let shared = self.shared.clone();
        let mut state = shared.state.lock();
        let result = match input {
            Poll::Ready(input) => input.and_then(|bytes| {
                self.read_count += 1;
                self.receive(&mut state, &Input { bytes, sequence: self.read_count })
            }),
            Poll::Pending => Ok(()),
        };
        if result.is_ok() {
            self.resume_uploads(&mut state);
            self.transport.take_output(&mut state.session, cx.waker());
        }
        let has_limit_increased = shared.publish_max_streams(&state.session);
        let has_output = state.session.has_output();
        let is_unused = state.is_unused();
        state.driver_waker = Some(cx.waker().clone());
        drop(state);

        self.wakers.drain(..).for_each(Waker::wake);
        if has_limit_increased {
            on_limit_increase();
        }
        if result.is_err() || is_unused {
            return Poll::Ready(result);
        }
        if self.transport.poll_write(cx).is_ready() && has_output {
            cx.waker().wake_by_ref();
        }
        Poll::Pending
    }

    fn receive(&mut self, state: &mut State, input: &Input) -> io::Result<()> {
        let mut unread = &input.bytes[..];
        while let Some(event) = state.session.receive(&mut unread, &mut self.fields)? {
            let SessionEvent::Stream(token, event) = event else {
                self.shared.ping_ack_notify.notify_waiters();
                continue;
            };
            let slot = &mut state.slots[token];
            if event.is_last() {
                slot.close(&mut self.wakers);
            }
            self.wakers.extend(slot.receive_waker.take());
            slot.response.push(event, input, &self.fields);
        }
        Ok(())
    }

    fn resume_uploads(&mut self, state: &mut State) {
        while let Some(token) = state.session.poll_writable() {
            let slot = &mut state.slots[token];
            slot.unsent =
                state.session.send_chunk(slot.stream_id, &slot.unsent, slot.has_last_chunk);
            if slot.unsent.is_empty() {
                self.wakers.extend(slot.send_waker.take());
            }
        }
    }

    /// Closes the socket. If `result` is an error, the open streams fail with it. Otherwise the
    /// remaining output and a GOAWAY are written first.
    pub(crate) async fn close(mut self, result: io::Result<()>) -> io::Result<()> {
        result.inspect_err(|error| self.abort(error))?;
        self.shared.state.lock().session.send_goaway();
        let close = async {
            self.transport.write_batch().await?;
            self.transport.take_output(&mut self.shared.state.lock().session, Waker::noop());
            self.transport.shut_down().await
        };
        tokio::time::timeout(CLOSE_TIMEOUT, close).await?
    }

    fn abort(&mut self, error: &io::Error) {
        let mut state = self.shared.state.lock();
        for (token, error) in self.transport.abort(&mut state.session, error) {
            state.slots[token].response.fail(error);
            state.slots[token].close(&mut self.wakers);
        }
        drop(state);
        self.wakers.drain(..).for_each(Waker::wake);
    }
}

impl Drop for Driver {
    fn drop(&mut self) {
        self.abort(&io::Error::other("the connection's task has ended"));
    }
}
