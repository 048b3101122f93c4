use std::{fmt, str::FromStr};

use anyhow::{Context, Error, Result, ensure};
use raincheck_wire::duration;

/// The maximum level of a stage, far above what one machine can generate.
const MAX_LEVEL: f64 = 1e7;

/// A time span over which the level (rate or caller count) changes linearly.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Stage {
    /// The level at the start.
    pub from: f64,
    /// The level at the end.
    pub to: f64,
    /// The duration. Infinite if only `--total` ends the run.
    pub seconds: f64,
}

impl Stage {
    /// Creates a stage with a constant level.
    pub fn constant(level: f64, seconds: f64) -> Self {
        Self { from: level, to: level, seconds }
    }

    /// The number of calls scheduled in the stage, if levels are rates.
    pub(super) fn call_count(&self) -> f64 {
        (self.from + self.to) / 2.0 * self.seconds
    }

    /// The time from the start of the stage until `calls` calls have been scheduled.
    pub(super) fn seconds_until(&self, calls: f64) -> f64 {
        if calls <= 0.0 {
            return 0.0;
        }
        let slope = (self.to - self.from) / self.seconds;
        let level = (self.from * self.from + 2.0 * slope * calls).max(0.0).sqrt();
        2.0 * calls / (self.from + level)
    }
}

/// A level over time. Steps, ramps and spikes are all lists of stages.
///
/// As text, stages are `LEVEL:DURATION` or `FROM..TO:DURATION`, separated by commas.
#[derive(Clone, Debug, PartialEq)]
pub struct Profile(Vec<Stage>);

impl Profile {
    /// Validates `stages`. At least one must have a nonzero level.
    pub fn new(stages: Vec<Stage>) -> Result<Self> {
        for stage in &stages {
            let in_range = |level| (0.0..=MAX_LEVEL).contains(&level);
            ensure!(
                in_range(stage.from) && in_range(stage.to),
                "levels must be from 0 to {MAX_LEVEL}, got {}..{}",
                stage.from,
                stage.to
            );
            ensure!(stage.seconds > 0.0, "a stage's duration must be greater than zero");
            ensure!(stage.call_count() >= 0.0, "a load that ends at zero needs a --duration");
        }
        ensure!(stages.iter().any(|stage| stage.call_count() > 0.0), "the load is zero throughout");
        Ok(Self(stages))
    }

    /// The stages, in order.
    pub fn stages(&self) -> &[Stage] {
        &self.0
    }

    /// The total duration of the stages.
    pub fn seconds(&self) -> f64 {
        self.0.iter().map(|stage| stage.seconds).sum()
    }

    /// The first level that is not zero.
    pub(crate) fn first_level(&self) -> f64 {
        self.levels().find(|level| *level > 0.0).unwrap_or(0.0)
    }

    pub(crate) fn highest_level(&self) -> f64 {
        self.levels().fold(0.0, f64::max)
    }

    /// The level `seconds` into the profile, or `None` after its end.
    pub(crate) fn level_at(&self, mut seconds: f64) -> Option<f64> {
        for stage in &self.0 {
            if seconds < stage.seconds {
                return Some(stage.from + (stage.to - stage.from) * seconds / stage.seconds);
            }
            seconds -= stage.seconds;
        }
        None
    }

    fn levels(&self) -> impl Iterator<Item = f64> {
        self.0.iter().flat_map(|stage| [stage.from, stage.to])
    }
}

impl FromStr for Profile {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let stage = |text: &str| {
            let (levels, duration) = text.split_once(':')?;
            let (from, to) = levels.split_once("..").unwrap_or((levels, levels));
            let seconds = duration::parse(duration.trim()).ok()?.as_secs_f64();
            Some(Stage { from: from.trim().parse().ok()?, to: to.trim().parse().ok()?, seconds })
        };
        let stages = text.split(',').map(|text| {
            stage(text).with_context(|| {
                format!("invalid stage {text:?}; expected a form like 500:10s or 0..500:10s")
            })
        });
        Self::new(stages.collect::<Result<_>>()?)
    }
}

impl fmt::Display for Profile {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        const MAX_DISPLAYED_STAGES: usize = 6;
        for (index, stage) in self.0.iter().take(MAX_DISPLAYED_STAGES).enumerate() {
            write!(formatter, "{}{}", if index == 0 { "" } else { ", " }, stage.from)?;
            if stage.to != stage.from {
                write!(formatter, " to {}", stage.to)?;
            }
            if stage.seconds.is_finite() {
                write!(formatter, " for {} s", (stage.seconds * 1e3).round() / 1e3)?;
            }
        }
        if self.0.len() > MAX_DISPLAYED_STAGES {
            write!(formatter, " and {} more stages", self.0.len() - MAX_DISPLAYED_STAGES)?;
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn level_follows_steps_and_ramps() {
        let profile: Profile = "10:1s, 10..30:2s,0:500ms".parse().unwrap();
        let levels = [0.5, 2.0, 3.2, 3.5].map(|seconds| profile.level_at(seconds));
        assert_eq!(levels, [Some(10.0), Some(20.0), Some(0.0), None]);
    }

    #[test]
    fn parse_rejects_invalid_stages() {
        for text in ["", "10", "10:1", "-1:1s", "NaN:1s", "inf:1s", "0:1s", "5:0s", "1..:1s"] {
            assert!(text.parse::<Profile>().is_err(), "{text}");
        }
    }
}
