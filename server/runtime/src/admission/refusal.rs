//! A refusal, and the trailers that report it to the client.

use std::time::Duration;

use http::{HeaderMap, HeaderValue};
use raincheck_wire::refusal::{PUSHBACK, Pushback, REFUSED};
use tonic::Status;

use crate::types::RefusalReason;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Refusal {
    pub(crate) reason: RefusalReason,
    pub(crate) pushback: Pushback,
    /// The call waited too long to be read, and its caller is one of those that cause the delay.
    pub(crate) causes_read_backlog: bool,
}

/// How to compute the pushback of each call in a run, which is done outside the admission lock.
#[derive(Clone, Copy)]
pub(super) enum PushbackRule {
    Exact(Duration),
    Jittered { mean_micros: u32, stops_retries: bool },
}

impl PushbackRule {
    /// A uniformly random `jitter` gives between a half and one and a half times the mean.
    pub(super) fn apply(self, is_retry: bool, jitter: u8) -> Pushback {
        match self {
            Self::Exact(delay) => Pushback::After(delay),
            Self::Jittered { stops_retries: true, .. } if is_retry => Pushback::Stop,
            Self::Jittered { mean_micros, .. } => {
                let micros = u64::from(mean_micros) * (128 + u64::from(jitter)) / 256;
                Pushback::After(Duration::from_micros(micros))
            }
        }
    }
}

/// The refusal of every remaining call in a run.
#[derive(Clone, Copy)]
pub(super) struct RunRefusal {
    pub(super) reason: RefusalReason,
    pub(super) pushback: PushbackRule,
    pub(super) causes_read_backlog: bool,
}

impl RunRefusal {
    pub(super) fn to_refusal(self, is_retry: bool) -> Refusal {
        let Self { reason, pushback, causes_read_backlog } = self;
        let pushback = pushback.apply(is_retry && reason.is_overload(), fastrand::u8(..));
        Refusal { reason, pushback, causes_read_backlog }
    }
}

impl Refusal {
    /// Includes `raincheck-refused` only if the handler never ran.
    pub(crate) fn trailers(self, handler_ran: bool) -> HeaderMap {
        let [name, message] = self.reason.header_values();
        let mut trailers = HeaderMap::with_capacity(5);
        trailers.insert(Status::GRPC_STATUS, (self.reason.code() as u16).into());
        trailers.insert(Status::GRPC_MESSAGE, message);
        // A call that a shutdown aborts is like one lost in a crash: it is no sign of overload.
        if !(handler_ran && self.reason == RefusalReason::ShuttingDown) {
            // Keep it out of the HPACK table, where its varying values would evict constant fields.
            let mut pushback = HeaderValue::from(self.pushback);
            pushback.set_sensitive(true);
            trailers.insert(PUSHBACK, pushback);
        }
        if !handler_ran {
            trailers.insert(REFUSED, name);
        }
        trailers
    }
}
