//! The fields and tables that the text and HTML reports share.

use super::table::Table;
use crate::{
    format::{format_count, format_millis, format_optional_millis, format_percent, format_rate},
    report::{Distribution, Probe, Report, Stats},
};

const COLUMNS: [&str; 6] = ["p50", "p90", "p99", "p99.9", "p99.99", "max"];
const QUANTILES: [f64; 6] = [0.5, 0.9, 0.99, 0.999, 0.9999, 1.0];

/// Returns the run's summary as pairs of label and value.
pub(super) fn summary_fields(report: &Report) -> Vec<(&'static str, String)> {
    let total = &report.total;
    let measurements = &report.measurements;
    let seed = report.seed.map(|seed| format!("; seed {seed}")).unwrap_or_default();
    let mut fields = vec![
        ("Target", format!("{}; connections {}{seed}", report.target, report.connections)),
        ("Load", report.load.clone()),
        (
            "Calls",
            format!(
                "{} planned = {} ok + {} failed + {} unsent",
                format_count(total.calls.planned),
                format_count(total.calls.ok),
                format_count(total.calls.failed),
                format_count(total.calls.unsent),
            ),
        ),
        (
            "Goodput",
            format!(
                "{} over {}; offered {}; at most {} sent in 10 ms",
                format_rate(total.goodput_per_s),
                format_millis(measurements.duration_s * 1e3),
                format_rate(report.offered_per_s),
                format_count(measurements.peak_sent_in_10ms),
            ),
        ),
    ];
    if total.attempts.retries > 0 || total.attempts.resent > 0 {
        let attempts = total.attempts;
        fields.push((
            "Attempts",
            format!(
                "{} sent, of which {} were retries, {} resent and {} refused",
                format_count(attempts.sent),
                format_count(attempts.retries),
                format_count(attempts.resent),
                format_count(attempts.refused),
            ),
        ));
    }
    if let Some(stream) = &total.stream {
        fields.push((
            "Messages",
            format!(
                "{} sent ({}), {} received ({})",
                format_count(stream.messages_sent),
                format_rate(stream.sent_per_s),
                format_count(stream.messages_received),
                format_rate(stream.received_per_s),
            ),
        ));
    }
    if !report.tags.is_empty() {
        let tags = report.tags.iter().map(|(key, value)| format!("{key}={value}"));
        fields.push(("Tags", Vec::from_iter(tags).join(", ")));
    }
    let generator = &measurements.generator;
    fields.push((
        "Generator",
        format!("{} busy; threads {}", format_percent(generator.busy_share), generator.threads),
    ));
    if let Some(capacity) = &report.capacity {
        let found = capacity
            .rate_per_s
            .map(|found| format!("{}; the figures below are for that rate", format_rate(found)));
        fields
            .insert(1, ("Capacity", found.unwrap_or_else(|| "no rate met the thresholds".into())));
    }
    fields
}

/// Builds the non-empty tables, each with its title.
pub(super) fn build_tables(report: &Report) -> Vec<(&'static str, Table)> {
    let all = [
        ("Latency", build_latency_table(report)),
        ("Methods", build_method_table(report)),
        ("Statuses", build_status_table(&report.total)),
        ("Checks", build_check_table(&report.total)),
        ("Refusals", build_refusal_table(&report.total)),
        ("Slowest traced calls", build_trace_table(report)),
        ("Capacity search", build_probe_table(report)),
        ("Thresholds", build_threshold_table(report)),
    ];
    all.into_iter().filter(|(_, table)| !table.is_empty()).collect()
}

fn format_percentiles(times: &Distribution) -> [String; 6] {
    QUANTILES.map(|quantile| format_optional_millis(times.millis(quantile)))
}

fn build_latency_table(report: &Report) -> Table {
    let total = &report.total;
    let mut table = Table::new(&[&["Latency"][..], &COLUMNS, &["not ok"]].concat(), &[0]);
    let mut row = |name: &str, times: &Distribution, not_ok: &str| {
        if times.count() > 0 {
            table.add_row(
                [&[name.into()][..], &format_percentiles(times), &[not_ok.into()]].concat(),
            );
        }
    };
    let not_ok = format_percent(total.calls.error_ratio());
    row(if report.open_loop { "from due time" } else { "all calls" }, &total.latency_ms, &not_ok);
    if total.calls.failed > 0 {
        row("  ok calls", &total.ok_latency_ms, "");
        row("  failed calls", &total.failed_latency_ms, "");
    }
    if report.open_loop || !report.measurements.generator.held_back_s.is_empty() {
        row("from send", &total.service_time_ms, &not_ok);
        row("send lag", &report.measurements.generator.send_lag_ms, "");
    }
    if let Some(stream) = &total.stream {
        row("first message", &stream.first_message_ms, &not_ok);
        row("message gap", &stream.message_gap_ms, "");
    }
    table
}

fn build_method_table(report: &Report) -> Table {
    let methods = &report.measurements.methods;
    let mut table =
        Table::new(&[&["Method", "planned", "goodput"][..], &COLUMNS, &["not ok"]].concat(), &[0]);
    for (name, stats) in methods.iter().filter(|_| methods.len() > 1) {
        let first =
            [name.clone(), format_count(stats.calls.planned), format_rate(stats.goodput_per_s)];
        table.add_row(
            [
                &first[..],
                &format_percentiles(&stats.latency_ms),
                &[format_percent(stats.calls.error_ratio())],
            ]
            .concat(),
        );
    }
    table
}

fn build_status_table(stats: &Stats) -> Table {
    let mut table = Table::new(&["Status", "calls", "message"], &[0, 2]);
    let ok_count = stats.count_ok_statuses();
    if ok_count > 0 && stats.statuses.len() > 1 {
        table.add_row(["OK", &format_count(ok_count), ""]);
    }
    for (status, calls) in &stats.expected_statuses {
        table.add_row([status, &format_count(*calls), "(expected)"]);
    }
    for (status, messages) in &stats.errors {
        for (message, calls) in messages.by_frequency() {
            table.add_row([status, &format_count(calls), message]);
        }
    }
    table
}

fn build_check_table(stats: &Stats) -> Table {
    let mut table = Table::new(&["Check", "passed", "failed"], &[0]);
    for counts in &stats.checks {
        table.add_row([&counts.check, &format_count(counts.passed), &format_count(counts.failed)]);
    }
    table
}

fn build_refusal_table(stats: &Stats) -> Table {
    let mut table = Table::new(&["Refused", "calls"], &[0]);
    for (reason, calls) in stats.refused.by_frequency() {
        table.add_row([reason, &format_count(calls)]);
    }
    table
}

fn build_trace_table(report: &Report) -> Table {
    let mut table = Table::new(&["Trace", "latency", "status", "method"], &[0, 2, 3]);
    for call in &report.measurements.slowest_traced {
        table.add_row([
            &call.trace_id,
            &format_millis(call.latency_ms),
            &call.status,
            &call.method,
        ]);
    }
    table
}

pub(super) fn describe_probe_outcome(probe: &Probe) -> &'static str {
    match (probe.valid, probe.passed) {
        (false, _) => "generator was the limit",
        (true, true) => "passed",
        (true, false) if probe.too_low => "goodput too low",
        (true, false) => "failed",
    }
}

fn build_probe_table(report: &Report) -> Table {
    let mut table = Table::new(&["Offered", "goodput", "p99", "not ok", "outcome"], &[4]);
    for probe in report.capacity.iter().flat_map(|capacity| &capacity.probes) {
        table.add_row([
            format_rate(probe.rate_per_s),
            format_rate(probe.goodput_per_s),
            format_optional_millis(probe.p99_ms),
            format_percent(probe.calls.error_ratio()),
            match probe.repeats {
                0 => describe_probe_outcome(probe).into(),
                repeats => format!(
                    "{} on attempt {}",
                    describe_probe_outcome(probe),
                    u64::from(repeats) + 1
                ),
            },
        ]);
    }
    table
}

fn build_threshold_table(report: &Report) -> Table {
    let mut table = Table::new(&["Threshold", "outcome", "measured"], &[0, 1, 2]);
    for result in &report.thresholds {
        table.add_row([
            result.threshold.as_str(),
            if result.passed { "met" } else { "BREACHED" },
            &result.actual,
        ]);
    }
    table
}
