//! The adaptive concurrency limit of a method whose calls queue up in a backend.
//!
//! Holds and awaits free the handler thread, so the call queue stays empty while a disk or a
//! database is saturated. The limit engages only on evidence of that, and moves the queue from the
//! backend into the method's backlog, where it is fair.
//!
//! By Little's law, the limit is the measured throughput times a target latency. A backend may be
//! unable to reach the target, so each reduction is an experiment: if it costs throughput, it is
//! reverted, and the latency that it reached becomes the minimum for a while.
//!
//! When methods or servers share a backend, one of them cannot lower its latency alone, and each
//! failed experiment raises the minimum. So minimums expire at the same wall-clock times, after
//! which all of them reduce their limits together.

use std::{
    mem,
    ops::ControlFlow,
    time::{Duration, Instant},
};

use super::{
    bypass_filter::BypassFilter,
    cost::MeanUsage,
    queueing_detector::{LatencySample, QueueingDetector},
    wall_clock::WallClock,
};
use crate::thresholds::{
    MAX_LATENCY_FRACTION, MAX_TARGET_LATENCY, MIN_TARGET_LATENCY, RAISED_TARGET_FRACTION,
    TARGET_LATENCY_FRACTION,
};

/// The limit is recomputed from as many calls as it allows, and at least this many.
const MIN_WINDOW_CALLS: u32 = 16;
/// A window grows to this many calls while the relative error of its mean latency is too large,
/// except after a halving, which may be costing throughput.
const MAX_NOISY_WINDOW_CALLS: u32 = 64;
const MAX_RELATIVE_ERROR: f64 = 0.06;

/// The limit is halved when the latency exceeds the target by this factor. A gradual reduction
/// could not be told apart from noise, or from other clients of the backend taking its place.
const MAX_LATENCY_FACTOR: f64 = 1.25;
/// Halving has failed if the throughput falls below this fraction.
const MIN_THROUGHPUT_FRACTION: f64 = 0.85;
/// Enough to revert two halvings.
const MAX_GROWTH_FACTOR: u32 = 4;
/// A latency within this factor of the minimum shows that the backend has no queue.
const NO_QUEUE_LATENCY_FACTOR: f64 = 1.02;
/// The target is this multiple of the minimum latency, so that the backend is never idle.
const MIN_LATENCY_HEADROOM: f64 = 1.25;

/// How long the minimum latency holds. Each new experiment costs about one latency of throughput.
const MIN_LATENCY_TTL: Interval = Interval { min: Duration::from_secs(2), latency_count: 50.0 };
/// The limit expires once it has had no significant backlog for this long.
const IDLE_TIMEOUT: Interval = Interval { min: Duration::from_secs(5), latency_count: 5.0 };
/// The limit doubles whenever no call completes for this long.
const STALL_TIMEOUT: Interval = Interval { min: Duration::from_secs(1), latency_count: 4.0 };
/// How long a short timeout keeps the target low.
const TARGET_TTL: Duration = Duration::from_secs(5);

/// A multiple of the method's latency, with a lower bound.
struct Interval {
    min: Duration,
    latency_count: f64,
}

#[derive(Default)]
pub(super) struct AdaptiveConcurrencyLimit {
    bypass_filter: BypassFilter,
    detector: QueueingDetector,
    engaged: Option<Box<EngagedLimit>>,
}

struct EngagedLimit {
    limit: u32,
    /// The mean of the last window.
    recent: LatencySample,
    window: SampleWindow,
    /// The window before the limit was halved, until the next one ends.
    reduction_baseline: Option<LatencySample>,
    /// The target for the shortest recent timeout, and its expiry time.
    target: (Duration, Instant),
    /// The latency in seconds at which a reduction failed, and its expiry time.
    min_latency: Option<(f64, Instant)>,
    last_backlog_at: Instant,
    last_progress_at: Instant,
}

#[derive(Default)]
struct SampleWindow {
    /// The calls that started under the previous limit, and have yet to complete.
    skip_count: u32,
    call_count: u32,
    sum: LatencySample,
    latency_sum_of_squares: f64,
    timeout_sum_seconds: f64,
    has_fast_call: bool,
}

impl AdaptiveConcurrencyLimit {
    pub(super) fn limit(&self, now: Instant) -> Option<u32> {
        self.engaged
            .as_ref()
            .filter(|engaged| !engaged.is_expired(now))
            .map(|engaged| engaged.limit)
    }

    /// Records the length of the backlog. A short one is random variation, not overload.
    pub(super) fn record_backlog(&mut self, call_count: u32, now: Instant) {
        if let Some(engaged) = &mut self.engaged
            && call_count > engaged.limit / 16
        {
            engaged.last_backlog_at = now;
        }
    }

    /// A backlog that refuses calls may be short because their deadlines are.
    pub(super) fn record_refusal(&mut self, now: Instant) {
        self.record_backlog(u32::MAX, now);
    }

    /// Prevents a deadlock if the active calls depend on calls in the backlog.
    pub(super) fn raise_if_stalled(&mut self, now: Instant) {
        if let Some(engaged) = &mut self.engaged
            && now > engaged.last_progress_at + STALL_TIMEOUT.scale(engaged.recent.latency_seconds)
        {
            engaged.limit = engaged.limit.saturating_mul(2);
            engaged.last_progress_at = now;
        }
    }

    /// Records calls that started at `concurrency`, and left `active_count` other calls. Their
    /// latency runs from the handler's start until the last hold ends, even past the deadline.
    pub(super) fn record_usage(
        &mut self,
        usage: &MeanUsage,
        concurrency: u32,
        active_count: u32,
        timeout: Duration,
        clock: WallClock,
        now: Instant,
    ) {
        let sample = LatencySample {
            concurrency: concurrency.into(),
            latency_seconds: f64::from(usage.latency_micros.max(1.0)) * 1e-6,
        };
        let target =
            TARGET_LATENCY_FRACTION.of(timeout).clamp(MIN_TARGET_LATENCY, MAX_TARGET_LATENCY);
        self.engaged.take_if(|engaged| engaged.is_expired(now));
        let is_bypass = self.bypass_filter.record_latency(sample.latency_seconds);
        if let Some(engaged) = &mut self.engaged {
            engaged.last_progress_at = now;
            if target <= engaged.target.0 || now > engaged.target.1 {
                engaged.target = (target, now + TARGET_TTL);
            }
            let call_count = if is_bypass { 0 } else { usage.call_count };
            engaged.window.record_sample(sample, call_count, timeout);
            engaged.expire_min_latency(active_count, now);
            if engaged.window.is_complete(engaged.limit, engaged.reduction_baseline.is_none())
                && engaged.update_limit(active_count, clock, now).is_break()
            {
                self.engaged = None;
            }
        } else if !is_bypass && self.detector.record_sample(sample, target.as_secs_f64(), now) {
            self.detector = QueueingDetector::default();
            self.engaged = Some(Box::new(EngagedLimit {
                limit: concurrency,
                recent: sample,
                window: SampleWindow::new(active_count),
                reduction_baseline: None,
                target: (target, now + TARGET_TTL),
                min_latency: None,
                last_backlog_at: now,
                last_progress_at: now,
            }));
        }
    }
}

impl Interval {
    fn scale(&self, latency_seconds: f64) -> Duration {
        Duration::from_secs_f64(self.latency_count * latency_seconds).max(self.min)
    }
}

impl SampleWindow {
    fn new(skip_count: u32) -> Self {
        Self { skip_count, ..Self::default() }
    }

    fn is_complete(&self, limit: u32, needs_precision: bool) -> bool {
        self.call_count >= limit.max(MIN_WINDOW_CALLS)
            && (!needs_precision
                || self.call_count >= MAX_NOISY_WINDOW_CALLS
                || self.compute_relative_error() <= MAX_RELATIVE_ERROR)
    }

    /// The standard error of the mean latency, as a fraction of it.
    fn compute_relative_error(&self) -> f64 {
        let normalized_squares = self.latency_sum_of_squares / self.sum.latency_seconds.powi(2);
        (normalized_squares - f64::from(self.call_count).recip()).max(0.0).sqrt()
    }

    /// Returns the mean sample, and the mean timeout in seconds.
    fn compute_means(&self) -> (LatencySample, f64) {
        let call_count = f64::from(self.call_count);
        let mean = LatencySample {
            concurrency: self.sum.concurrency / call_count,
            latency_seconds: self.sum.latency_seconds / call_count,
        };
        (mean, self.timeout_sum_seconds / call_count)
    }

    fn record_sample(&mut self, sample: LatencySample, call_count: u32, timeout: Duration) {
        let counted = call_count.saturating_sub(self.skip_count);
        self.skip_count -= call_count - counted;
        self.call_count += counted;
        self.has_fast_call |=
            sample.latency_seconds < TARGET_LATENCY_FRACTION.of(timeout).as_secs_f64();
        self.sum.concurrency += f64::from(counted) * sample.concurrency;
        self.sum.latency_seconds += f64::from(counted) * sample.latency_seconds;
        self.latency_sum_of_squares += f64::from(counted) * sample.latency_seconds.powi(2);
        self.timeout_sum_seconds += f64::from(counted) * timeout.as_secs_f64();
    }
}

impl EngagedLimit {
    fn is_expired(&self, now: Instant) -> bool {
        now > self.last_backlog_at + IDLE_TIMEOUT.scale(self.recent.latency_seconds)
    }

    /// Ends the current window. Breaks if no limit can make the calls meet their deadlines.
    fn update_limit(
        &mut self,
        active_count: u32,
        clock: WallClock,
        now: Instant,
    ) -> ControlFlow<()> {
        let window = mem::replace(&mut self.window, SampleWindow::new(active_count));
        let (mean, timeout_seconds) = window.compute_means();
        let latency_seconds = mean.latency_seconds;
        self.recent = mean;
        let max_seconds = MAX_LATENCY_FRACTION * timeout_seconds;
        // If some calls are fast even now, the slow ones are not waiting in a queue.
        if self.limit == 1 && latency_seconds > max_seconds && window.has_fast_call {
            return ControlFlow::Break(());
        }

        // A latency that has risen shows a change in the backend, not the effect of halving.
        let failed_baseline = self.reduction_baseline.take().filter(|baseline| {
            mean.throughput() < MIN_THROUGHPUT_FRACTION * baseline.throughput()
                && latency_seconds < MAX_LATENCY_FACTOR * baseline.latency_seconds
        });
        // A minimum this near the deadline leaves no margin, so it takes a second halving to prove.
        let is_unproven = failed_baseline.is_some_and(|baseline| {
            latency_seconds >= RAISED_TARGET_FRACTION * timeout_seconds
                && mean.concurrency > baseline.concurrency / 3.0
        });
        if is_unproven && self.limit > 1 {
            self.reduction_baseline = failed_baseline;
            self.limit /= 2;
            return ControlFlow::Continue(());
        }
        if failed_baseline.is_some() || self.limit == 1 {
            let new_expiry =
                || clock.find_next_boundary(MIN_LATENCY_TTL.scale(latency_seconds), now);
            let expires_at = self.min_latency.map_or_else(new_expiry, |(_, expires_at)| expires_at);
            // A minimum that is too low by chance would keep the backend partly idle.
            let upper_bound = latency_seconds * (1.0 + 2.0 * window.compute_relative_error());
            self.min_latency = Some((upper_bound, expires_at));
        }

        let target_seconds = self.compute_target_seconds(timeout_seconds).min(max_seconds);
        if latency_seconds > (MAX_LATENCY_FACTOR * target_seconds).min(max_seconds) {
            self.halve_limit();
        } else if latency_seconds <= target_seconds {
            self.raise_limit(failed_baseline.unwrap_or(mean), target_seconds);
        }
        ControlFlow::Continue(())
    }

    /// Does not wait for the window to end, so that all limits on a backend halve together.
    fn expire_min_latency(&mut self, active_count: u32, now: Instant) {
        if self.min_latency.take_if(|(_, expires_at)| now >= *expires_at).is_some()
            && self.recent.latency_seconds > MAX_LATENCY_FACTOR * self.target.0.as_secs_f64()
        {
            self.window = SampleWindow::new(active_count);
            self.halve_limit();
        }
    }

    fn halve_limit(&mut self) {
        self.reduction_baseline = Some(self.recent);
        self.limit = (self.recent.concurrency / 2.0).max(1.0) as u32;
    }

    fn raise_limit(&mut self, sample: LatencySample, target_seconds: f64) {
        let mut limit = sample.throughput() * target_seconds;
        // The target may be capped just above the minimum latency, which would make growth slow.
        if self
            .min_latency
            .is_some_and(|(seconds, _)| sample.latency_seconds < NO_QUEUE_LATENCY_FACTOR * seconds)
        {
            limit = limit.max(sample.concurrency * MIN_LATENCY_HEADROOM);
        }
        let max_limit = self.limit.saturating_mul(MAX_GROWTH_FACTOR);
        self.limit = (limit.ceil() as u32).clamp(self.limit, max_limit);
    }

    fn compute_target_seconds(&self, timeout_seconds: f64) -> f64 {
        let bound = RAISED_TARGET_FRACTION * timeout_seconds;
        let raised_seconds = self.min_latency.map_or(0.0, |(seconds, _)| match seconds < bound {
            true => (MIN_LATENCY_HEADROOM * seconds).min(bound),
            false => MIN_LATENCY_HEADROOM * seconds,
        });
        self.target.0.as_secs_f64().max(raised_seconds)
    }
}
