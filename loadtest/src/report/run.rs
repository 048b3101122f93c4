//! The top level of the report: creating and parsing it.

use std::{
    collections::BTreeMap,
    path::Path,
    time::{SystemTime, UNIX_EPOCH},
};

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};

use super::{
    capacity::Capacity,
    measurements::Measurements,
    stats::{self, Stats},
    threshold::{Threshold, ThresholdResult},
};
use crate::{
    load::{Load, Model},
    text,
};

/// The version of the JSON format.
pub(super) const FORMAT_VERSION: u32 = 1;

/// Later timestamps cannot be formatted as RFC 3339.
const YEAR_10000_UNIX_MS: u64 = 253_402_300_800_000;

/// The complete result of a run. It contains no request data and no metadata.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Report {
    /// The version of this format.
    pub format: u32,
    /// The run's `--name`.
    pub name: Option<String>,
    /// The run's `--tags`.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub tags: BTreeMap<String, String>,
    /// The server.
    pub target: String,
    /// A description of the load.
    pub load: String,
    /// Whether calls started on a schedule.
    pub open_loop: bool,
    /// The seed that reproduces the run. Absent from a merged report.
    pub seed: Option<u64>,
    /// How many connections were used.
    pub connections: usize,
    /// When measuring began.
    pub started_unix_ms: u64,
    /// Whether a signal ended the run.
    pub interrupted: bool,
    /// Why the results do not describe the server. Empty for a valid run.
    pub invalid: Vec<String>,
    /// Warnings that do not invalidate the run.
    pub notes: Vec<String>,
    /// The thresholds and their outcomes.
    pub thresholds: Vec<ThresholdResult>,
    /// Planned calls per second.
    pub offered_per_s: f64,
    /// All methods together.
    #[serde(flatten)]
    pub total: Stats,
    /// The measurements from which the totals are derived.
    #[serde(flatten)]
    pub measurements: Measurements,
    /// The result of a capacity search. The other fields then describe its best probe.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub capacity: Option<Capacity>,
}

/// The parameters and the outcome of a run, apart from its measurements.
pub(crate) struct RunSummary<'a> {
    pub(crate) target: String,
    pub(crate) load: &'a Load,
    pub(crate) seed: u64,
    pub(crate) connections: usize,
    /// The end of the warm-up.
    pub(crate) started_at: SystemTime,
    pub(crate) is_interrupted: bool,
}

impl Report {
    pub(crate) fn new(summary: RunSummary, measurements: Measurements) -> Self {
        Self {
            format: FORMAT_VERSION,
            target: summary.target,
            load: summary.load.to_string(),
            open_loop: summary.load.model != Model::Closed,
            seed: Some(summary.seed),
            connections: summary.connections,
            started_unix_ms: summary
                .started_at
                .duration_since(UNIX_EPOCH)
                .map_or(0, |since| since.as_millis() as u64),
            interrupted: summary.is_interrupted,
            measurements,
            ..Self::default()
        }
        .with_derived_fields()
    }

    /// Reads a JSON report.
    pub fn read(path: &Path) -> Result<Self> {
        Self::parse(&text::read(path)?, &path.display().to_string())
    }

    /// Parses a JSON report. `name` identifies it in errors.
    pub(crate) fn parse(json: &str, name: &str) -> Result<Self> {
        let report: Self = serde_json::from_str(json)
            .with_context(|| format!("{name} is not a report from raincheck-load --json"))?;
        ensure!(
            report.format == FORMAT_VERSION,
            "{name} has format {}, not {FORMAT_VERSION}",
            report.format
        );
        ensure!(
            report.started_unix_ms < YEAR_10000_UNIX_MS,
            "{name} has started_unix_ms {}, which is after the year 9999",
            report.started_unix_ms
        );
        Ok(report)
    }

    /// The run's name, or else its only method, or else its target.
    pub(crate) fn get_title(&self) -> &str {
        let methods = &self.measurements.methods;
        let only_method = methods.keys().next().filter(|_| methods.len() == 1);
        self.name.as_ref().or(only_method).unwrap_or(&self.target)
    }

    /// Whether every threshold was met.
    pub fn meets_thresholds(&self) -> bool {
        self.thresholds.iter().all(|result| result.passed)
    }

    /// Stores the results of `thresholds`, followed by those of any failed requirements.
    pub(crate) fn evaluate_thresholds(&mut self, thresholds: &[Threshold]) -> Result<()> {
        self.thresholds = thresholds
            .iter()
            .map(|threshold| threshold.evaluate(&self.total, &self.measurements.methods))
            .collect::<Result<_>>()?;
        let requirements = self.evaluate_requirements();
        self.thresholds.extend(requirements.into_iter().filter(|result| !result.passed));
        Ok(())
    }

    pub(super) fn with_derived_fields(mut self) -> Self {
        let Measurements { methods, load_s, duration_s, streaming_s, .. } = &mut self.measurements;
        for stats in methods.values_mut() {
            stats.update_derived_fields(*duration_s, *streaming_s);
            self.total.add(stats);
        }
        self.total.update_derived_fields(*duration_s, *streaming_s);
        self.offered_per_s = stats::per_second(self.total.calls.planned, *load_s);
        self
    }
}
