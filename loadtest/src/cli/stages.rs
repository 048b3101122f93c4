//! ghz's step and line schedules, as stages.

use std::time::Duration;

use anyhow::{Context, Result, ensure};
use raincheck_wire::duration;

use crate::load::Stage;

const MAX_STEPS: f64 = 100_000.0;

/// The most steps of a concurrency schedule that has no end other than `--total`.
const MAX_OPEN_ENDED_STEPS: f64 = 1000.0;

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
enum ScheduleKind {
    Const,
    Step,
    Line,
}

#[derive(clap::Args)]
#[command(next_help_heading = "ghz-compatible schedules")]
pub(super) struct GhzArgs {
    /// Change the rate in steps or along a line
    #[arg(long, value_name = "SHAPE")]
    load_schedule: Option<ScheduleKind>,
    /// The first rate
    #[arg(long, value_name = "N", requires = "load_schedule")]
    load_start: Option<f64>,
    /// The change in each step, or in each second of a line
    #[arg(long, value_name = "N", requires = "load_schedule", allow_negative_numbers = true)]
    load_step: Option<f64>,
    /// The rate at which to level off
    #[arg(long, value_name = "N", requires = "load_schedule")]
    load_end: Option<f64>,
    /// The length of each step
    #[arg(long, value_name = "TIME", requires = "load_schedule", value_parser = duration::parse_positive)]
    load_step_duration: Option<Duration>,
    /// Level off after this long
    #[arg(long, value_name = "TIME", requires = "load_schedule", value_parser = duration::parse_positive)]
    load_max_duration: Option<Duration>,
    /// Change the number of callers in steps or along a line
    #[arg(long, value_name = "SHAPE")]
    concurrency_schedule: Option<ScheduleKind>,
    /// The first number of callers
    #[arg(long, value_name = "N", requires = "concurrency_schedule")]
    concurrency_start: Option<f64>,
    /// The change in each step, or in each second of a line [default: 1]
    #[arg(
        long,
        value_name = "N",
        requires = "concurrency_schedule",
        allow_negative_numbers = true
    )]
    concurrency_step: Option<f64>,
    /// The number at which to level off
    #[arg(long, value_name = "N", requires = "concurrency_schedule")]
    concurrency_end: Option<f64>,
    /// The length of each step
    #[arg(long, value_name = "TIME", requires = "concurrency_schedule", value_parser = duration::parse_positive)]
    concurrency_step_duration: Option<Duration>,
    /// Level off after this long
    #[arg(long, value_name = "TIME", requires = "concurrency_schedule", value_parser = duration::parse_positive)]
    concurrency_max_duration: Option<Duration>,
}

/// A level that moves from `start` by `step` until it reaches `end`.
pub(super) struct Ramp {
    flag: &'static str,
    kind: ScheduleKind,
    start: f64,
    step: f64,
    end: Option<f64>,
    step_duration: Option<Duration>,
    max_duration: Option<Duration>,
    is_rate: bool,
}

impl GhzArgs {
    pub(super) fn rate_ramp(&self) -> Option<Ramp> {
        Some(Ramp {
            flag: "--load",
            kind: self.load_schedule.filter(|kind| *kind != ScheduleKind::Const)?,
            start: self.load_start.unwrap_or(0.0),
            step: self.load_step.unwrap_or(0.0),
            end: self.load_end,
            step_duration: self.load_step_duration,
            max_duration: self.load_max_duration,
            is_rate: true,
        })
    }

    pub(super) fn concurrency_ramp(&self) -> Option<Ramp> {
        Some(Ramp {
            flag: "--concurrency",
            kind: self.concurrency_schedule.filter(|kind| *kind != ScheduleKind::Const)?,
            start: self.concurrency_start.unwrap_or(0.0),
            step: self.concurrency_step.unwrap_or(1.0),
            end: self.concurrency_end,
            step_duration: self.concurrency_step_duration,
            max_duration: self.concurrency_max_duration,
            is_rate: false,
        })
    }
}

impl Ramp {
    /// The stages of a run that lasts `seconds`, or until it has made `total` calls.
    pub(super) fn stages(&self, seconds: f64, total: Option<u64>) -> Result<Vec<Stage>> {
        let Self { flag, start, step, .. } = *self;
        let step_seconds = match (self.kind, self.step_duration) {
            (ScheduleKind::Line, _) => 1.0,
            (_, duration) => {
                duration.with_context(|| format!("steps need {flag}-step-duration"))?.as_secs_f64()
            }
        };
        let mut end = self.end.unwrap_or(if step < 0.0 { 0.0 } else { f64::INFINITY });
        ensure!(
            step.is_normal() && (end - start) / step >= 0.0,
            "{flag}-step must lead from {flag}-start to {flag}-end"
        );
        let max_step_count = match (self.max_duration, total) {
            (Some(duration), _) if self.kind == ScheduleKind::Line => duration.as_secs_f64(),
            (Some(duration), _) => (duration.as_secs_f64() / step_seconds).floor(),
            (None, Some(total)) if end.is_infinite() && seconds.is_infinite() => match self.is_rate
            {
                // These steps alone schedule at least `total` calls.
                true => (2.0 * total as f64 / (step * step_seconds)).sqrt().ceil() + 1.0,
                false => (total as f64 / step).ceil().min(MAX_OPEN_ENDED_STEPS),
            },
            (None, _) => f64::INFINITY,
        };
        if max_step_count < (end - start) / step {
            end = start + step * max_step_count;
        }
        let mut stages = Vec::new();
        if self.kind == ScheduleKind::Line {
            let ramp_seconds = ((end - start) / step).min(seconds);
            stages.push(Stage {
                from: start,
                to: (start + step * ramp_seconds).max(0.0),
                seconds: ramp_seconds,
            });
        } else {
            let steps = ((end - start) / step).min(seconds / step_seconds).ceil();
            ensure!(steps <= MAX_STEPS, "{flag}-schedule has {steps} steps, more than {MAX_STEPS}");
            let stage = |index: f64| {
                Stage::constant(
                    start + step * index,
                    step_seconds.min(seconds - step_seconds * index),
                )
            };
            stages.extend((0..steps as u32).map(f64::from).map(stage));
        }
        stages.push(Stage::constant(
            end,
            seconds - stages.iter().map(|stage| stage.seconds).sum::<f64>(),
        ));
        stages.retain(|stage| stage.seconds > 1e-9);
        Ok(stages)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::load::Profile;

    #[test]
    fn ramp_stops_at_end_level_or_duration() {
        for (kind, step, end, max_seconds, expected) in [
            (ScheduleKind::Step, 10.0, Some(25.0), None, "10:2s,20:2s,25:1s"),
            (ScheduleKind::Step, 10.0, None, None, "10:2s,20:2s,30:1s"),
            (ScheduleKind::Step, 10.0, None, Some(3), "10:2s,20:3s"),
            (ScheduleKind::Line, 5.0, Some(20.0), Some(4), "10..20:2s,20:3s"),
            (ScheduleKind::Line, -1.0, None, None, "10..5:5s"),
            (ScheduleKind::Line, -1.0, None, Some(2), "10..8:2s,8:3s"),
        ] {
            let ramp = Ramp {
                flag: "",
                kind,
                start: 10.0,
                step,
                end,
                step_duration: Some(Duration::from_secs(2)),
                max_duration: max_seconds.map(Duration::from_secs),
                is_rate: true,
            };
            let expected: Profile = expected.parse().unwrap();
            assert_eq!(ramp.stages(5.0, None).unwrap(), expected.stages());
        }
    }
}
