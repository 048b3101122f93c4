//! Feeds the stream table of an HTTP/1.1 connection, which has at most one call.

use bytes::Bytes;
use http::request::Parts;

use super::{receiving::RequestEvent, table::Streams};
use crate::{
    call::map_status_to_code,
    connection::{incoming::IncomingCall, thread_state::ThreadState},
};

impl Streams {
    /// `body` is as much of the body as has arrived.
    pub(crate) fn admit_http1_request(
        &mut self,
        head: Parts,
        body: Bytes,
        is_end: bool,
        thread: &mut ThreadState,
    ) {
        let mut call = IncomingCall::from_http1(head, body.to_vec(), is_end);
        self.translate_call(&mut call, &thread.incoming.fields);
        thread.incoming.calls.push(call);
        self.admit_incoming(thread);
    }

    /// Discards the event if the call has ended.
    pub(crate) fn receive_http1_body(&mut self, event: RequestEvent<'_>) {
        if let Some(key) = self.find_only_key() {
            self.apply_to_stream(key, event);
            self.poll_stream(key);
        }
    }

    /// Reacts to what hyper has taken of the response.
    pub(crate) fn advance_http1_response(&mut self) {
        let Some(key) = self.find_only_key() else { return };
        if self.http1_mut().is_response_complete() {
            let code = map_status_to_code(self.http1_mut().status);
            self.close_stream(key, code);
        } else if self.http1_mut().can_resume_writer() {
            self.poll_stream(key);
        }
    }

    fn find_only_key(&self) -> Option<usize> {
        self.table.iter().next().map(|(key, _)| key)
    }
}
