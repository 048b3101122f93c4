//! Retry and hedging decisions, as gRFC A6 specifies them.

mod state;
mod throttle;

pub(crate) use self::state::{RetryDecision, RetryRules, RetryState};
