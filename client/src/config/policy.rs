//! The retry, hedging and throttling policies of gRFC A6.

use std::{fmt::Debug, time::Duration};

use tonic::Code;

/// When a call gets another attempt. Either policy may run a handler more than once.
#[derive(Clone, Debug, PartialEq)]
pub enum Policy {
    /// After an attempt fails.
    Retry(RetryPolicy),
    /// After a delay, without cancelling the attempts in flight.
    Hedge(HedgingPolicy),
}

/// Retry number `n` starts after `min(initial × multiplier^(n−1), max)`, with ±20% jitter.
#[derive(Clone, Debug, PartialEq)]
pub struct RetryPolicy {
    /// Includes the first attempt. At least 2; by default 5.
    pub max_attempts: u32,
    /// By default 50 ms.
    pub initial_backoff: Duration,
    /// By default 1 s.
    pub max_backoff: Duration,
    /// By default 2.
    pub backoff_multiplier: f64,
    /// By default `UNAVAILABLE`.
    pub retryable_codes: Vec<Code>,
}

/// Sends further attempts while earlier ones are in flight, and uses the first response.
#[derive(Clone, Debug, PartialEq)]
pub struct HedgingPolicy {
    /// Includes the first attempt. At least 2.
    pub max_attempts: u32,
    /// The delay between attempts. The method's 95th percentile latency adds about 5% more
    /// attempts.
    pub delay: Duration,
    /// Status codes that start the next attempt immediately instead of failing the call.
    pub non_fatal_codes: Vec<Code>,
}

/// A channel's retry budget. A failure costs one token, and retries and hedges stop while at most
/// half of `max_tokens` remain.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Throttling {
    /// The initial and maximum token count. At most 1,000; by default 100.
    pub max_tokens: f64,
    /// The fraction of a token that a success refunds. By default 0.08.
    pub token_ratio: f64,
}

impl Default for RetryPolicy {
    fn default() -> Self {
        Self {
            max_attempts: 5,
            initial_backoff: Duration::from_millis(50),
            max_backoff: Duration::from_secs(1),
            backoff_multiplier: 2.0,
            retryable_codes: vec![Code::Unavailable],
        }
    }
}

impl HedgingPolicy {
    /// One hedge, after `delay` or as soon as the first attempt is `UNAVAILABLE`.
    pub fn after(delay: Duration) -> Self {
        Self { max_attempts: 2, delay, non_fatal_codes: vec![Code::Unavailable] }
    }
}

impl Default for Throttling {
    fn default() -> Self {
        Self { max_tokens: 100.0, token_ratio: 0.08 }
    }
}

impl Policy {
    /// The status codes that permit another attempt.
    pub(crate) fn codes(&self) -> &[Code] {
        match self {
            Self::Retry(policy) => &policy.retryable_codes,
            Self::Hedge(policy) => &policy.non_fatal_codes,
        }
    }

    pub(crate) fn max_attempts(&self) -> u32 {
        match self {
            Self::Retry(policy) => policy.max_attempts,
            Self::Hedge(policy) => policy.max_attempts,
        }
    }

    pub(super) fn validate(&self) -> Result<(), String> {
        let max_attempts = self.max_attempts();
        require(max_attempts > 1, "maxAttempts must be at least 2", max_attempts)?;
        let Self::Retry(policy) = self else { return Ok(()) };
        let RetryPolicy { initial_backoff, max_backoff, backoff_multiplier, .. } = *policy;
        let codes = &policy.retryable_codes;
        require(!initial_backoff.is_zero(), "initialBackoff must be above 0", initial_backoff)?;
        require(!max_backoff.is_zero(), "maxBackoff must be above 0", max_backoff)?;
        require(backoff_multiplier > 0.0, "backoffMultiplier must be above 0", backoff_multiplier)?;
        require(!codes.is_empty(), "retryableStatusCodes must not be empty", codes)
    }
}

impl Throttling {
    pub(super) fn validate(self) -> Result<(), String> {
        let Self { max_tokens, token_ratio } = self;
        let is_in_range = max_tokens > 0.0 && max_tokens <= 1000.0;
        require(is_in_range, "maxTokens must be above 0 and at most 1000", max_tokens)?;
        require(token_ratio >= 0.001, "tokenRatio must be at least 0.001", token_ratio)
    }
}

fn require(is_valid: bool, requirement: &str, value: impl Debug) -> Result<(), String> {
    if is_valid { Ok(()) } else { Err(format!("{requirement}, got {value:?}")) }
}
