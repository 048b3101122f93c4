//! Decides whether a run is worse than a baseline by more than a limit.

use std::str::FromStr;

use anyhow::{Context, Error, Result};

use super::{distribution::Distribution, run::Report, stats::Stats, threshold::ThresholdResult};
use crate::format::{format_change, format_millis, format_percent, format_rate};

/// Higher percentiles vary too much between identical runs to be limited.
const LIMITED_PERCENTILES: [(&str, f64); 3] = [("p50", 0.5), ("p90", 0.9), ("p99", 0.99)];

/// One method's percentile is limited only if both runs have this many calls above it.
const MIN_TAIL_CALLS: f64 = 10.0;

/// The fraction of its baseline value by which a metric may worsen.
#[derive(Clone, Copy, Debug)]
pub(crate) struct RegressionLimit(f64);

/// A metric's values before and after, where each run has one.
struct Comparison {
    name: String,
    values: [Option<f64>; 2],
    is_higher_better: bool,
    format_value: fn(f64) -> String,
}

impl FromStr for RegressionLimit {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let percentage = text.strip_suffix('%').or((text == "0").then_some(text));
        let percentage = percentage.and_then(|number| number.trim().parse::<f64>().ok());
        let percentage = percentage.filter(|percentage| (0.0..f64::INFINITY).contains(percentage));
        Ok(Self(percentage.context("expected a percentage of 0 or more, like 10%")? / 100.0))
    }
}

impl RegressionLimit {
    /// Returns a result for each limited metric, and for each requirement that `after` fails.
    pub(crate) fn evaluate(self, before: &Report, after: &Report) -> Vec<ThresholdResult> {
        let comparisons = match (&before.capacity, &after.capacity) {
            // The other figures of two searches are for different rates.
            (Some(before), Some(after)) => {
                let rates = [before, after].map(|found| Some(found.rate_per_s.unwrap_or(0.0)));
                vec![Comparison::of_rates("capacity", rates)]
            }
            _ => list_comparisons(before, after),
        };
        let results = comparisons.iter().filter_map(|comparison| self.check(comparison));
        let requirements = after.evaluate_requirements().into_iter();
        results.chain(requirements.filter(|result| !result.passed)).collect()
    }

    fn check(self, comparison: &Comparison) -> Option<ThresholdResult> {
        let &Comparison { ref name, values, is_higher_better, format_value } = comparison;
        let [before, after] = [values[0]?, values[1]?];
        let regression = if is_higher_better { before - after } else { after - before };
        let change = format_change(before, after).map(|change| format!(" ({change})"));
        Some(ThresholdResult {
            threshold: name.clone(),
            actual: format!(
                "from {} to {}{}",
                format_value(before),
                format_value(after),
                change.unwrap_or_default()
            ),
            // The tolerance keeps a regression of exactly the limit from failing by rounding.
            passed: regression <= before * (self.0 + 1e-12),
        })
    }
}

impl Comparison {
    fn of_rates(name: &str, values: [Option<f64>; 2]) -> Self {
        Self { name: name.into(), values, is_higher_better: true, format_value: format_rate }
    }
}

/// The goodput of one method is not limited, since it depends on the random mix of calls.
fn list_comparisons(before: &Report, after: &Report) -> Vec<Comparison> {
    let totals = [&before.total, &after.total];
    let received_rates = totals.map(|stats| Some(stats.stream.as_ref()?.received_per_s));
    let mut comparisons = vec![
        Comparison::of_rates("goodput", totals.map(|stats| Some(stats.goodput_per_s))),
        Comparison::of_rates("messages received", received_rates),
    ];
    comparisons.extend(compare_errors_and_latency("", totals, 0.0));
    let methods = [before, after].map(|report| &report.measurements.methods);
    if methods.iter().any(|methods| methods.len() > 1) {
        for (name, before) in methods[0] {
            let Some(after) = methods[1].get(name) else { continue };
            let prefix = format!("{name}:");
            comparisons.extend(compare_errors_and_latency(
                &prefix,
                [before, after],
                MIN_TAIL_CALLS,
            ));
        }
    }
    comparisons
}

/// Only OK calls count toward latency, because calls that fail quickly would lower it.
fn compare_errors_and_latency(
    prefix: &str,
    stats: [&Stats; 2],
    min_tail_calls: f64,
) -> Vec<Comparison> {
    let mut comparisons = vec![Comparison {
        name: format!("{prefix}errors"),
        values: stats.map(|stats| (stats.calls.planned > 0).then(|| stats.calls.error_ratio())),
        is_higher_better: false,
        format_value: format_percent,
    }];
    let latencies = stats.map(|stats| Some(&stats.ok_latency_ms));
    let first_messages = stats.map(|stats| Some(&stats.stream.as_ref()?.first_message_ms));
    for (label, distributions) in [("ok ", latencies), ("first message ", first_messages)] {
        for (name, quantile) in LIMITED_PERCENTILES {
            let has_enough_calls = |times: &&Distribution| {
                (times.count() as f64 * (1.0 - quantile)).round() >= min_tail_calls
            };
            comparisons.push(Comparison {
                name: format!("{prefix}{label}{name}"),
                values: distributions.map(|times| times.filter(has_enough_calls)?.millis(quantile)),
                is_higher_better: false,
                format_value: format_millis,
            });
        }
    }
    comparisons
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::report::Capacity;

    /// Builds a run of one second from each method's name, OK calls, failed calls and latency in ms.
    fn build_report(methods: &[(&str, u64, u64, u64)]) -> Report {
        let mut report = Report::default();
        report.measurements.duration_s = 1.0;
        for &(name, ok_count, failed_count, latency_ms) in methods {
            let stats = report.measurements.methods.entry(name.into()).or_default();
            for index in 0..ok_count + failed_count {
                stats.calls.record(index < ok_count);
                match index < ok_count {
                    true => stats.ok_latency_ms.record(latency_ms * 1_000_000),
                    false => stats.failed_latency_ms.record(1000),
                }
            }
        }
        report.with_derived_fields()
    }

    fn list_regressions(before: &Report, after: &Report) -> String {
        let results = "10%".parse::<RegressionLimit>().unwrap().evaluate(before, after);
        let regressions = results.into_iter().filter(|result| !result.passed);
        Vec::from_iter(regressions.map(|result| result.threshold)).join(", ")
    }

    #[test]
    fn each_metric_regresses_only_past_limit() {
        let before = build_report(&[("a", 900, 100, 100)]);
        for (ok_count, failed_count, latency_ms, expected) in [
            (2000, 0, 1, ""),
            (890, 110, 109, ""),
            (810, 90, 100, ""),
            (809, 80, 100, "goodput"),
            (889, 111, 100, "errors"),
            (900, 100, 111, "ok p50, ok p90, ok p99"),
            (0, 1000, 1, "goodput, errors, some call succeeds"),
        ] {
            let after = build_report(&[("a", ok_count, failed_count, latency_ms)]);
            assert_eq!(list_regressions(&before, &after), expected);
        }
    }

    #[test]
    fn rare_method_regresses_in_percentiles_with_enough_calls() {
        let before = build_report(&[("common", 10_000, 0, 100), ("rare", 50, 0, 1)]);
        let after = build_report(&[("common", 10_000, 0, 100), ("rare", 50, 0, 2)]);
        assert_eq!(list_regressions(&before, &after), "rare:ok p50");
    }

    #[test]
    fn searches_are_compared_by_capacity_alone() {
        let build_search = |rate_per_s, latency_ms| Report {
            capacity: Some(Capacity { rate_per_s, probes: Vec::new() }),
            ..build_report(&[("a", 100, 0, latency_ms)])
        };
        let before = build_search(Some(100.0), 1);
        assert_eq!(list_regressions(&before, &build_search(Some(200.0), 5)), "");
        assert_eq!(list_regressions(&before, &build_search(Some(80.0), 1)), "capacity");
        assert_eq!(list_regressions(&before, &build_search(None, 1)), "capacity");
    }

    #[test]
    fn limit_requires_percentage() {
        for text in ["10", "0.1", "-1%", "NaN%", "inf%", "%", ""] {
            assert!(text.parse::<RegressionLimit>().is_err(), "{text}");
        }
        assert_eq!(
            ["0", "250%"].map(|text| text.parse::<RegressionLimit>().unwrap().0),
            [0.0, 2.5]
        );
    }
}
