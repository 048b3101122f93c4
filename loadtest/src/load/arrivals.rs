//! The arrival processes of an open loop.

use std::{fmt, str::FromStr};

use anyhow::{Context, Error, Result};

/// A burst is scheduled in full at any rate, so its size needs a separate limit.
const MAX_BURST: u64 = 10_000_000;

/// The distribution of intervals between calls.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Arrivals {
    /// Equal intervals.
    Even,
    /// Exponentially distributed intervals, as from many independent clients.
    Poisson,
    /// This many simultaneous calls, with equal intervals between bursts.
    Burst(u64),
}

impl FromStr for Arrivals {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let burst = || {
            text.strip_prefix("burst:")?.parse().ok().filter(|size| (1..=MAX_BURST).contains(size))
        };
        match text {
            "even" => Ok(Self::Even),
            "poisson" => Ok(Self::Poisson),
            _ => burst()
                .map(Self::Burst)
                .with_context(|| format!("expected even, poisson or burst:SIZE with a size from 1 to {MAX_BURST}, got {text:?}")),
        }
    }
}

impl fmt::Display for Arrivals {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Even => formatter.write_str("even"),
            Self::Poisson => formatter.write_str("poisson"),
            Self::Burst(size) => write!(formatter, "burst:{size}"),
        }
    }
}
