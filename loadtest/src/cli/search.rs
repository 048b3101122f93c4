//! Runs the probes of a capacity search.

use std::time::Duration;

use anyhow::{Result, ensure};
use tracing::debug;

use super::output::warn;
use crate::{
    engine::{RunConfig, RunControl},
    format::{format_millis, format_rate},
    load::{CapacitySearch, Profile, Stage},
    report::{BlockReason, Capacity, Probe, Report, Threshold, ThresholdResult},
    view::summary,
};

/// After a failed probe, the server gets this fraction of the probe's duration to drain its queue.
const COOLDOWN_FRACTION: f64 = 0.2;

/// Latency growth above this fraction of a probe's duration indicates a growing queue.
const MAX_LATENCY_GROWTH_FRACTION: f64 = 0.04;

/// A probe that the generator's lag affects is repeated at most this many times.
const MAX_REPEATS: u32 = 3;

/// The flags that control a capacity search.
pub(super) struct SearchOptions<'a> {
    pub(super) thresholds: &'a [Threshold],
    pub(super) max_rate: f64,
    pub(super) is_quiet: bool,
}

/// Without this check, a short probe with loose thresholds would pass at a rate that only fills the
/// server's queue.
fn check_latency_growth(report: &Report) -> Option<ThresholdResult> {
    let growth = report.measurements.timeline.latency_growth_millis()?;
    Some(ThresholdResult {
        threshold: "no growing backlog".into(),
        actual: format!("the median latency grew by {}", format_millis(growth)),
        passed: growth <= report.measurements.load_s * 1e3 * MAX_LATENCY_GROWTH_FRACTION,
    })
}

fn is_sustainable(probe: &Probe) -> bool {
    probe.passed || probe.too_low
}

/// An upper estimate of the call indexes that a probe used, so that the next probe's template
/// values differ.
fn estimate_indexes_used(config: &RunConfig, report: &Report, rate: f64) -> u64 {
    report.total.calls.planned + (rate * config.load.warmup.as_secs_f64() * 2.0) as u64
}

/// Whether a valid probe failed only goodput thresholds, which a higher rate may meet.
fn fails_only_lower_bounds(report: &Report, thresholds: &[Threshold]) -> bool {
    let is_lower_bound = |index| thresholds.get(index).is_some_and(Threshold::is_lower_bound);
    let mut checks = report.thresholds.iter().enumerate();
    report.invalid.is_empty()
        && !report.meets_thresholds()
        && checks.all(|(index, check)| check.passed || is_lower_bound(index))
}

/// Whether the run is invalid only because the generator was late.
fn is_invalid_from_lag(report: &Report) -> bool {
    let generator = &report.measurements.generator;
    !report.invalid.is_empty()
        && report.total.calls.planned > 0
        && generator.request_error.is_none()
        && !generator.held_back_s.contains_key(&BlockReason::InFlightCap)
}

/// Whether the generator's lag may have decided the probe's result. Lag that leaves a run valid can
/// still fail a tight threshold, and a stall also delays the responses of the calls in flight.
fn is_affected_by_lag(report: &Report, thresholds: &[Threshold]) -> Result<bool> {
    if !report.invalid.is_empty() || report.meets_thresholds() {
        return Ok(is_invalid_from_lag(report));
    }
    let generator = &report.measurements.generator;
    if generator.longest_stall_s > 0.0 {
        return Ok(true);
    }
    let mut without_lag = report.clone();
    for stats in without_lag.measurements.methods.values_mut().chain([&mut without_lag.total]) {
        if stats.calls.failed == 0 && generator.held_back_s.is_empty() {
            stats.ok_latency_ms = stats.service_time_ms.clone();
        }
    }
    without_lag.evaluate_thresholds(thresholds)?;
    without_lag.thresholds.extend(check_latency_growth(report));
    Ok(without_lag.meets_thresholds())
}

/// Runs the probe at `rate`, and repeats it while the generator's lag affects it. Returns the last
/// report and the number of repeats, or `None` if the search is stopped while it connects.
async fn run_with_repeats(
    options: &SearchOptions<'_>,
    config: &mut RunConfig,
    control: &RunControl,
    run_probe: &impl AsyncFn(RunConfig) -> Result<Option<Report>>,
) -> Result<Option<(Report, u32)>> {
    let rate = config.load.profile.first_level();
    let mut repeats = 0;
    loop {
        let Some(mut report) = run_probe(config.clone()).await? else { return Ok(None) };
        if report.interrupted {
            return Ok(Some((report, repeats)));
        }
        report.thresholds.extend(check_latency_growth(&report));
        config.first_index += estimate_indexes_used(config, &report, rate);
        if !is_affected_by_lag(&report, options.thresholds)? {
            return Ok(Some((report, repeats)));
        }
        if repeats == MAX_REPEATS {
            // Latency includes the lag, so a probe that passes despite it shows that the server
            // sustains the rate.
            if report.meets_thresholds() && report.total.calls.unsent == 0 {
                report.notes.append(&mut report.invalid);
            }
            return Ok(Some((report, repeats)));
        }
        repeats += 1;
        debug!(rate, repeats, "probe repeated");
        if !options.is_quiet {
            warn(&format!("offered {}: the generator lagged; repeating", format_rate(rate)));
        }
        cool_down(config, control).await;
    }
}

async fn cool_down(config: &RunConfig, control: &RunControl) {
    let duration = Duration::from_secs_f64(config.load.profile.seconds() * COOLDOWN_FRACTION);
    let _elapsed = tokio::time::timeout(duration, control.stopped()).await;
}

/// Calls `run_probe` for each rate of the search. Returns the report of the highest sustainable
/// probe, or else of the last one, with the results of all probes.
pub(super) async fn find_capacity(
    options: SearchOptions<'_>,
    mut config: RunConfig,
    control: &RunControl,
    run_probe: impl AsyncFn(RunConfig) -> Result<Option<Report>>,
) -> Result<Option<Report>> {
    let thresholds = options.thresholds;
    ensure!(
        !thresholds.iter().all(Threshold::is_lower_bound),
        "goodput alone cannot show that a rate is too high; add a --threshold like 'errors<1%'"
    );
    let seconds = config.load.profile.seconds();
    ensure!(
        config.interval.is_none_or(|interval| interval.as_secs_f64() * 5.0 <= seconds),
        "a probe needs five intervals to detect a growing backlog; narrow --interval or lengthen --duration"
    );
    let mut search = CapacitySearch::new(config.load.profile.first_level(), options.max_rate);
    let mut probes: Vec<Probe> = Vec::new();
    let mut best_report: Option<Report> = None;
    let mut invalid = Vec::new();
    while let Some(rate) = search.next_rate() {
        config.load.profile = Profile::new(vec![Stage::constant(rate, seconds)])?;
        debug!(rate, seconds, "probe started");
        let (report, repeats) =
            match run_with_repeats(&options, &mut config, control, &run_probe).await {
                Ok(Some(result)) => result,
                Ok(None) => break,
                Err(error) if best_report.is_none() => return Err(error),
                Err(error) => {
                    invalid = vec![format!("The search ended early: {error:#}.")];
                    break;
                }
            };
        if report.interrupted {
            best_report.get_or_insert(report);
            break;
        }
        // Low goodput above a rate that passed indicates overload.
        let has_passed = probes.iter().any(|probe| probe.passed);
        let probe = Probe {
            rate_per_s: rate,
            goodput_per_s: report.total.goodput_per_s,
            p99_ms: report.total.latency_ms.millis(0.99),
            ok_p99_ms: report.total.ok_latency_ms.millis(0.99),
            calls: report.total.calls,
            passed: report.invalid.is_empty() && report.meets_thresholds(),
            too_low: !has_passed && fails_only_lower_bounds(&report, thresholds),
            valid: report.invalid.is_empty(),
            repeats,
        };
        debug!(
            rate,
            goodput = probe.goodput_per_s,
            passed = probe.passed,
            valid = probe.valid,
            "probe finished"
        );
        if !options.is_quiet {
            warn(&summary::render_probe(&probe));
        }
        search.record(rate, is_sustainable(&probe));
        // Each failure is at a lower rate than the previous one, so the last is the upper bound.
        if !is_sustainable(&probe) {
            let at = format_rate(rate);
            invalid = report
                .invalid
                .iter()
                .map(|cause| format!("The capacity may be higher. At {at}: {cause}"))
                .collect();
            cool_down(&config, control).await;
        }
        if is_sustainable(&probe) || !probes.iter().any(is_sustainable) {
            best_report = Some(report);
        }
        probes.push(probe);
    }
    probes.sort_by(|left, right| left.rate_per_s.total_cmp(&right.rate_per_s));
    let Some(mut report) = best_report else { return Ok(None) };
    if control.is_stopping() {
        report.notes.push("The search did not finish, so the capacity may be higher.".into());
    } else if probes.iter().all(is_sustainable) && invalid.is_empty() {
        report.notes.push("The server sustained every rate up to --max-rate.".into());
    }
    let rate_per_s = probes.iter().rfind(|probe| probe.passed).map(|probe| probe.rate_per_s);
    let capacity = Some(Capacity { rate_per_s, probes });
    Ok(Some(Report { capacity, invalid, interrupted: control.is_stopping(), ..report }))
}
