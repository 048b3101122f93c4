//! Computes the due time of each call of an open loop.
//!
//! A scheduler that derives the next send time from the previous one carries every delay forward.
//! Here a due time depends only on the call's index and the seed: the index gives a position,
//! measured in calls, and the profile maps that position to a time.

use super::{arrivals::Arrivals, model::Load, profile::Stage, time::Nanos};
use crate::random::{self, RandomStream};

/// Prevents a rounding error from adding a call at the very end of a stage.
const ROUNDING_CALLS: f64 = 1e-6;

/// One planned call.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct ScheduledCall {
    /// The number of calls scheduled before this one.
    pub index: u64,
    /// The due time: when the call should start.
    pub at: Nanos,
    /// Whether the call is due after the warm-up.
    pub is_measured: bool,
}

/// Every call of an open loop, in order.
#[derive(Clone, Debug)]
pub struct Schedule {
    /// The first stage is the warm-up, even if its duration is zero.
    stages: Vec<Stage>,
    arrivals: Arrivals,
    seed: u64,
    remaining_measured_calls: u64,
    index: u64,
    position: f64,
    cursor: Cursor,
    end: Nanos,
}

/// The current stage, and the totals of the stages before it.
#[derive(Clone, Debug, Default)]
struct Cursor {
    stage: usize,
    calls_before: f64,
    seconds_before: f64,
}

impl Cursor {
    /// Returns the due time of `position`, or `None` past the last stage. `position` must not
    /// decrease between calls.
    fn seek(&mut self, stages: &[Stage], position: f64) -> Option<Nanos> {
        loop {
            let stage = stages.get(self.stage)?;
            let calls = position - self.calls_before;
            if calls < stage.call_count() - ROUNDING_CALLS {
                return Some(
                    ((self.seconds_before + stage.seconds_until(calls)) * 1e9).round() as _
                );
            }
            self.calls_before += stage.call_count();
            self.seconds_before += stage.seconds;
            self.stage += 1;
        }
    }
}

impl Schedule {
    /// Creates the schedule of `load`, whose levels are rates.
    pub fn new(load: &Load, arrivals: Arrivals, seed: u64) -> Self {
        let warmup = Stage::constant(load.profile.first_level(), load.warmup.as_secs_f64());
        let stages = [&[warmup], load.profile.stages()].concat();
        let after_total =
            |total| Cursor::default().seek(&stages, warmup.call_count() + total as f64);
        let after_profile = ((warmup.seconds + load.profile.seconds()) * 1e9).round() as Nanos;
        Self {
            end: load.total.and_then(after_total).unwrap_or(after_profile),
            stages,
            arrivals,
            seed,
            remaining_measured_calls: load.total.unwrap_or(u64::MAX),
            index: 0,
            position: 0.0,
            cursor: Cursor::default(),
        }
    }

    /// The end of the load. For Poisson arrivals with a total, this is the expected value.
    pub fn end(&self) -> Nanos {
        self.end
    }
}

impl Iterator for Schedule {
    type Item = ScheduledCall;

    fn next(&mut self) -> Option<ScheduledCall> {
        let index = self.index;
        self.index += 1;
        self.position = match self.arrivals {
            Arrivals::Even => index as f64,
            Arrivals::Burst(size) => (index - index % size) as f64,
            Arrivals::Poisson => {
                let uniform = random::new_call_rng(self.seed, index, RandomStream::Arrival).f64();
                self.position - (1.0 - uniform).ln()
            }
        };
        let at = self.cursor.seek(&self.stages, self.position)?;
        let is_measured = self.cursor.stage > 0;
        self.remaining_measured_calls =
            self.remaining_measured_calls.checked_sub(is_measured.into())?;
        Some(ScheduledCall { index, at, is_measured })
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;
    use crate::load::{Model, to_seconds};

    fn build_load(stages: &str) -> Load {
        let model = Model::Open(Arrivals::Even);
        Load::new(model, stages.parse().unwrap())
    }

    fn get_due_times(stages: &str, arrivals: Arrivals, seed: u64) -> Vec<f64> {
        Schedule::new(&build_load(stages), arrivals, seed).map(|call| to_seconds(call.at)).collect()
    }

    #[test]
    fn schedule_follows_steps_pauses_and_bursts() {
        assert_eq!(get_due_times("2:1s,0:1s,4:500ms", Arrivals::Even, 0), [0.0, 0.5, 2.0, 2.25]);
        assert_eq!(get_due_times("6:1s", Arrivals::Burst(3), 0), [0.0, 0.0, 0.0, 0.5, 0.5, 0.5]);
        assert_eq!(get_due_times("1100:1100ms", Arrivals::Even, 0).len(), 1210);
    }

    #[test]
    fn ramp_call_count_is_integral_of_rate() {
        for (stages, in_first_half) in [("0..1000:2s", 250), ("1000..0:2s", 750)] {
            let times = get_due_times(stages, Arrivals::Even, 0);
            assert_eq!(times.len(), 1000);
            assert_eq!(times.iter().filter(|time| **time < 1.0).count(), in_first_half);
            assert!(times.is_sorted());
        }
    }

    #[test]
    fn poisson_intervals_are_exponential_and_deterministic() {
        let first = get_due_times("10000:10s", Arrivals::Poisson, 1);
        assert_eq!(first, get_due_times("10000:10s", Arrivals::Poisson, 1));
        assert_ne!(first, get_due_times("10000:10s", Arrivals::Poisson, 2));
        assert!((99_000..101_000).contains(&first.len()));
        let long_count = first.windows(2).filter(|pair| pair[1] - pair[0] > 1e-4).count();
        assert!((long_count as f64 / first.len() as f64 - (-1.0f64).exp()).abs() < 0.01);
    }

    #[test]
    fn total_excludes_warmup_calls() {
        let load =
            Load { total: Some(3), warmup: Duration::from_millis(200), ..build_load("10:1h") };
        let schedule = Schedule::new(&load, Arrivals::Even, 0);
        assert_eq!(schedule.end(), 500_000_000);
        let is_measured: Vec<_> = schedule.map(|call| call.is_measured).collect();
        assert_eq!(is_measured, [false, false, true, true, true]);
    }
}
