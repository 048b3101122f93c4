//! Request and response bodies: buffering for retries, sending, size limits and trailers.

mod replay;
mod size_limit;
mod trailers;
mod upload;

pub(crate) use self::{
    replay::{ReplayBudget, ReplayBuffer},
    size_limit::SizeLimit,
    trailers::sanitize_trailers,
    upload::{Upload, send_request_body},
};
