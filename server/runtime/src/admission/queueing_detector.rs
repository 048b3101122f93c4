//! Detects that a method's calls queue up in a backend.
//!
//! High latency alone does not show saturation, since each call may wait for something independent.
//! The evidence of queueing is that even the fastest calls take twice as long at twice the
//! concurrency.

use std::time::Instant;

/// Samples are bucketed by concurrency, in powers of two.
const BUCKET_COUNT: usize = 24;

/// A bucket keeps the fastest sample of its current and its previous generation.
const SAMPLES_PER_GENERATION: u8 = 16;

/// The latency of a completed call, and the concurrency when it started.
#[derive(Clone, Copy, Default)]
pub(super) struct LatencySample {
    pub(super) concurrency: f64,
    pub(super) latency_seconds: f64,
}

#[derive(Default)]
pub(super) struct QueueingDetector {
    buckets: Vec<ConcurrencyBucket>,
}

#[derive(Clone, Copy, Default)]
struct ConcurrencyBucket {
    fastest: Option<LatencySample>,
    previous_fastest: Option<LatencySample>,
    /// A moving average of the samples.
    mean: LatencySample,
    sample_count: u8,
    sampled_at: Option<Instant>,
}

impl QueueingDetector {
    /// Returns whether calls are queueing, with a latency of at least `threshold_seconds`.
    pub(super) fn record_sample(
        &mut self,
        sample: LatencySample,
        threshold_seconds: f64,
        now: Instant,
    ) -> bool {
        let bucket = ((sample.concurrency as u32).ilog2() as usize).min(BUCKET_COUNT - 1);
        if self.buckets.len() <= bucket {
            self.buckets.resize(bucket + 1, ConcurrencyBucket::default());
        }
        self.buckets[bucket].record_sample(sample);
        self.buckets[bucket].sampled_at = Some(now);
        sample.latency_seconds >= threshold_seconds
            && self.detects_queueing(bucket, threshold_seconds)
            && !self.was_overtaken(sample, bucket, now)
    }

    /// Whether calls at a higher concurrency were much faster than `sample` while it was in flight.
    /// The few samples at low concurrency can otherwise look proportional by chance.
    fn was_overtaken(&self, sample: LatencySample, bucket: usize, now: Instant) -> bool {
        let is_recent =
            |time| now.saturating_duration_since(time).as_secs_f64() < sample.latency_seconds;
        let higher = self.buckets[bucket + 1..].iter();
        let recent = higher.filter(|higher| higher.sampled_at.is_some_and(is_recent));
        recent
            .filter_map(|higher| higher.min_latency(1))
            .any(|fastest| 2.0 * fastest.latency_seconds < sample.latency_seconds)
    }

    fn detects_queueing(&self, bucket: usize, threshold_seconds: f64) -> bool {
        let [.., low, middle, high] = &self.buckets[..=bucket] else { return false };
        let (Some(low), Some(middle), Some(high)) =
            (low.min_latency(2), middle.min_latency(4), high.min_latency(8))
        else {
            return false;
        };
        high.latency_seconds >= threshold_seconds
            && high.concurrency >= 3.0 * low.concurrency
            // In a queue, the fastest call is not much faster than the others.
            && high.throughput() < 2.0 * self.buckets[bucket].mean.throughput()
            && low.is_proportional_to(middle)
            && middle.is_proportional_to(high)
    }
}

impl LatencySample {
    /// In calls per second, by Little's law.
    pub(super) fn throughput(self) -> f64 {
        self.concurrency / self.latency_seconds
    }

    /// Between adjacent buckets, the ratio is about 0.5 if latency is independent of concurrency,
    /// and about 1 if calls are queueing.
    fn is_proportional_to(self, higher: Self) -> bool {
        (0.75..2.0).contains(&(self.throughput() / higher.throughput()))
    }

    fn select_faster(first: Option<Self>, second: Option<Self>) -> Option<Self> {
        first
            .into_iter()
            .chain(second)
            .min_by(|first, second| first.latency_seconds.total_cmp(&second.latency_seconds))
    }
}

impl ConcurrencyBucket {
    fn record_sample(&mut self, sample: LatencySample) {
        if self.sample_count == SAMPLES_PER_GENERATION {
            *self =
                Self { fastest: None, previous_fastest: self.fastest, sample_count: 0, ..*self };
        }
        self.fastest = LatencySample::select_faster(self.fastest, Some(sample));
        self.sample_count += 1;
        let window = if self.previous_fastest.is_some() {
            SAMPLES_PER_GENERATION
        } else {
            self.sample_count
        };
        self.mean.concurrency += (sample.concurrency - self.mean.concurrency) / f64::from(window);
        self.mean.latency_seconds +=
            (sample.latency_seconds - self.mean.latency_seconds) / f64::from(window);
    }

    fn min_latency(&self, min_samples: u8) -> Option<LatencySample> {
        let is_known = self.sample_count >= min_samples || self.previous_fastest.is_some();
        LatencySample::select_faster(self.fastest, self.previous_fastest).filter(|_| is_known)
    }
}
