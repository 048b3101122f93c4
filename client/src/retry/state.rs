//! Decides when a call's attempts start. The caller passes in the time, and does all I/O.

use std::time::Duration;

use raincheck_wire::refusal::Pushback;
use tokio::time::Instant;

use super::throttle::RetryThrottle;
use crate::{
    config::{Policy, RetryPolicy, Throttling},
    deadline::saturating_add_duration,
    failure::{AttemptProgress, Failure},
};

/// The retry settings and budget that all of a channel's calls share.
pub(crate) struct RetryRules {
    pub(crate) throttle: RetryThrottle,
    /// Configured policies are throttled only if the config has `retryThrottling`. Retries of
    /// methods without a policy are always throttled.
    throttles_policies: bool,
    attempt_limit: u32,
    /// The backoff and attempt limit for methods without a policy.
    default_policy: RetryPolicy,
}

impl RetryRules {
    pub(crate) fn new(throttling: Option<Throttling>, attempt_limit: u32) -> Self {
        Self {
            throttle: RetryThrottle::new(throttling.unwrap_or_default()),
            throttles_policies: throttling.is_some(),
            attempt_limit,
            default_policy: RetryPolicy::default(),
        }
    }

    /// Returns the throttle that applies to calls with `policy`, if any.
    pub(crate) fn select_throttle(&self, policy: Option<&Policy>) -> Option<&RetryThrottle> {
        (policy.is_none() || self.throttles_policies).then_some(&self.throttle)
    }
}

/// How a failed attempt affects its call.
#[derive(Debug, PartialEq, Eq)]
pub(crate) enum RetryDecision {
    /// The failure is the call's final status, and other attempts are cancelled.
    Final,
    /// The call continues while any attempt is in flight or scheduled.
    Retryable,
}

pub(crate) struct RetryState<'a> {
    rules: &'a RetryRules,
    policy: Option<&'a Policy>,
    /// Excludes the transparent retry.
    started_count: u32,
    /// Backoffs since the start or the last pushback.
    backoff_count: i32,
    next_attempt_at: Option<Instant>,
    is_stopped: bool,
    /// When the call's one transparent retry became due.
    transparent_retry_at: Option<Instant>,
    has_used_transparent_retry: bool,
}

impl<'a> RetryState<'a> {
    pub(crate) fn new(rules: &'a RetryRules, policy: Option<&'a Policy>, now: Instant) -> Self {
        Self {
            rules,
            policy,
            started_count: 0,
            backoff_count: 0,
            next_attempt_at: Some(now),
            is_stopped: false,
            transparent_retry_at: None,
            has_used_transparent_retry: false,
        }
    }

    /// When the next attempt should start, if one should.
    pub(crate) fn next_due_at(&self) -> Option<Instant> {
        self.transparent_retry_at.or(self.next_attempt_at)
    }

    /// Returns whether the scheduled attempt may start. A throttled hedge is cancelled.
    pub(crate) fn may_start(&mut self) -> bool {
        let is_hedge =
            self.is_hedging() && self.started_count > 0 && self.transparent_retry_at.is_none();
        if is_hedge && !self.has_budget() {
            self.stop();
        }
        self.next_due_at().is_some()
    }

    /// The number of attempts before the scheduled one, as gRFC A6 counts them. Without a policy
    /// every retry is transparent, so the count is 0.
    pub(crate) fn previous_attempt_count(&self) -> u32 {
        self.policy
            .map_or(0, |_| self.started_count - u32::from(self.transparent_retry_at.is_some()))
    }

    /// The number of attempts started, excluding the transparent retry.
    pub(crate) fn started_count(&self) -> u32 {
        self.started_count
    }

    pub(crate) fn record_start(&mut self, now: Instant) {
        if self.transparent_retry_at.take().is_some() {
            return;
        }
        self.started_count += 1;
        self.next_attempt_at = None;
        if let Some(Policy::Hedge(policy)) = self.policy {
            self.schedule_attempt(now, policy.delay);
        }
    }

    /// Starts no more attempts.
    pub(crate) fn stop(&mut self) {
        self.is_stopped = true;
        self.next_attempt_at = None;
        self.transparent_retry_at = None;
    }

    /// Schedules the attempt that follows `failure`, if any. `jitter` is uniform from 0 to 1.
    pub(crate) fn record_failure(
        &mut self,
        failure: &Failure,
        now: Instant,
        jitter: f64,
    ) -> RetryDecision {
        let has_stop_pushback = failure.pushback == Some(Pushback::Stop);
        if failure.progress == AttemptProgress::NotProcessed
            && !(self.has_used_transparent_retry || self.is_stopped || has_stop_pushback)
        {
            self.transparent_retry_at = Some(now);
            self.has_used_transparent_retry = true;
            return RetryDecision::Retryable;
        }
        let is_retryable = match self.policy {
            Some(policy) => policy.codes().contains(&failure.status.code()),
            None => failure.progress.is_not_executed(),
        };
        if (is_retryable || has_stop_pushback)
            && let Some(throttle) = self.rules.select_throttle(self.policy)
        {
            throttle.record_failure();
        }
        if !is_retryable || has_stop_pushback || !self.has_budget() {
            self.stop();
        } else if let Some(Pushback::After(delay)) = failure.pushback {
            self.backoff_count = 0;
            self.schedule_attempt(now, delay);
        } else {
            let delay = self.next_backoff(jitter);
            self.schedule_attempt(now, delay);
        }
        // A hedge that did not execute must not cancel the attempts that may have.
        if is_retryable || failure.progress.is_not_executed() {
            RetryDecision::Retryable
        } else {
            RetryDecision::Final
        }
    }

    pub(crate) fn is_hedging(&self) -> bool {
        matches!(self.policy, Some(Policy::Hedge(_)))
    }

    fn has_budget(&self) -> bool {
        self.rules.select_throttle(self.policy).is_none_or(RetryThrottle::allows_retry)
    }

    fn schedule_attempt(&mut self, now: Instant, delay: Duration) {
        let max_attempts =
            self.policy.map_or(self.rules.default_policy.max_attempts, Policy::max_attempts);
        if !self.is_stopped && self.started_count < max_attempts.min(self.rules.attempt_limit) {
            self.next_attempt_at = Some(saturating_add_duration(now, delay));
        }
    }

    fn next_backoff(&mut self, jitter: f64) -> Duration {
        let policy = match self.policy {
            Some(Policy::Hedge(_)) => return Duration::ZERO,
            Some(Policy::Retry(policy)) => policy,
            None => &self.rules.default_policy,
        };
        let growth = policy.backoff_multiplier.powi(self.backoff_count);
        self.backoff_count += 1;
        let seconds = policy.initial_backoff.as_secs_f64() * growth;
        let seconds = seconds.min(policy.max_backoff.as_secs_f64()) * (0.8 + 0.4 * jitter);
        Duration::try_from_secs_f64(seconds).unwrap_or(Duration::MAX)
    }
}

#[cfg(test)]
mod tests;
