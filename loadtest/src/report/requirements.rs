//! The requirements that every run must meet, with or without thresholds.

use super::{run::Report, stats::Stats, threshold::ThresholdResult};
use crate::format::{format_count, format_millis};

impl Report {
    /// An interrupted run meets them, since it may have ended before any response could arrive.
    pub(crate) fn evaluate_requirements(&self) -> Vec<ThresholdResult> {
        let calls = self.total.calls;
        let outage_start_s = self.measurements.unresponsive_from_s;
        let mut results = vec![
            ThresholdResult {
                threshold: "some call succeeds".into(),
                actual: format!(
                    "{} of {} calls were OK",
                    format_count(calls.ok),
                    format_count(calls.planned)
                ),
                passed: calls.ok > 0 || calls.planned == 0,
            },
            ThresholdResult {
                threshold: "the server responds until the end".into(),
                actual: match outage_start_s {
                    Some(0.0) => "no response".into(),
                    Some(seconds) => format!("no response after {}", format_millis(seconds * 1e3)),
                    None => "it responded".into(),
                },
                passed: outage_start_s.is_none(),
            },
        ];
        results.extend(self.evaluate_sequence_requirement());
        results.extend(self.evaluate_check_requirement());
        for result in &mut results {
            result.passed |= self.interrupted;
        }
        results
    }

    /// Returns `None` for a run without sequences.
    fn evaluate_sequence_requirement(&self) -> Option<ThresholdResult> {
        let last_steps = self.measurements.last_steps.iter();
        let completed_count = last_steps
            .filter_map(|name| Some(self.measurements.methods.get(name)?.calls.ok))
            .reduce(u64::saturating_add)?;
        Some(ThresholdResult {
            threshold: "some sequence completes".into(),
            actual: format!("{} sequences completed", format_count(completed_count)),
            passed: completed_count > 0,
        })
    }

    /// Returns `None` for a run without checks.
    fn evaluate_check_requirement(&self) -> Option<ThresholdResult> {
        let describe_unevaluated = |(name, stats): (&str, &Stats)| {
            let counts = stats.checks.iter().find(|counts| !counts.is_evaluated())?;
            Some(format!("{name} had no response message for {}", counts.check))
        };
        let methods = self.measurements.methods.iter().map(|(name, stats)| (name.as_str(), stats));
        let failure = methods
            .filter(|(_, stats)| stats.calls.planned > 0)
            .chain([("the run", &self.total)])
            .find_map(describe_unevaluated);
        (!self.total.checks.is_empty()).then(|| ThresholdResult {
            threshold: "each check is evaluated".into(),
            passed: failure.is_none(),
            actual: failure.unwrap_or_else(|| "each was evaluated".into()),
        })
    }
}
