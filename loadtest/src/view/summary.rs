//! The report as plain text.

use raincheck_wire::text::escape_control_characters;

use super::tables;
use crate::{
    format::{format_optional_millis, format_percent, format_rate},
    report::{Probe, Report},
};

pub(crate) fn render(report: &Report) -> String {
    let mut lines: Vec<String> =
        report.name.iter().map(|name| escape_control_characters(name)).collect();
    let fields = tables::summary_fields(report);
    lines.extend(
        fields
            .iter()
            .map(|(label, value)| format!("{label:<10} {}", escape_control_characters(value))),
    );
    for (_, table) in tables::build_tables(report) {
        lines.push(format!("\n{}", table.render_text().trim_end()));
    }
    lines.extend(
        report.notes.iter().map(|note| format!("\nNote: {}", escape_control_characters(note))),
    );
    lines.extend(
        report
            .invalid
            .iter()
            .map(|cause| format!("\nINVALID RUN: {}", escape_control_characters(cause))),
    );
    lines.join("\n") + "\n"
}

/// Renders one probe of a capacity search as a line.
pub(crate) fn render_probe(probe: &Probe) -> String {
    format!(
        "offered {}: goodput {}, p99 {}, not ok {}: {}",
        format_rate(probe.rate_per_s),
        format_rate(probe.goodput_per_s),
        format_optional_millis(probe.p99_ms),
        format_percent(probe.calls.error_ratio()),
        tables::describe_probe_outcome(probe),
    )
}
