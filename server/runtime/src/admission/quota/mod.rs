//! Quotas: per-caller rate limits.

mod limiter;
mod rule;
#[cfg(test)]
mod tests;

use std::time::{Duration, Instant};

use foldhash::HashMap;

use self::limiter::{QuotaLimiter, QuotaUsage};
pub use self::rule::{InvalidQuota, Quota};
use crate::types::Caller;

/// Beyond this many callers with unexpired usage, further callers share one usage record.
const MAX_TRACKED_CALLERS: usize = 65_536;
const EVICTION_INTERVAL: Duration = Duration::from_secs(1);

pub(super) struct QuotaSet {
    states: Vec<QuotaState>,
    epoch: Instant,
    /// The latest time seen. I/O threads read the clock before they take the admission lock, so
    /// times can arrive out of order.
    latest_time: Duration,
}

/// One quota and each caller's usage of it.
struct QuotaState {
    quota: Quota,
    limiter: QuotaLimiter,
    /// Callers whose own quota replaces this one.
    exempt_callers: Vec<Caller>,
    usage_by_caller: HashMap<Caller, QuotaUsage>,
    overflow_usage: QuotaUsage,
    next_eviction_at: Duration,
}

impl QuotaSet {
    pub(super) fn new(now: Instant) -> Self {
        Self { states: Vec::new(), epoch: now, latest_time: Duration::ZERO }
    }

    /// Replaces the quotas. Unchanged quotas keep their usage.
    pub(super) fn set_quotas(&mut self, quotas: &[Quota]) {
        let mut old_states = std::mem::take(&mut self.states);
        for quota in quotas {
            let old_index = old_states.iter().position(|state| state.quota == *quota);
            let mut state = old_index
                .map_or_else(|| QuotaState::new(quota), |index| old_states.swap_remove(index));
            let same_method = quotas.iter().filter(|other| other.method == quota.method);
            state.exempt_callers = same_method.filter_map(|other| other.caller.clone()).collect();
            self.states.push(state);
        }
    }

    /// Records up to `max_count` calls, as far as the quotas allow. Returns their number, and the
    /// exact time until the next call would be allowed, unless it is allowed now.
    pub(super) fn record_calls(
        &mut self,
        path: &str,
        caller: &Caller,
        max_count: u32,
        now: Instant,
    ) -> (u32, Option<Duration>) {
        let mut states =
            self.states.iter_mut().filter(|state| state.covers(path, caller)).peekable();
        if states.peek().is_none() {
            return (max_count, None);
        }
        let now = now.saturating_duration_since(self.epoch).max(self.latest_time);
        self.latest_time = now;
        let mut usages: Vec<_> = states.map(|state| state.find_usage(caller, now)).collect();
        let mut count = 0;
        loop {
            let delays = usages.iter_mut().map(|(limiter, usage)| limiter.retry_delay(usage, now));
            let delay = delays.max().filter(|delay| !delay.is_zero());
            if delay.is_some() || count == max_count {
                return (count, delay);
            }
            usages.iter_mut().for_each(|(limiter, usage)| limiter.record_call(usage, now));
            count += 1;
        }
    }
}

impl QuotaState {
    fn new(quota: &Quota) -> Self {
        Self {
            quota: quota.clone(),
            limiter: QuotaLimiter::new(quota),
            exempt_callers: Vec::new(),
            usage_by_caller: HashMap::default(),
            overflow_usage: QuotaUsage::default(),
            next_eviction_at: Duration::ZERO,
        }
    }

    fn find_usage(&mut self, caller: &Caller, now: Duration) -> (&QuotaLimiter, &mut QuotaUsage) {
        if now >= self.next_eviction_at {
            self.next_eviction_at = now + EVICTION_INTERVAL;
            self.usage_by_caller.retain(|_, usage| usage.expires_at > now);
        }
        let usage = if self.usage_by_caller.len() < MAX_TRACKED_CALLERS {
            self.usage_by_caller.entry(caller.clone()).or_default()
        } else {
            self.usage_by_caller.get_mut(caller).unwrap_or(&mut self.overflow_usage)
        };
        (&self.limiter, usage)
    }

    fn covers(&self, path: &str, caller: &Caller) -> bool {
        self.quota.method.as_ref().is_none_or(|method| method.covers(path))
            && match &self.quota.caller {
                Some(named_caller) => named_caller == caller,
                None => !self.exempt_callers.contains(caller),
            }
    }
}
