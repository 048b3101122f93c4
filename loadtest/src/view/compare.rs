//! Two reports side by side.

use raincheck_wire::text::escape_control_characters;

use super::table::Table;
use crate::{
    format::{format_change, format_count, format_millis, format_percent, format_rate},
    report::{PERCENTILES, Report, Stats, ThresholdResult},
};

/// `results` are those of `--max-regression`, if it was given.
pub(crate) fn render(before: &Report, after: &Report, results: &[ThresholdResult]) -> String {
    let mut totals = build_section("All calls", Some(&before.total), Some(&after.total));
    let capacities = [before, after].map(|report| report.capacity.as_ref()?.rate_per_s);
    add_row(&mut totals, "capacity", capacities, format_rate);
    let mut parts = vec![totals.render_text()];

    let methods = [before, after].map(|report| &report.measurements.methods);
    let names: std::collections::BTreeSet<_> =
        methods.iter().flat_map(|methods| methods.keys()).collect();
    if names.len() > 1 {
        parts.extend(names.iter().map(|name| {
            build_section(name, methods[0].get(*name), methods[1].get(*name)).render_text()
        }));
    }
    if before.load != after.load {
        let loads = [before, after].map(|report| escape_control_characters(&report.load));
        parts.push(format!(
            "Note: the loads differ.\n  before: {}\n  after:  {}\n",
            loads[0], loads[1]
        ));
    }
    for (side, report) in [("before", before), ("after", after)] {
        parts.extend(
            report.invalid.iter().map(|cause| {
                format!("INVALID RUN ({side}): {}\n", escape_control_characters(cause))
            }),
        );
        parts.extend(
            report
                .notes
                .iter()
                .map(|note| format!("Note ({side}): {}\n", escape_control_characters(note))),
        );
    }
    let mut limit_table = Table::new(&["Regression limit", "outcome", "measured"], &[0, 1, 2]);
    for ThresholdResult { threshold, actual, passed } in results {
        limit_table.add_row([threshold.as_str(), if *passed { "met" } else { "BREACHED" }, actual]);
    }
    parts.extend((!limit_table.is_empty()).then(|| limit_table.render_text()));
    parts.join("\n")
}

fn build_section(title: &str, before: Option<&Stats>, after: Option<&Stats>) -> Table {
    let mut table = Table::new(&[title, "before", "after", "change"], &[0]);
    let mut add_metric =
        |name: &str, get_value: &dyn Fn(&Stats) -> Option<f64>, format_value: fn(f64) -> String| {
            let values = [before.and_then(get_value), after.and_then(get_value)];
            add_row(&mut table, name, values, format_value);
        };
    add_metric("planned", &|stats| Some(stats.calls.planned as f64), |calls| {
        format_count(calls as u64)
    });
    add_metric("not ok", &|stats| Some(stats.calls.error_ratio()), format_percent);
    let get_failed_checks = |stats: &Stats| {
        let count = stats.count_failed_checks();
        (count > 0 || !stats.checks.is_empty()).then_some(count as f64)
    };
    add_metric("failed checks", &get_failed_checks, |calls| format_count(calls as u64));
    add_metric("goodput", &|stats| Some(stats.goodput_per_s), format_rate);
    // Calls that fail quickly would make the latency of all calls look better.
    for (name, quantile) in PERCENTILES.into_iter().chain([("max", 1.0)]) {
        add_metric(
            &format!("ok {name}"),
            &|stats| stats.ok_latency_ms.millis(quantile),
            format_millis,
        );
    }
    let get_first_message = |stats: &Stats| stats.stream.as_ref()?.first_message_ms.millis(0.99);
    add_metric("first message p99", &get_first_message, format_millis);
    let get_received_rate = |stats: &Stats| Some(stats.stream.as_ref()?.received_per_s);
    add_metric("messages received", &get_received_rate, format_rate);
    table
}

fn add_row(
    table: &mut Table,
    name: &str,
    values: [Option<f64>; 2],
    format_value: fn(f64) -> String,
) {
    let change = match values {
        [None, None] => return,
        [Some(before), Some(after)] => format_change(before, after).unwrap_or_default(),
        _ => String::new(),
    };
    let [before, after] = values.map(|value| value.map_or_else(|| "-".into(), format_value));
    table.add_row([name.into(), before, after, change]);
}
