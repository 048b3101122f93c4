//! Limits that a run must meet, such as `p99<50ms`.

use std::{collections::BTreeMap, str::FromStr};

use anyhow::{Context, Error, Result, bail};
use raincheck_wire::duration;
use serde::{Deserialize, Serialize};

use super::stats::Stats;
use crate::{
    format::{format_millis, format_percent, format_rate},
    text,
};

#[derive(Clone, Debug)]
pub(crate) struct Threshold {
    text: String,
    method: Option<String>,
    metric: Metric,
    limit: f64,
    /// Whether a value equal to `limit` passes.
    is_inclusive: bool,
}

#[derive(Clone, Copy, Debug)]
enum Metric {
    /// A quantile of all planned calls.
    Latency(f64),
    OkLatency(f64),
    Errors,
    Goodput,
}

/// The result of evaluating a threshold.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ThresholdResult {
    /// The threshold as it was written.
    pub threshold: String,
    /// The measured value, formatted.
    pub actual: String,
    /// Whether the measured value meets the threshold.
    pub passed: bool,
}

impl Threshold {
    /// Finds the method that the threshold names, by full name or suffix. Returns `None` if the
    /// threshold applies to all methods.
    pub(crate) fn find_method<'a>(
        &self,
        methods: impl Iterator<Item = &'a String>,
    ) -> Result<Option<&'a String>> {
        let Some(requested) = &self.method else { return Ok(None) };
        let methods: Vec<_> = methods.collect();
        let has_suffix = |name: &str| {
            name.strip_suffix(requested).is_some_and(|rest| rest.ends_with(['/', '.']))
        };
        let exact = methods.iter().find(|name| **name == requested);
        let mut partial = methods.iter().filter(|name| has_suffix(name));
        match (exact, partial.next(), partial.next()) {
            (Some(name), ..) | (None, Some(name), None) => Ok(Some(name)),
            _ => bail!(
                "the threshold {} names no single call; {}",
                self.text,
                text::suggest_correction(requested, &methods)
            ),
        }
    }

    /// Whether the threshold is a minimum, which too little load can fail.
    pub(crate) fn is_lower_bound(&self) -> bool {
        matches!(self.metric, Metric::Goodput)
    }

    /// Whether the threshold limits the errors of `method`, which is one of `methods`.
    pub(crate) fn limits_errors(&self, method: &str, methods: &BTreeMap<String, Stats>) -> bool {
        matches!(self.metric, Metric::Errors)
            && self.find_method(methods.keys()).is_ok_and(|it| it.is_none_or(|name| name == method))
    }

    pub(super) fn evaluate(
        &self,
        total: &Stats,
        methods: &BTreeMap<String, Stats>,
    ) -> Result<ThresholdResult> {
        let stats = self.find_method(methods.keys())?.map_or(total, |name| &methods[name]);
        let (value, actual) = self.metric.measure(stats);
        let is_within = if self.is_lower_bound() { value > self.limit } else { value < self.limit };
        let passed = is_within || (self.is_inclusive && (value - self.limit).abs() < 1e-12);
        Ok(ThresholdResult {
            threshold: self.text.clone(),
            actual,
            passed: passed && stats.calls.planned > 0,
        })
    }
}

impl Metric {
    fn measure(self, stats: &Stats) -> (f64, String) {
        let errors = stats.calls.error_ratio();
        let latency = match self {
            _ if stats.calls.planned == 0 => return (f64::NAN, "no calls".into()),
            Self::Errors => return (errors, format_percent(errors)),
            Self::Goodput => return (stats.goodput_per_s, format_rate(stats.goodput_per_s)),
            Self::Latency(quantile) => stats.planned_latency_millis(quantile),
            Self::OkLatency(quantile) => {
                stats.ok_latency_ms.millis(quantile).unwrap_or(f64::INFINITY)
            }
        };
        let unmet = || format!("{} of calls failed or were not sent", format_percent(errors));
        (latency, if latency.is_finite() { format_millis(latency) } else { unmet() })
    }
}

impl FromStr for Threshold {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let (subject, limit) = text.rsplit_once(['<', '>']).context(
            "write it like 'p99<50ms', 'errors<1%' or 'goodput>1000', in quotes to keep it from the shell",
        )?;
        let is_lower_bound = text[subject.len()..].starts_with('>');
        let is_inclusive = limit.starts_with('=');
        let limit = limit.trim_start_matches('=').trim();
        let (method, name) = match subject.rsplit_once(':') {
            Some((method, name)) => (Some(method.trim().to_owned()), name.trim()),
            None => (None, subject.trim()),
        };
        let metric = match name {
            "errors" => Some(Metric::Errors),
            "goodput" => Some(Metric::Goodput),
            _ => match name.strip_prefix("ok_") {
                Some(name) => parse_quantile(name).map(Metric::OkLatency),
                None => parse_quantile(name).map(Metric::Latency),
            },
        };
        let metric = metric.context(
            "the metrics are pN (such as p99.9), max, ok_pN, ok_max, errors and goodput",
        )?;
        let number = |text: &str| {
            text.trim().parse().ok().filter(|number| (0.0..f64::INFINITY).contains(number))
        };
        let limit = match (metric, is_lower_bound) {
            (Metric::Goodput, false) => bail!("goodput takes > or >="),
            (Metric::Goodput, true) => number(limit.trim_end_matches("/s"))
                .context("goodput must be a number of calls per second")?,
            (_, true) => bail!("{name} takes < or <="),
            (Metric::Errors, _) if limit == "0" => 0.0,
            (Metric::Errors, _) => {
                limit
                    .strip_suffix('%')
                    .and_then(number)
                    .context("errors are a percentage, like 0.5%")?
                    / 100.0
            }
            _ => {
                duration::parse(limit)
                    .ok()
                    .context("a latency needs a unit, like 50ms")?
                    .as_secs_f64()
                    * 1e3
            }
        };
        Ok(Self { text: text.into(), method, metric, limit, is_inclusive })
    }
}

fn parse_quantile(name: &str) -> Option<f64> {
    let percentile = if name == "max" { 100.0 } else { name.strip_prefix('p')?.parse().ok()? };
    (percentile > 0.0 && percentile <= 100.0).then_some(percentile / 100.0)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn is_met(threshold: &str, failed: u64, unsent: u64) -> bool {
        let mut total = Stats::default();
        for millis in 1..=100 - failed - unsent {
            total.calls.record(true);
            total.ok_latency_ms.record(millis * 1_000_000);
        }
        (0..failed).for_each(|_| total.calls.record(false));
        (0..unsent).for_each(|_| total.calls.record_unsent());
        threshold.parse::<Threshold>().unwrap().evaluate(&total, &BTreeMap::new()).unwrap().passed
    }

    #[test]
    fn failed_and_unsent_calls_count_as_infinite_latency() {
        assert!(is_met("p99 < 99.5ms", 1, 0));
        assert!(!is_met("p99<98.5ms", 1, 0));
        assert!(!is_met("p99<1h", 1, 1));
        assert!(is_met("ok_p99<1s", 1, 1));
        assert!(!is_met("ok_p99<1s", 100, 0));
    }

    #[test]
    fn limit_passes_only_inclusive_threshold() {
        assert!(is_met("errors<=2%", 1, 1));
        assert!(!is_met("errors<2%", 1, 1));
        assert!(is_met("errors<=0", 0, 0));
    }

    #[test]
    fn parse_rejects_ambiguous_thresholds() {
        for text in
            ["p99", "p99<50", "p999<1s", "errors<1", "errors<0.01", "p99>1s", "goodput<5", "x<1s"]
        {
            assert!(text.parse::<Threshold>().is_err(), "{text}");
        }
    }
}
