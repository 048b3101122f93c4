//! The windows that limit what this endpoint sends, and the streams that wait for them.
//!
//! A stream stores its window as an offset from the peer's initial window size, and waiting streams
//! are ordered by that offset. A change of the setting therefore visits no stream.

use std::collections::BTreeSet;

use crate::{
    config::{DEFAULT_WINDOW_BYTES, MAX_WINDOW_BYTES},
    stream_id::StreamId,
};

/// A window would exceed 2³¹ − 1 bytes.
#[derive(Debug, PartialEq, Eq)]
pub(crate) struct WindowOverflow;

#[derive(Debug, Default)]
pub(crate) struct StreamSendWindow {
    offset_bytes: i64,
    /// Set while the stream has data that it could not send. Lower numbers have waited longer.
    wait_sequence: Option<u64>,
}

#[derive(Debug)]
pub(crate) struct SendFlow {
    connection_window_bytes: i64,
    initial_window_bytes: i64,
    /// Streams with a positive offset, which a larger initial window could overflow.
    enlarged: BTreeSet<(i64, StreamId)>,
    /// Waiting streams whose own window was exhausted, by offset.
    stream_blocked: BTreeSet<(i64, u64, StreamId)>,
    /// Waiting streams that need only the connection's window or output, in order of arrival.
    connection_blocked: BTreeSet<(u64, StreamId)>,
    next_wait_sequence: u64,
}

impl SendFlow {
    pub(crate) fn new() -> Self {
        Self {
            connection_window_bytes: DEFAULT_WINDOW_BYTES.into(),
            initial_window_bytes: DEFAULT_WINDOW_BYTES.into(),
            enlarged: BTreeSet::new(),
            stream_blocked: BTreeSet::new(),
            connection_blocked: BTreeSet::new(),
            next_wait_sequence: 0,
        }
    }

    pub(crate) fn capacity(&self, window: &StreamSendWindow) -> usize {
        let stream_window_bytes = self.initial_window_bytes + window.offset_bytes;
        stream_window_bytes.min(self.connection_window_bytes).max(0) as usize
    }

    /// Takes up to `max_bytes` of `byte_count` bytes from both windows, and returns how many. If
    /// that is not all, the stream waits until [`pop_unblocked`](Self::pop_unblocked) returns it.
    pub(crate) fn reserve(
        &mut self,
        stream_id: StreamId,
        window: &mut StreamSendWindow,
        byte_count: usize,
        max_bytes: usize,
    ) -> usize {
        let reserved_bytes = byte_count.min(max_bytes).min(self.capacity(window));
        self.remove_stream(stream_id, window);
        self.connection_window_bytes -= reserved_bytes as i64;
        window.offset_bytes -= reserved_bytes as i64;
        // A stream that could send nothing keeps its position among those that wait.
        let kept_sequence = window.wait_sequence.filter(|_| reserved_bytes == 0);
        window.wait_sequence =
            (reserved_bytes < byte_count).then(|| kept_sequence.unwrap_or(self.next_wait_sequence));
        self.next_wait_sequence += 1;
        self.insert_stream(stream_id, window);
        reserved_bytes
    }

    pub(crate) fn increase_stream_window(
        &mut self,
        stream_id: StreamId,
        window: &mut StreamSendWindow,
        increment: u32,
    ) -> Result<(), WindowOverflow> {
        let offset_bytes = window.offset_bytes + i64::from(increment);
        check_window(self.initial_window_bytes + offset_bytes)?;
        self.remove_stream(stream_id, window);
        window.offset_bytes = offset_bytes;
        self.insert_stream(stream_id, window);
        Ok(())
    }

    pub(crate) fn increase_connection_window(
        &mut self,
        increment: u32,
    ) -> Result<(), WindowOverflow> {
        self.connection_window_bytes += i64::from(increment);
        check_window(self.connection_window_bytes)
    }

    pub(crate) fn set_initial_window(&mut self, window_bytes: u32) -> Result<(), WindowOverflow> {
        self.initial_window_bytes = window_bytes.into();
        let max_offset_bytes = self.enlarged.last().map_or(0, |(offset_bytes, _)| *offset_bytes);
        check_window(self.initial_window_bytes + max_offset_bytes)
    }

    /// Returns a waiting stream that probably has capacity. Pass it to [`resume`](Self::resume).
    pub(crate) fn pop_unblocked(&mut self) -> Option<StreamId> {
        if self.connection_window_bytes <= 0 {
            return None;
        }
        // A larger initial window can have unblocked this stream. It queues behind earlier ones.
        if let Some(&(offset_bytes, wait_sequence, stream_id)) = self.stream_blocked.last()
            && self.initial_window_bytes + offset_bytes > 0
        {
            self.stream_blocked.pop_last();
            self.connection_blocked.insert((wait_sequence, stream_id));
        }
        self.connection_blocked.pop_first().map(|(_, stream_id)| stream_id)
    }

    /// Ends the stream's wait and returns true, unless the initial window has shrunk meanwhile.
    pub(crate) fn resume(&mut self, stream_id: StreamId, window: &mut StreamSendWindow) -> bool {
        let has_capacity = self.capacity(window) > 0;
        window.wait_sequence.take_if(|_| has_capacity);
        self.insert_stream(stream_id, window);
        has_capacity
    }

    pub(crate) fn remove_stream(&mut self, stream_id: StreamId, window: &StreamSendWindow) {
        if window.offset_bytes > 0 {
            self.enlarged.remove(&(window.offset_bytes, stream_id));
        }
        if let Some(wait_sequence) = window.wait_sequence {
            self.stream_blocked.remove(&(window.offset_bytes, wait_sequence, stream_id));
            self.connection_blocked.remove(&(wait_sequence, stream_id));
        }
    }

    fn insert_stream(&mut self, stream_id: StreamId, window: &StreamSendWindow) {
        if window.offset_bytes > 0 {
            self.enlarged.insert((window.offset_bytes, stream_id));
        }
        let Some(wait_sequence) = window.wait_sequence else { return };
        if self.initial_window_bytes + window.offset_bytes > 0 {
            self.connection_blocked.insert((wait_sequence, stream_id));
        } else {
            self.stream_blocked.insert((window.offset_bytes, wait_sequence, stream_id));
        }
    }
}

fn check_window(window_bytes: i64) -> Result<(), WindowOverflow> {
    if window_bytes > MAX_WINDOW_BYTES.into() { Err(WindowOverflow) } else { Ok(()) }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[derive(Default)]
    struct ModelStream {
        window: StreamSendWindow,
        window_bytes: i64,
        is_waiting: bool,
    }

    /// Compares against a model that stores each window and visits every stream.
    #[test]
    fn windows_and_wakeups_match_a_plain_model() {
        let mut random = fastrand::Rng::with_seed(2);
        let mut flow = SendFlow::new();
        let mut initial_bytes = i64::from(DEFAULT_WINDOW_BYTES);
        let mut connection_bytes = initial_bytes;
        let new_stream = |window_bytes| ModelStream { window_bytes, ..ModelStream::default() };
        let mut streams = [(); 8].map(|()| new_stream(initial_bytes));
        for _ in 0..100_000 {
            let index = random.usize(..streams.len());
            let stream_id = StreamId::from_wire(index as u32);
            let stream = &mut streams[index];
            let amount = random.u32(..40_000);
            match random.u8(..8) {
                0 => {
                    flow.increase_stream_window(stream_id, &mut stream.window, amount).unwrap();
                    stream.window_bytes += i64::from(amount);
                }
                1 => {
                    flow.increase_connection_window(amount).unwrap();
                    connection_bytes += i64::from(amount);
                }
                2 => {
                    flow.set_initial_window(amount).unwrap();
                    let change_bytes = i64::from(amount) - initial_bytes;
                    streams.iter_mut().for_each(|stream| stream.window_bytes += change_bytes);
                    initial_bytes = amount.into();
                }
                3 => {
                    flow.remove_stream(stream_id, &stream.window);
                    *stream = new_stream(initial_bytes);
                }
                4 => {
                    while let Some(stream_id) = flow.pop_unblocked() {
                        let stream = &mut streams[u32::from(stream_id) as usize];
                        assert!(stream.is_waiting);
                        stream.is_waiting = !flow.resume(stream_id, &mut stream.window);
                        assert_eq!(stream.is_waiting, stream.window_bytes <= 0);
                    }
                    let mut waiting = streams.iter().filter(|stream| stream.is_waiting);
                    assert!(waiting.all(|stream| stream.window_bytes.min(connection_bytes) <= 0));
                }
                _ => {
                    let expected =
                        stream.window_bytes.min(connection_bytes).clamp(0, amount.into());
                    let reserved =
                        flow.reserve(stream_id, &mut stream.window, amount as usize, usize::MAX);
                    assert_eq!(reserved as i64, expected);
                    stream.window_bytes -= expected;
                    connection_bytes -= expected;
                    stream.is_waiting = expected < amount.into();
                }
            }
            let waiting_count = streams.iter().filter(|stream| stream.is_waiting).count();
            assert_eq!(flow.stream_blocked.len() + flow.connection_blocked.len(), waiting_count);
            assert!(flow.enlarged.len() <= streams.len());
        }
    }
}
