//! Applies received frames, other than field blocks, to the connection's state.

use super::state::{Role, State};
use crate::{
    config::FRAME_BYTES_RANGE,
    error::{ConnectionError, ErrorCode, StreamError},
    event::{Event, ResetCause},
    field_buffer::FieldBuffer,
    frame::{self, DataChunk, Frame, Received, Setting},
    stream_id::StreamId,
};

type ReceiveResult<'a> = Result<Option<Event<'a>>, ConnectionError>;

const WINDOW_OVERFLOW: ConnectionError = ConnectionError {
    code: ErrorCode::FLOW_CONTROL_ERROR,
    reason: "a flow-control window exceeds 2^31 - 1 bytes",
};

const WINDOW_EXCEEDED: ConnectionError = ConnectionError {
    code: ErrorCode::FLOW_CONTROL_ERROR,
    reason: "DATA exceeds the flow-control window",
};

impl State {
    pub(super) fn receive<'input>(
        &mut self,
        received: Received<'_, 'input>,
        fields: &mut FieldBuffer,
    ) -> ReceiveResult<'input> {
        if !self.peer.is_received && !matches!(received, Received::Frame(Frame::Settings(_))) {
            return Err(ConnectionError::protocol("the first frame is not SETTINGS"));
        }
        let is_continuation = matches!(received, Received::Frame(Frame::Continuation { .. }));
        if self.partial_block.is_some() && !is_continuation {
            return Err(ConnectionError::protocol("another frame interrupts a field block"));
        }
        let frame = match received {
            Received::Data(chunk) => return self.receive_data(chunk),
            Received::Frame(frame) => frame,
        };
        match frame {
            Frame::Headers { frame, fragment, is_end_headers } => {
                self.receive_headers(frame, fragment, is_end_headers, fields)
            }
            Frame::Continuation { stream_id, fragment, is_end_headers } => {
                self.receive_continuation(stream_id, fragment, is_end_headers, fields)
            }
            Frame::RstStream { stream_id, code } => {
                self.check_not_idle(stream_id)?;
                let cause = ResetCause::Peer(code);
                let stream = self.remove_stream(stream_id);
                Ok(stream.map(|stream| Event::Reset { stream_id, token: stream.token, cause }))
            }
            Frame::WindowUpdate { stream_id, increment } => {
                self.receive_window_update(stream_id, increment)
            }
            Frame::Settings(settings) => {
                self.receive_settings(settings.iter().map(Setting::decode))
            }
            Frame::SettingsAck => {
                self.is_config_acknowledged = true;
                Ok(None)
            }
            Frame::Ping { payload, is_ack: true } => Ok(Some(Event::PingAck { payload })),
            Frame::Ping { payload, is_ack: false } => {
                frame::write_ping(&mut self.output, payload, true);
                self.record_reply();
                Ok(None)
            }
            Frame::GoAway { last_stream_id, code } => {
                self.receive_goaway(last_stream_id);
                Ok(Some(Event::GoAway { code }))
            }
            // RST_STREAM must not be sent on an idle stream.
            Frame::Priority { stream_id, error: Some(error) } if self.is_idle_stream(stream_id) => {
                Err(ConnectionError::new(error.code, error.reason))
            }
            Frame::Priority { stream_id, error: Some(error) } => {
                Ok(self.fail_stream(stream_id, error))
            }
            Frame::Priority { error: None, .. } | Frame::Unknown => Ok(None),
        }
    }

    fn receive_data<'input>(&mut self, chunk: DataChunk<'input>) -> ReceiveResult<'input> {
        let DataChunk { stream_id, data, flow_bytes, is_end_stream: is_end } = chunk;
        self.replenish_connection_window(flow_bytes)?;
        let excess_bytes = self.allowed_excess_bytes();
        let Some(stream) = self.streams.get_mut(&stream_id) else {
            self.check_not_idle(stream_id)?;
            if stream_id <= self.max_reset_stream_id {
                return Ok(None);
            }
            let error = StreamError::new(ErrorCode::STREAM_CLOSED, "DATA on a closed stream");
            return Ok(self.fail_stream(stream_id, error));
        };
        if let Err(error) = stream.receive_state.record_body(data.len(), is_end) {
            return Ok(self.fail_stream(stream_id, error));
        }
        if !stream.receive_window.allows(flow_bytes, excess_bytes) {
            let error = StreamError::new(WINDOW_EXCEEDED.code, WINDOW_EXCEEDED.reason);
            return Ok(self.fail_stream(stream_id, error));
        }
        let token = stream.token;
        stream.receive_window.consume(flow_bytes);
        let padding_bytes = flow_bytes - data.len() as u32;
        if stream.is_closed() {
            self.remove_stream(stream_id);
        } else if !is_end && let Some(increment) = stream.receive_window.release(padding_bytes) {
            frame::write_window_update(&mut self.output, stream_id, increment);
            self.record_reply();
        }
        Ok((is_end || !data.is_empty()).then_some(Event::Data { stream_id, token, data, is_end }))
    }

    /// The owner takes no part in this, so no reset can return a byte twice or never.
    fn replenish_connection_window(&mut self, byte_count: u32) -> Result<(), ConnectionError> {
        if !self.receive_window.allows(byte_count, 0) {
            return Err(WINDOW_EXCEEDED);
        }
        self.receive_window.consume(byte_count);
        if let Some(increment) = self.receive_window.release(byte_count) {
            frame::write_window_update(&mut self.output, StreamId::CONNECTION, increment);
            self.record_reply();
        }
        Ok(())
    }

    fn receive_window_update(
        &mut self,
        stream_id: StreamId,
        increment: u32,
    ) -> ReceiveResult<'static> {
        const ZERO_INCREMENT: &str = "WINDOW_UPDATE has an increment of 0";
        if stream_id == StreamId::CONNECTION {
            if increment == 0 {
                return Err(ConnectionError::protocol(ZERO_INCREMENT));
            }
            self.send_flow.increase_connection_window(increment).map_err(|_| WINDOW_OVERFLOW)?;
            return Ok(None);
        }
        self.check_not_idle(stream_id)?;
        let Some(stream) = self.streams.get_mut(&stream_id) else { return Ok(None) };
        let window = &mut stream.send_window;
        let error = match self.send_flow.increase_stream_window(stream_id, window, increment) {
            Ok(()) if increment > 0 => return Ok(None),
            Ok(()) => StreamError::protocol(ZERO_INCREMENT),
            Err(_) => StreamError::new(WINDOW_OVERFLOW.code, WINDOW_OVERFLOW.reason),
        };
        Ok(self.fail_stream(stream_id, error))
    }

    fn receive_settings(
        &mut self,
        settings: impl Iterator<Item = Setting>,
    ) -> ReceiveResult<'static> {
        if !std::mem::replace(&mut self.peer.is_received, true) {
            self.peer.max_concurrent_streams = u32::MAX;
        }
        let max_enable_push = u32::from(self.role == Role::Server);
        for Setting { id, value } in settings {
            match id {
                Setting::HEADER_TABLE_SIZE => self.encoder.set_peer_table_size(value),
                Setting::ENABLE_PUSH if value > max_enable_push => {
                    return Err(ConnectionError::protocol("SETTINGS_ENABLE_PUSH is invalid"));
                }
                Setting::MAX_CONCURRENT_STREAMS => self.peer.max_concurrent_streams = value,
                Setting::INITIAL_WINDOW_SIZE => {
                    self.send_flow.set_initial_window(value).map_err(|_| WINDOW_OVERFLOW)?;
                }
                Setting::MAX_FRAME_SIZE if !FRAME_BYTES_RANGE.contains(&value) => {
                    return Err(ConnectionError::protocol("SETTINGS_MAX_FRAME_SIZE is invalid"));
                }
                Setting::MAX_FRAME_SIZE => self.peer.max_frame_bytes = value as usize,
                Setting::MAX_HEADER_LIST_SIZE => self.peer.max_header_list_bytes = value,
                _ => {}
            }
        }
        frame::write_settings_ack(&mut self.output);
        self.record_reply();
        Ok(Some(Event::Settings))
    }

    fn receive_goaway(&mut self, last_stream_id: StreamId) {
        // No open stream is above this id, so a repeated GOAWAY need not visit the streams.
        let max_open_id = self.received_goaway_id.unwrap_or(self.last_stream_id);
        self.received_goaway_id = Some(max_open_id);
        if self.role == Role::Server || last_stream_id >= max_open_id {
            return;
        }
        let excluded = self.streams.extract_if(|stream_id, _| *stream_id > last_stream_id);
        for (stream_id, stream) in excluded {
            self.send_flow.remove_stream(stream_id, &stream.send_window);
            self.unprocessed_streams.push((stream_id, stream.token));
        }
        // They are popped from the end, so the oldest request is retried first.
        self.unprocessed_streams.sort_unstable_by(|first, second| second.cmp(first));
        self.received_goaway_id = Some(self.streams.keys().copied().max().unwrap_or_default());
        self.max_reset_stream_id = self.last_stream_id;
    }

    fn check_not_idle(&self, stream_id: StreamId) -> Result<(), ConnectionError> {
        match self.is_idle_stream(stream_id) {
            true => Err(ConnectionError::protocol("a frame refers to an idle stream")),
            false => Ok(()),
        }
    }
}
