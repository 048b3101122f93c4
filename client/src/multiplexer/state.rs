//! The state that a connection's calls share with its driver.

use std::{
    sync::atomic::{AtomicUsize, Ordering::SeqCst},
    task::Waker,
};

use bytes::Bytes;
use parking_lot::Mutex;
use raincheck_http2::StreamId;
use raincheck_wire::connect::{OpenStreamError, RequestHead, Session};
use tokio::sync::Notify;

use super::response_buffer::ResponseBuffer;

pub(super) struct Shared {
    pub(super) state: Mutex<State>,
    /// A copy of the stream limit, which is read without the lock and written with it.
    pub(super) max_streams: AtomicUsize,
    pub(super) ping_ack_notify: Notify,
}

pub(super) struct State {
    pub(super) session: Session,
    /// Indexed by token. Free slots are reused with their allocations.
    pub(super) slots: Vec<Slot>,
    free_tokens: Vec<usize>,
    /// `None` while the driver is scheduled to run.
    pub(super) driver_waker: Option<Waker>,
    pub(super) has_sender: bool,
}

/// One stream. It is free again when both of its handles are released.
#[derive(Default)]
pub(super) struct Slot {
    pub(super) stream_id: StreamId,
    handle_count: u8,
    /// The stream has had its last event.
    pub(super) is_closed: bool,
    pub(super) response: ResponseBuffer,
    pub(super) receive_waker: Option<Waker>,
    /// The rest of a chunk that flow control has blocked, which the driver sends.
    pub(super) unsent: Bytes,
    /// The last chunk has been passed in. It is sent once `unsent` is empty.
    pub(super) has_last_chunk: bool,
    pub(super) send_waker: Option<Waker>,
}

impl Shared {
    pub(super) fn new(session: Session) -> Self {
        let max_streams = session.max_streams().into();
        let state = State {
            session,
            slots: Vec::new(),
            free_tokens: Vec::new(),
            driver_waker: None,
            has_sender: true,
        };
        Self { state: Mutex::new(state), max_streams, ping_ack_notify: Notify::new() }
    }

    /// Applies a call's `update`, and wakes the driver if that gave it work.
    pub(super) fn update<T>(&self, update: impl FnOnce(&mut State) -> T) -> T {
        let mut state = self.state.lock();
        let result = update(&mut state);
        if state.driver_waker.is_some() && (state.session.has_output() || state.is_unused()) {
            let driver_waker = state.driver_waker.take();
            drop(state);
            driver_waker.into_iter().for_each(Waker::wake);
        }
        result
    }

    /// Updates `max_streams`, and returns whether it increased.
    pub(super) fn publish_max_streams(&self, session: &Session) -> bool {
        // With no limit, the next call discovers that the connection is exhausted and replaces it.
        let max_streams = if session.is_exhausted() { usize::MAX } else { session.max_streams() };
        let previous = self.max_streams.load(SeqCst);
        if max_streams != previous {
            self.max_streams.store(max_streams, SeqCst);
        }
        max_streams > previous
    }
}

impl State {
    /// Returns the token of a new stream, which has two handles.
    pub(super) fn open_stream(&mut self, head: RequestHead<'_>) -> Result<usize, OpenStreamError> {
        let token = self.free_tokens.last().copied().unwrap_or(self.slots.len());
        let stream_id = self.session.open_stream(head, token)?;
        if self.free_tokens.pop().is_none() {
            self.slots.push(Slot::default());
        }
        let slot = &mut self.slots[token];
        slot.stream_id = stream_id;
        slot.handle_count = 2;
        slot.is_closed = false;
        slot.has_last_chunk = false;
        Ok(token)
    }

    /// Releasing a stream's last handle cancels the stream, unless it is closed.
    pub(super) fn release_handle(&mut self, token: usize) {
        let slot = &mut self.slots[token];
        slot.handle_count -= 1;
        if slot.handle_count > 0 {
            return;
        }
        if !slot.is_closed {
            self.session.cancel_stream(slot.stream_id);
            slot.unsent = Bytes::new();
        }
        slot.receive_waker = None;
        slot.send_waker = None;
        slot.response.clear();
        self.free_tokens.push(token);
    }

    /// Whether no stream is open and none can be opened, so that the connection should close.
    pub(super) fn is_unused(&self) -> bool {
        self.session.stream_count() == 0 && (!self.has_sender || self.session.is_exhausted())
    }
}

impl Slot {
    /// Records the stream's last event, and adds the tasks that wait for it to `wakers`.
    pub(super) fn close(&mut self, wakers: &mut Vec<Waker>) {
        self.is_closed = true;
        self.unsent = Bytes::new();
        wakers.extend(self.receive_waker.take());
        wakers.extend(self.send_waker.take());
    }
}
