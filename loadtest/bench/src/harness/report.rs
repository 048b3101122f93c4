//! Figures from a report of `raincheck-load`.

use std::ops::Range;

use raincheck_loadtest::report::{Distribution, Report};

/// The planned and the successful calls per second, for calls that were due in `seconds`.
fn compute_rates(report: &Report, seconds: Range<f64>) -> (f64, f64) {
    let intervals = report.measurements.timeline.intervals.iter();
    let within = intervals.filter(|interval| seconds.contains(&(interval.start_s + 1e-6)));
    let (planned, ok) = within.fold((0, 0), |(planned, ok), interval| {
        (planned + interval.calls.planned, ok + interval.calls.ok)
    });
    let duration_seconds = seconds.end - seconds.start;
    (planned as f64 / duration_seconds, ok as f64 / duration_seconds)
}

/// The successful calls per second, of those that were due in `seconds`.
pub(crate) fn compute_goodput(report: &Report, seconds: Range<f64>) -> f64 {
    compute_rates(report, seconds).1
}

pub(crate) fn compute_percent_ok(report: &Report, seconds: Range<f64>) -> f64 {
    let (planned, ok) = compute_rates(report, seconds);
    100.0 * ok / planned
}

pub(crate) fn get_p99_millis(latencies: &Distribution) -> f64 {
    latencies.millis(0.99).unwrap_or(f64::NAN)
}
