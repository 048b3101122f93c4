//! Renders results as JUnit XML, which CI systems display as test cases.

use std::time::Duration;

use anyhow::Result;
use quick_junit::{NonSuccessKind, TestCase, TestCaseStatus, TestSuite};
use raincheck_wire::text::escape_control_characters;

use crate::{
    format::format_count,
    report::{CheckCounts, Report, Threshold, ThresholdResult},
};

/// `summary` is the report as plain text.
pub(crate) fn render(report: &Report, summary: &str) -> Result<String> {
    let mut cases = vec![build_validity_case("the run is valid", report)];
    // The requirements that failed are among the thresholds.
    let requirements = report.evaluate_requirements().into_iter().filter(|result| result.passed);
    cases.extend(requirements.chain(report.thresholds.iter().cloned()).map(build_case));
    cases.extend(report.total.checks.iter().map(|counts| build_check_case(counts, report)));
    let time = Duration::try_from_secs_f64(report.measurements.duration_s).unwrap_or_default();
    render_suite(report.get_title(), cases, time, summary)
}

/// `results` are those of `--max-regression`.
pub(crate) fn render_comparison(
    before: &Report,
    after: &Report,
    results: &[ThresholdResult],
    summary: &str,
) -> Result<String> {
    let mut cases = vec![
        build_validity_case("the baseline is valid", before),
        build_validity_case("the run is valid", after),
    ];
    cases.extend(results.iter().cloned().map(build_case));
    render_suite(
        &format!("{} against its baseline", after.get_title()),
        cases,
        Duration::ZERO,
        summary,
    )
}

/// An invalid or interrupted run is an error rather than a failure, since it does not describe the
/// server.
fn build_validity_case(name: &str, report: &Report) -> TestCase {
    let interruption = report.interrupted.then_some("The run was interrupted.");
    let causes: Vec<_> = report.invalid.iter().map(String::as_str).chain(interruption).collect();
    TestCase::new(name, build_status(causes.is_empty(), NonSuccessKind::Error, &causes.join(" ")))
}

/// A failed check is tolerated only in the methods that an `errors` threshold covers.
fn build_check_case(counts: &CheckCounts, report: &Report) -> TestCase {
    let CheckCounts { check, passed, failed } = counts;
    let methods = &report.measurements.methods;
    let tolerates_errors = |method: &str| {
        let limits_errors = |threshold: Threshold| threshold.limits_errors(method, methods);
        report.meets_thresholds()
            && report.thresholds.iter().any(|it| it.threshold.parse().is_ok_and(limits_errors))
    };
    let is_tolerated = methods.iter().all(|(name, stats)| {
        !stats.checks.iter().any(|it| it.check == *check && it.failed > 0) || tolerates_errors(name)
    });
    build_case(ThresholdResult {
        threshold: format!("check {check}"),
        actual: format!("{} passed, {} failed", format_count(*passed), format_count(*failed)),
        passed: counts.is_evaluated() && is_tolerated,
    })
}

fn build_case(result: ThresholdResult) -> TestCase {
    let status = build_status(result.passed, NonSuccessKind::Failure, &result.actual);
    let mut case = TestCase::new(escape_text(&result.threshold), status);
    case.set_system_out(escape_text(&result.actual));
    case
}

fn build_status(has_passed: bool, kind: NonSuccessKind, message: &str) -> TestCaseStatus {
    if has_passed {
        return TestCaseStatus::success();
    }
    let mut status = TestCaseStatus::non_success(kind);
    // Some CI systems show only the message, and others only the description.
    status.set_message(escape_text(message)).set_description(escape_text(message));
    status
}

fn render_suite(name: &str, cases: Vec<TestCase>, time: Duration, summary: &str) -> Result<String> {
    let name = escape_text(name);
    let mut suite = TestSuite::new(&name);
    for mut case in cases {
        case.set_classname(&name);
        suite.add_test_case(case);
    }
    suite
        .set_time(time)
        .set_system_out(Vec::from_iter(summary.lines().map(escape_text)).join("\n"));
    let mut report = quick_junit::Report::new("raincheck-load");
    Ok(report.set_time(time).add_test_suite(suite).to_string()?)
}

/// `quick_junit` escapes markup, but passes U+FFFE and U+FFFF, which XML forbids.
fn escape_text(text: &str) -> String {
    escape_control_characters(text).replace(['\u{fffe}', '\u{ffff}'], "\u{fffd}")
}
