//! Logs slow calls with their phases. It is rate-limited, so that it adds little to an overload.

use std::time::{Duration, Instant};

use parking_lot::Mutex;
use raincheck_wire::status::code_name;
use tonic::Code;

use super::outcome::PhaseDurations;
use crate::types::Caller;

const MIN_LOG_INTERVAL: Duration = Duration::from_secs(1);

pub(crate) struct SlowLog {
    pub(crate) threshold: Duration,
    /// When the last line was written, and how many slow calls have been suppressed since.
    last: Mutex<(Option<Instant>, u64)>,
}

impl SlowLog {
    pub(crate) fn new(threshold: Duration) -> Self {
        Self { threshold, last: Mutex::default() }
    }

    /// `resolve_names` returns the call's method and caller.
    pub(crate) fn write(
        &self,
        phases: PhaseDurations,
        code: Code,
        resolve_names: impl FnOnce() -> (std::sync::Arc<str>, Caller),
        now: Instant,
    ) {
        let mut last = self.last.lock();
        if last.0.is_some_and(|written| now < written + MIN_LOG_INTERVAL) {
            last.1 += 1;
            return;
        }
        let (_, not_logged) = std::mem::replace(&mut *last, (Some(now), 0));
        drop(last);
        let (method, caller) = resolve_names();
        let millis = |time: Duration| time.as_micros() as f64 / 1000.0;
        let [queued_ms, running_ms, held_ms, waiting_ms] = phases.0.map(millis);
        tracing::warn!(
            target: "raincheck::slow",
            method = &*method, caller = caller.name(), status = code_name(code), total_ms = millis(phases.total()),
            queued_ms, running_ms, held_ms, waiting_ms, not_logged, "slow call",
        );
    }
}
