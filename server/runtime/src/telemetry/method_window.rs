//! A method's recent rates and percentiles, for the status page.

use std::{array, collections::BTreeMap, mem};

use serde::Serialize;
use tonic::Code;

use super::{outcome::PhaseDurations, sketch::DurationSketch};
use crate::types::{RecentCounts, RefusalReason};

/// Percentiles cover the current period and the previous one.
const PERIOD_SECONDS: u64 = 15;

/// The indexes of the counters. Refusals come first, by [`RefusalReason`].
const CALLS: usize = RefusalReason::ALL.len();
const NOT_OK: usize = CALLS + 1;
const COUNTER_COUNT: usize = NOT_OK + 1;

/// A sketch for each phase, and then one for the total.
type Durations = [DurationSketch; PhaseDurations::NAMES.len() + 1];

/// The calls to one method that one thread has recorded within one second.
#[derive(Default)]
pub(super) struct MethodSample {
    counts: [u32; COUNTER_COUNT],
    durations: Durations,
}

#[derive(Default)]
pub(super) struct MethodWindow {
    counts: RecentCounts<COUNTER_COUNT>,
    /// The latest period with a call.
    period: u64,
    /// The durations of `period` and of the one before it, if they had calls.
    periods: [Option<Durations>; 2],
}

/// The field names are part of `/status.json`.
#[derive(Serialize)]
pub(crate) struct MethodRates {
    pub(crate) name: String,
    calls_per_second: f64,
    /// Includes the refused calls.
    failed_per_second: f64,
    refused_per_second: f64,
    /// Refusals per second, indexed by [`RefusalReason`].
    #[serde(skip)]
    pub(crate) refusal_rates: [f64; RefusalReason::ALL.len()],
    /// The median and 99th percentile of the total duration and of each phase.
    seconds: BTreeMap<&'static str, [f64; 2]>,
}

impl MethodSample {
    pub(super) fn is_empty(&self) -> bool {
        self.counts[CALLS] == 0
    }

    pub(super) fn record(
        &mut self,
        code: Code,
        refusal: Option<RefusalReason>,
        phase_seconds: Option<&[f64; 4]>,
    ) {
        self.counts[CALLS] += 1;
        if code != Code::Ok {
            self.counts[NOT_OK] += 1;
            refusal.inspect(|reason| self.counts[*reason as usize] += 1);
        }
        if let Some(phase_seconds) = phase_seconds {
            let [phases @ .., total] = &mut self.durations;
            for (sketch, seconds) in phases.iter_mut().zip(phase_seconds) {
                sketch.record(*seconds);
            }
            total.record(phase_seconds.iter().sum());
        }
    }
}

impl MethodWindow {
    /// Moves the counts of `sample`, which was recorded in `second`, here.
    pub(super) fn absorb(&mut self, sample: &mut MethodSample, second: u64) {
        self.counts.add(second, mem::take(&mut sample.counts));
        let period = second / PERIOD_SECONDS;
        if period > self.period {
            let previous = self.periods[0].take().filter(|_| period == self.period + 1);
            self.periods = [None, previous];
            self.period = period;
        }
        if let Some(durations) = self.periods.get_mut((self.period - period) as usize) {
            add_durations(durations.get_or_insert_default(), &sample.durations);
        }
        sample.durations.iter_mut().for_each(DurationSketch::clear);
    }

    /// Returns `None` if the method had no call in the current or the previous period.
    pub(super) fn compute_rates(&self, name: &str, second: u64) -> Option<MethodRates> {
        let age = (second / PERIOD_SECONDS).saturating_sub(self.period) as usize;
        let period_count = self.periods.len().checked_sub(age).filter(|count| *count > 0)?;
        let mut durations = Durations::default();
        for period in self.periods[..period_count].iter().flatten() {
            add_durations(&mut durations, period);
        }
        let percentiles =
            durations.map(|sketch| [0.5, 0.99].map(|quantile| sketch.find_quantile(quantile)));
        let rates = self.counts.compute_rates(second);
        let refusal_rates = array::from_fn(|reason| rates[reason]);
        Some(MethodRates {
            name: name.into(),
            calls_per_second: rates[CALLS],
            failed_per_second: rates[NOT_OK],
            refused_per_second: refusal_rates.iter().sum(),
            refusal_rates,
            seconds: PhaseDurations::NAMES.into_iter().chain(["total"]).zip(percentiles).collect(),
        })
    }
}

fn add_durations(durations: &mut Durations, added: &Durations) {
    durations.iter_mut().zip(added).for_each(|(sketch, added)| sketch.add(added));
}

#[cfg(test)]
mod tests {
    use super::*;

    fn record_calls(window: &mut MethodWindow, second: u64, count: usize, held_seconds: f64) {
        let mut sample = MethodSample::default();
        (0..count)
            .for_each(|_| sample.record(Code::Ok, None, Some(&[0.0, 0.0, held_seconds, 0.0])));
        window.absorb(&mut sample, second);
    }

    fn assert_percentiles(window: &MethodWindow, second: u64, expected: [f64; 2]) {
        let rates = window.compute_rates("a.B/C", second).unwrap();
        for name in ["held", "total"] {
            for (actual, expected) in rates.seconds[name].iter().zip(expected) {
                assert!((actual / expected - 1.0).abs() < 0.05, "{actual} for {expected}");
            }
        }
    }

    #[test]
    fn percentiles_cover_only_last_15_to_30_seconds() {
        let mut window = MethodWindow::default();
        record_calls(&mut window, 1, 100, 0.245);
        assert_percentiles(&window, 29, [0.245, 0.245]);
        assert!(window.compute_rates("a.B/C", 30).is_none());
        record_calls(&mut window, 36, 600, 0.105);
        assert_percentiles(&window, 36, [0.105, 0.105]);
        record_calls(&mut window, 45, 100, 2.0);
        // Another thread reports an earlier second late.
        record_calls(&mut window, 44, 100, 0.105);
        assert_percentiles(&window, 59, [0.105, 2.0]);
        assert_percentiles(&window, 60, [2.0, 2.0]);
    }
}
