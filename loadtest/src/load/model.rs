//! The description of a run's load.

use std::{fmt, time::Duration};

use super::{arrivals::Arrivals, profile::Profile};

/// The load model, which determines when a call starts.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Model {
    /// Each caller starts a call when its previous one ends. Levels are caller counts.
    Closed,
    /// Calls start on a schedule, independent of responses. Levels are calls per second.
    Open(Arrivals),
}

/// The load of one run.
#[derive(Clone, Debug)]
pub struct Load {
    /// Closed or open loop.
    pub model: Model,
    /// The level over time, after the warm-up.
    pub profile: Profile,
    /// Ends the run after this many measured calls, if the profile lasts that long.
    pub total: Option<u64>,
    /// Unmeasured load at the profile's first level.
    pub warmup: Duration,
    /// The number of first calls that are not measured. They count toward `total`.
    pub skipped_count: u64,
    /// The limit on an open loop's calls in flight, over time.
    pub concurrency_limit: Option<Profile>,
}

impl Load {
    /// Creates a load that measures every call of `profile`.
    pub fn new(model: Model, profile: Profile) -> Self {
        let warmup = Duration::ZERO;
        Self { model, profile, total: None, warmup, skipped_count: 0, concurrency_limit: None }
    }
}

impl fmt::Display for Load {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.model {
            Model::Closed => write!(formatter, "closed loop, callers {}", self.profile)?,
            Model::Open(arrivals) => {
                write!(formatter, "open loop, {arrivals} arrivals, calls/s {}", self.profile)?;
            }
        }
        if let Some(limit) = &self.concurrency_limit {
            write!(formatter, ", concurrency {limit}")?;
        }
        if let Some(total) = self.total {
            write!(formatter, ", up to {total} calls")?;
        }
        if !self.warmup.is_zero() {
            write!(formatter, ", after a warm-up of {}", humantime::format_duration(self.warmup))?;
        }
        if self.skipped_count > 0 {
            write!(formatter, ", the first {} not measured", self.skipped_count)?;
        }
        Ok(())
    }
}
