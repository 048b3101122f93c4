//! The metadata with which a server refuses a call and controls its retries.

mod headers;
mod hop_id;

pub use self::{
    headers::{
        PREVIOUS_ATTEMPTS, PUSHBACK, Pushback, REFUSED, REFUSED_BY, SHUTTING_DOWN,
        UNEXECUTED_ATTEMPTS, read_previous_attempts, write_attempt_counts,
    },
    hop_id::HopId,
};
