use serde::{Deserialize, Serialize};

use super::stats::Calls;

/// The outcome of a capacity search.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Capacity {
    /// The highest rate that met the thresholds, if any did.
    pub rate_per_s: Option<f64>,
    /// Every rate that was tried, from low to high.
    pub probes: Vec<Probe>,
}

/// One run of a capacity search.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Probe {
    /// The rate that was offered.
    pub rate_per_s: f64,
    /// OK calls per second.
    pub goodput_per_s: f64,
    /// The 99th percentile over OK and failed calls.
    pub p99_ms: Option<f64>,
    /// The 99th percentile over OK calls.
    #[serde(default)]
    pub ok_p99_ms: Option<f64>,
    /// The call counts by outcome.
    pub calls: Calls,
    /// Whether the probe was valid and met every threshold.
    pub passed: bool,
    /// Whether the probe failed only goodput thresholds, which a higher rate may meet.
    #[serde(default)]
    pub too_low: bool,
    /// Whether the generator sustained the rate.
    pub valid: bool,
    /// How many times the probe was repeated because the generator lagged.
    #[serde(default)]
    pub repeats: u32,
}
