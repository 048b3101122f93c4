//! A prepared method, which builds the headers and messages of each call.

use std::{borrow::Cow, collections::BTreeSet, time::Duration};

use anyhow::{Result, ensure};
use bytes::Bytes;
use http::HeaderMap;
use prost_reflect::MessageDescriptor;
use raincheck_wire::{connect::RequestHead, framing::PREFIX_BYTES};

use super::{
    call_seed::CallInputs,
    compression::{Compression, frame_message},
    encoder::Encoder,
    expectations::Expectations,
    metadata::Metadata,
    template::TemplateContext,
};
use crate::{
    expression::Scope,
    load::{Nanos, to_nanos},
    random::RandomStream,
};

/// The length and message rate of a streaming call.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct StreamOptions {
    /// The number of messages to send, or to receive for a server-streaming method.
    pub(crate) count: Option<u64>,
    pub(crate) interval: Duration,
    pub(crate) duration: Option<Duration>,
}

impl StreamOptions {
    /// The time at which to close a stream that began at `started`.
    pub(crate) fn end(&self, started: Nanos) -> Nanos {
        self.duration.map_or(Nanos::MAX, |duration| started.saturating_add(to_nanos(duration)))
    }
}

pub(super) enum Message {
    /// Framed once and shared by every call.
    Fixed(Bytes),
    Templated(Encoder),
}

/// One method, ready to be called.
pub(crate) struct Method {
    /// The method's name in reports.
    pub(crate) name: String,
    pub(crate) input: MessageDescriptor,
    pub(crate) client_streams: bool,
    pub(crate) server_streams: bool,
    pub(crate) stream: StreamOptions,
    pub(crate) metadata: Metadata,
    pub(crate) scope: Scope,
    pub(crate) expectations: Expectations,
    /// Whether the next method of the workload is called after this one succeeds.
    pub(crate) has_next_step: bool,
    /// How long the server has to end a two-way stream that is half-closed at its duration.
    pub(crate) half_close_grace: Nanos,
    /// The `bytes` fields that have a constant that looks like hexadecimal.
    pub(crate) hex_fields: BTreeSet<String>,
    /// The request that was generated from the schema, if the user supplied none.
    pub(crate) generated: Option<String>,
    pub(super) path: String,
    pub(super) headers: HeaderMap,
    pub(super) messages: Vec<Message>,
    pub(super) framing: Framing,
}

/// How request messages are framed.
#[derive(Clone, Copy, Default)]
pub(crate) struct Framing {
    pub(crate) compression: Option<Compression>,
    pub(crate) max_bytes: Option<usize>,
}

impl Framing {
    /// Frames the message that `write` appends, unless it is too large.
    pub(super) fn frame(
        self,
        size_hint: usize,
        write: impl FnOnce(&mut Vec<u8>) -> Result<()>,
    ) -> Result<Bytes> {
        let framed = frame_message(size_hint, self.compression, write)?;
        let size = framed.len() - PREFIX_BYTES;
        let max_bytes = self.max_bytes.unwrap_or(usize::MAX);
        ensure!(
            size <= max_bytes,
            "a message of {size} bytes exceeds --max-send-message-size of {max_bytes} bytes"
        );
        Ok(framed)
    }
}

impl Method {
    /// Whether only the server streams.
    pub(crate) fn is_subscription(&self) -> bool {
        self.server_streams && !self.client_streams
    }

    pub(crate) fn messages_per_call(&self) -> u64 {
        match self.stream {
            _ if !self.client_streams => 1,
            StreamOptions { count: Some(count), .. } => count,
            StreamOptions { duration: Some(_), .. } => u64::MAX,
            _ => self.messages.len() as u64,
        }
    }

    /// The head of a request whose `attempt_headers` replace the constant ones of the same name.
    /// `method_index` is this method's index in its workload.
    pub(crate) fn to_head<'a>(
        &'a self,
        method_index: usize,
        attempt_headers: &'a HeaderMap,
    ) -> RequestHead<'a> {
        RequestHead {
            path: &self.path,
            headers: &self.headers,
            attempt_headers,
            user_agent: None,
            cache_index: Some(method_index),
        }
    }

    /// Returns the framed message at `position` in `call`. Successive calls cycle through the list
    /// of messages, but a client-streaming call sends the list from its start.
    pub(crate) fn build_message(&self, call: CallInputs, position: u64) -> Result<Cow<'_, Bytes>> {
        let request_index = if self.client_streams { position } else { call.seed.request_index };
        match &self.messages[(request_index % self.messages.len() as u64) as usize] {
            Message::Fixed(framed) => Ok(Cow::Borrowed(framed)),
            Message::Templated(encoder) => {
                let stream = RandomStream::Message(position);
                let mut context = TemplateContext::new(call, &self.scope, stream);
                let write = |out: &mut _| encoder.encode(&mut context, out);
                self.framing.frame(encoder.size_hint(), write).map(Cow::Owned)
            }
        }
    }
}
