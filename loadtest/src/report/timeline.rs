use std::{mem, time::Duration};

use serde::{Deserialize, Serialize};

use super::{
    distribution::Distribution,
    stats::{Calls, add_saturating},
};
use crate::load::{Nanos, to_nanos, to_seconds};

const DEFAULT_WIDTH_MS: u64 = 100;

/// Above this many intervals, the interval width is multiplied by ten.
const MAX_INTERVALS: u64 = 600;

/// Replaces `MAX_INTERVALS` if the user set `--interval`.
const MAX_EXPLICIT_INTERVALS: u64 = 100_000;

/// The run over time, from the end of the warm-up.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Timeline {
    /// The width of each interval.
    pub interval_ms: u64,
    /// The intervals, without gaps.
    pub intervals: Vec<Interval>,
    #[serde(skip)]
    has_explicit_interval: bool,
}

/// One interval of a run. A call counts in the interval in which it was due.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Interval {
    /// The start time, from the end of the warm-up.
    pub start_s: f64,
    /// The outcomes of the calls due in the interval.
    #[serde(flatten)]
    pub calls: Calls,
    /// The number of failed calls that were refused.
    pub refused: u64,
    /// The number of failed calls whose response failed a check.
    #[serde(default)]
    pub failed_checks: u64,
    /// OK calls that ended in the interval, regardless of their due time.
    pub ended_ok: u64,
    /// The latency of the OK and failed calls, to within about 6%.
    pub latency_ms: Distribution<1>,
    /// The latency of the failed calls alone, if there are any.
    #[serde(default, skip_serializing_if = "Distribution::is_empty")]
    pub failed_latency_ms: Distribution<1>,
}

impl Interval {
    pub(crate) fn add(&mut self, other: &Self) {
        self.calls.add(&other.calls);
        add_saturating(&mut self.refused, other.refused);
        add_saturating(&mut self.failed_checks, other.failed_checks);
        add_saturating(&mut self.ended_ok, other.ended_ok);
        self.latency_ms.add(&other.latency_ms);
        self.failed_latency_ms.add(&other.failed_latency_ms);
    }

    /// The latency of the OK calls alone. It is unknown if `failed_latency_ms` is incomplete, as in
    /// a report from a release without that field.
    pub(crate) fn compute_ok_latency(&self) -> Option<Distribution<1>> {
        (self.failed_latency_ms.count() == self.calls.failed)
            .then(|| self.latency_ms.subtract(&self.failed_latency_ms))
    }
}

impl Timeline {
    pub(crate) fn new(width: Option<Duration>) -> Self {
        let interval_ms =
            width.map_or(DEFAULT_WIDTH_MS, |width| (to_nanos(width) / 1_000_000).max(1));
        Self { interval_ms, intervals: Vec::new(), has_explicit_interval: width.is_some() }
    }

    /// Returns the interval that contains `time`, and extends the timeline if necessary.
    pub(crate) fn get_interval_at(&mut self, time: Nanos) -> &mut Interval {
        loop {
            let width = self.interval_ms.saturating_mul(1_000_000).max(1);
            let index = time / width;
            if index < self.intervals.len() as u64 {
                return &mut self.intervals[index as usize];
            }
            if index
                >= if self.has_explicit_interval { MAX_EXPLICIT_INTERVALS } else { MAX_INTERVALS }
            {
                self.widen(self.interval_ms.saturating_mul(10).max(1));
            } else {
                let start_s = to_seconds(self.intervals.len() as u64 * width);
                self.intervals.push(Interval { start_s, ..Interval::default() });
            }
        }
    }

    /// Appends empty intervals, so that the timeline covers the time until `end`.
    pub(crate) fn extend_to(&mut self, end: Nanos) {
        self.get_interval_at(end.saturating_sub(1));
    }

    /// Adds a timeline that started `offset` after this one.
    pub(super) fn add(&mut self, other: &Self, offset: Nanos) {
        if self.intervals.is_empty() {
            self.interval_ms = other.interval_ms;
            self.has_explicit_interval =
                other.has_explicit_interval || other.intervals.len() as u64 > MAX_INTERVALS;
        } else if other.interval_ms > self.interval_ms {
            self.widen(other.interval_ms);
        }
        let width = other.interval_ms.saturating_mul(1_000_000);
        for (index, interval) in (0..).zip(&other.intervals) {
            let middle = width.saturating_mul(index).saturating_add(width / 2);
            self.get_interval_at(middle.saturating_add(offset)).add(interval);
        }
    }

    /// The increase in median latency from the first to the last fifth of the non-empty intervals,
    /// or `None` with fewer than five.
    pub(crate) fn latency_growth_millis(&self) -> Option<f64> {
        let non_empty: Vec<_> =
            self.intervals.iter().filter(|interval| interval.latency_ms.count() > 0).collect();
        let median = |part: &[&Interval]| {
            let mut times = Distribution::<1>::default();
            part.iter().for_each(|interval| times.add(&interval.latency_ms));
            times.millis(0.5)
        };
        let fifth = non_empty.len() / 5;
        Some(
            (median(&non_empty[non_empty.len() - fifth..])? - median(&non_empty[..fifth])?)
                .max(0.0),
        )
    }

    /// Returns a copy with at most `count` intervals.
    pub(crate) fn downsample(&self, count: usize) -> Self {
        let mut coarse = self.clone();
        coarse.widen(
            self.interval_ms.saturating_mul(self.intervals.len().div_ceil(count).max(1) as u64),
        );
        coarse
    }

    fn widen(&mut self, interval_ms: u64) {
        let intervals = vec![Interval::default()];
        let narrow = mem::replace(
            self,
            Self { interval_ms, intervals, has_explicit_interval: self.has_explicit_interval },
        );
        self.add(&narrow, 0);
    }
}

impl Default for Timeline {
    fn default() -> Self {
        Self::new(None)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn long_run_widens_intervals_and_preserves_counts() {
        let mut timeline = Timeline::default();
        for half_second in 0..7200 {
            timeline.get_interval_at(half_second * 500_000_000).calls.record(true);
        }
        assert_eq!((timeline.interval_ms, timeline.intervals.len()), (10_000, 360));
        assert!(timeline.intervals.iter().all(|interval| interval.calls.ok == 20));
        assert_eq!(timeline.intervals[359].start_s, 3590.0);
    }
}
