//! The retry budget of gRFC A6, which all of a channel's calls share.

use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

use tracing::debug;

use crate::config::Throttling;

const MILLITOKENS_PER_TOKEN: u32 = 1000;

pub(crate) struct RetryThrottle {
    millitokens: AtomicU32,
    max_millitokens: u32,
    refund_millitokens: u32,
}

impl RetryThrottle {
    pub(crate) fn new(throttling: Throttling) -> Self {
        // Truncates to three decimal places. The epsilon protects the third from rounding error.
        let to_millitokens =
            |tokens: f64| (tokens * f64::from(MILLITOKENS_PER_TOKEN) + 1e-6) as u32;
        let max_millitokens = to_millitokens(throttling.max_tokens);
        Self {
            millitokens: max_millitokens.into(),
            max_millitokens,
            refund_millitokens: to_millitokens(throttling.token_ratio),
        }
    }

    pub(crate) fn allows_retry(&self) -> bool {
        self.is_above_threshold(self.millitokens.load(Relaxed))
    }

    pub(crate) fn record_failure(&self) {
        let charge = |millitokens: u32| millitokens.saturating_sub(MILLITOKENS_PER_TOKEN);
        let previous = self.millitokens.update(Relaxed, Relaxed, charge);
        let millitokens = charge(previous);
        if self.is_above_threshold(previous) && !self.is_above_threshold(millitokens) {
            debug!(millitokens, self.max_millitokens, "retry throttle engaged");
        }
    }

    pub(crate) fn record_success(&self) {
        let refund = |millitokens: u32| {
            millitokens.saturating_add(self.refund_millitokens).min(self.max_millitokens)
        };
        // A full budget is only read, so successful calls on many cores do not contend for it.
        let result = self.millitokens.try_update(Relaxed, Relaxed, |millitokens| {
            (millitokens < self.max_millitokens).then(|| refund(millitokens))
        });
        if let Ok(previous) = result
            && !self.is_above_threshold(previous)
            && self.is_above_threshold(refund(previous))
        {
            debug!(millitokens = refund(previous), self.max_millitokens, "retry throttle released");
        }
    }

    fn is_above_threshold(&self, millitokens: u32) -> bool {
        millitokens > self.max_millitokens / 2
    }
}
