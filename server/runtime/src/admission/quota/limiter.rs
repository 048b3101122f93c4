//! The rate-limiting algorithms. Checking a call and recording it are separate steps, since a call
//! that one quota refuses must not count against another.

use std::{collections::VecDeque, sync::Arc, time::Duration};

use governor::{
    RateLimiter,
    clock::Clock,
    middleware::NoOpMiddleware,
    nanos::Nanos,
    state::{NotKeyed, StateStore},
};
use parking_lot::Mutex;

use super::rule::{Quota, QuotaKind};

/// A sliding window stores its calls in at most this many groups. A call counts until the last call
/// of its group expires, so the quota is never exceeded and is at most 1/64 stricter than
/// configured.
const WINDOW_GROUPS: u32 = 64;

/// One caller's usage of one quota. Times are measured from the server's start.
#[derive(Default)]
pub(super) struct QuotaUsage {
    /// When all of the usage expires. For a token bucket, this is the entire state.
    pub(super) expires_at: Duration,
    /// The calls in a window: the expiry time and call count of each group.
    groups: VecDeque<(Duration, u32)>,
    calls: u32,
}

pub(super) enum QuotaLimiter {
    TokenBucket(TokenBucket),
    Window { calls: u32, period: Duration, is_sliding: bool },
}

impl QuotaLimiter {
    pub(super) fn new(quota: &Quota) -> Self {
        let calls = quota.calls.get();
        let period = quota.period;
        match quota.kind {
            QuotaKind::TokenBucket { burst } => {
                let rate =
                    governor::Quota::with_period(period / calls).expect("checked by parsing");
                Self::TokenBucket(TokenBucket::new(rate.allow_burst(burst)))
            }
            QuotaKind::FixedWindow => Self::Window { calls, period, is_sliding: false },
            QuotaKind::SlidingWindow => Self::Window { calls, period, is_sliding: true },
        }
    }

    /// Returns the time until a call would be allowed, or zero if it is allowed now.
    pub(super) fn retry_delay(&self, usage: &mut QuotaUsage, now: Duration) -> Duration {
        match self {
            Self::TokenBucket(bucket) => {
                bucket.try_call(usage.expires_at, now).err().unwrap_or_default()
            }
            Self::Window { calls, .. } => {
                while let Some((_, count)) = usage.groups.pop_front_if(|(end, _)| *end <= now) {
                    usage.calls -= count;
                }
                let oldest = usage.groups.front().filter(|_| usage.calls >= *calls);
                oldest.map_or(Duration::ZERO, |(end, _)| *end - now)
            }
        }
    }

    /// Records a call for which [`retry_delay`](Self::retry_delay) has just returned zero.
    pub(super) fn record_call(&self, usage: &mut QuotaUsage, now: Duration) {
        match *self {
            Self::TokenBucket(ref bucket) => {
                usage.expires_at =
                    bucket.try_call(usage.expires_at, now).unwrap_or(usage.expires_at);
            }
            Self::Window { calls, period, is_sliding } => {
                if is_sliding || usage.groups.is_empty() {
                    usage.expires_at = now + period;
                }
                let group_size = if is_sliding { calls.div_ceil(WINDOW_GROUPS) } else { calls };
                let open_group = usage.groups.pop_back_if(|(end, count)| {
                    *count < group_size
                        && (!is_sliding || usage.expires_at - *end < period / WINDOW_GROUPS)
                });
                usage
                    .groups
                    .push_back((usage.expires_at, open_group.map_or(1, |(_, count)| count + 1)));
                usage.calls += 1;
            }
        }
    }
}

/// A `governor` rate limiter, into which the time and one caller's state are loaded for each
/// decision.
pub(super) struct TokenBucket {
    limiter: RateLimiter<NotKeyed, SharedNanos, SharedNanos, NoOpMiddleware<Nanos>>,
    now: SharedNanos,
    state: SharedNanos,
}

#[derive(Clone, Default)]
struct SharedNanos(Arc<Mutex<Nanos>>);

impl TokenBucket {
    fn new(rate: governor::Quota) -> Self {
        let now = SharedNanos::default();
        let state = SharedNanos::default();
        Self { limiter: RateLimiter::new(rate, state.clone(), now.clone()), now, state }
    }

    /// Returns the state after an allowed call, or else the retry delay.
    fn try_call(&self, state: Duration, now: Duration) -> Result<Duration, Duration> {
        *self.now.0.lock() = now.into();
        *self.state.0.lock() = state.into();
        self.limiter.check().map_err(|refused| refused.wait_time_from(now.into()))?;
        Ok((*self.state.0.lock()).into())
    }
}

impl Clock for SharedNanos {
    type Instant = Nanos;

    fn now(&self) -> Nanos {
        *self.0.lock()
    }
}

impl StateStore for SharedNanos {
    type Key = NotKeyed;

    fn measure_and_replace<T, F, E>(&self, _: &NotKeyed, decide: F) -> Result<T, E>
    where
        F: Fn(Option<Nanos>) -> Result<(T, Nanos), E>,
    {
        let mut state = self.0.lock();
        let (outcome, next) = decide(Some(*state))?;
        *state = next;
        Ok(outcome)
    }
}
