//! Tracks the duration and severity of an overload, which determine the pushback of a refusal.

use std::time::{Duration, Instant};

use super::refusal::PushbackRule;

/// An overload ends once no call has been refused for this long.
const OVERLOAD_RESET_INTERVAL: Duration = Duration::from_millis(250);

/// A queue that has caused refusals for this long is a standing queue, not a burst.
const STANDING_QUEUE_DELAY: Duration = Duration::from_millis(100);

/// The pushback when the load is just over capacity. It grows in proportion to the load.
const BASE_PUSHBACK: Duration = Duration::from_millis(25);
const MAX_LOAD: f64 = 40.0;

/// A refused retry gets `Pushback::Stop` once this load factor has lasted for `STOP_AFTER`.
const STOP_LOAD: f64 = 1.5;
const STOP_AFTER: Duration = Duration::from_secs(1);

/// The load is averaged over about this many calls, so a few refusals count as a mild overload.
const SMOOTHING_WINDOW_CALLS: f64 = 256.0;

#[derive(Default)]
pub(super) struct OverloadTracker(Option<OverloadPeriod>);

struct OverloadPeriod {
    started_at: Instant,
    last_refusal_at: Instant,
    refused_fraction: f64,
}

impl OverloadTracker {
    pub(super) fn record_admissions(&mut self, count: u32, now: Instant) {
        if let Some(overload) = self.current_period(now) {
            overload.refused_fraction *= compute_decay(count);
        }
    }

    pub(super) fn record_refusals(&mut self, count: u32, now: Instant) {
        self.current_period(now);
        let first = OverloadPeriod { started_at: now, last_refusal_at: now, refused_fraction: 0.0 };
        let overload = self.0.get_or_insert(first);
        overload.last_refusal_at = now;
        overload.refused_fraction = 1.0 - (1.0 - overload.refused_fraction) * compute_decay(count);
    }

    fn has_lasted(&mut self, duration: Duration, now: Instant) -> bool {
        self.current_period(now)
            .is_some_and(|overload| overload.last_refusal_at >= overload.started_at + duration)
    }

    pub(super) fn compute_pushback(&mut self, now: Instant) -> PushbackRule {
        let refused_fraction =
            self.current_period(now).map_or(0.0, |overload| overload.refused_fraction);
        let load = (1.0 - refused_fraction).recip().min(MAX_LOAD);
        PushbackRule::Jittered {
            mean_micros: (BASE_PUSHBACK.as_micros() as f64 * load) as u32,
            stops_retries: load >= STOP_LOAD && self.has_lasted(STOP_AFTER, now),
        }
    }

    fn current_period(&mut self, now: Instant) -> Option<&mut OverloadPeriod> {
        self.0.take_if(|overload| now > overload.last_refusal_at + OVERLOAD_RESET_INTERVAL);
        self.0.as_mut()
    }
}

/// Distinguishes a standing queue from a burst, by the refusals that the queue causes.
///
/// A slow service refuses few calls per second, so a queue stays standing for one timeout.
#[derive(Default)]
pub(super) struct StandingQueueDetector(Option<RefusalPeriod>);

struct RefusalPeriod {
    started_at: Instant,
    last_refusal_at: Instant,
    expires_at: Instant,
}

impl StandingQueueDetector {
    /// `timeout` is that of the refused call, if it is known.
    pub(super) fn record_refusal(&mut self, timeout: Option<Duration>, now: Instant) {
        self.0.take_if(|period| now > period.expires_at);
        let first = RefusalPeriod { started_at: now, last_refusal_at: now, expires_at: now };
        let period = self.0.get_or_insert(first);
        let duration = timeout.unwrap_or_default().max(OVERLOAD_RESET_INTERVAL);
        period.last_refusal_at = now;
        period.expires_at = period.expires_at.max(now + duration);
    }

    /// Whether the queue is standing for a call with `timeout`.
    pub(super) fn is_standing(&self, timeout: Duration, now: Instant) -> bool {
        self.0.as_ref().is_some_and(|period| {
            period.last_refusal_at >= period.started_at + STANDING_QUEUE_DELAY
                && now <= period.expires_at
                && now <= period.last_refusal_at + timeout.max(OVERLOAD_RESET_INTERVAL)
        })
    }
}

/// The weight that the refused fraction retains after `call_count` more calls.
fn compute_decay(call_count: u32) -> f64 {
    (1.0 - SMOOTHING_WINDOW_CALLS.recip()).powi(call_count as i32)
}

#[cfg(test)]
mod tests {
    use raincheck_wire::refusal::Pushback;

    use super::*;

    /// Admits one in every `load` calls, at 1,000 calls per second.
    fn simulate_load(seconds: f64, load: u32) -> (OverloadTracker, Instant) {
        let mut overload = OverloadTracker::default();
        let mut now = Instant::now();
        for call in 0..(seconds * 1000.0) as u32 {
            now += Duration::from_millis(1);
            if call % load == 0 {
                overload.record_admissions(1, now)
            } else {
                overload.record_refusals(1, now)
            }
        }
        (overload, now)
    }

    fn to_millis(pushback: Pushback) -> u128 {
        let Pushback::After(wait) = pushback else {
            panic!("expected Pushback::After, got Pushback::Stop")
        };
        wait.as_millis()
    }

    #[test]
    fn pushback_scales_with_load_and_jitter() {
        let (mut double, now) = simulate_load(5.0, 2);
        assert!((48..=52).contains(&to_millis(double.compute_pushback(now).apply(false, 128))));
        assert!((24..=26).contains(&to_millis(double.compute_pushback(now).apply(false, 0))));
        let (mut tenfold, now) = simulate_load(5.0, 10);
        assert!((237..=263).contains(&to_millis(tenfold.compute_pushback(now).apply(false, 128))));
    }

    #[test]
    fn pushback_stops_retries_only_in_sustained_overload() {
        let (mut brief, now) = simulate_load(0.9, 3);
        assert_ne!(brief.compute_pushback(now).apply(true, 128), Pushback::Stop);
        let (mut sustained, now) = simulate_load(1.1, 3);
        assert_eq!(sustained.compute_pushback(now).apply(true, 128), Pushback::Stop);
        assert_eq!(
            to_millis(
                sustained.compute_pushback(now + 2 * OVERLOAD_RESET_INTERVAL).apply(true, 128)
            ),
            25
        );
    }
}
