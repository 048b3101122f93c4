//! The Prometheus text format. Names match those that Prometheus gives the same metrics over OTLP.

use std::fmt::{self, Write};

use opentelemetry::KeyValue;

use crate::telemetry::{MetricFamily, MetricKind, MetricValue};

pub(super) const CONTENT_TYPE: &str = "text/plain; version=0.0.4; charset=utf-8";

pub(super) fn format_families(families: &[MetricFamily]) -> String {
    let mut text = String::new();
    families
        .iter()
        .try_for_each(|family| write_family(&mut text, family))
        .expect("writing to a String cannot fail");
    text
}

fn write_family(text: &mut String, family: &MetricFamily) -> fmt::Result {
    let unit = match family.unit {
        "s" => "_seconds",
        "By" => "_bytes",
        _ => "",
    };
    let (kind, total) = match family.kind {
        MetricKind::Counter => ("counter", "_total"),
        MetricKind::Gauge => ("gauge", ""),
        MetricKind::Histogram => ("histogram", ""),
    };
    let name = format!("{}{unit}{total}", to_identifier(family.name));
    writeln!(text, "# HELP {name} {}\n# TYPE {name} {kind}", escape_text(family.help))?;
    for (labels, value) in &family.samples {
        let counts = match value {
            MetricValue::Number(number) => {
                writeln!(text, "{name}{} {number}", format_labels(labels, None))?;
                continue;
            }
            MetricValue::Histogram(counts) => counts,
        };
        let bounds = counts.bounds.iter().map(f64::to_string).chain(["+Inf".into()]);
        let mut cumulative_count = 0;
        for (bound, count) in bounds.zip(&counts.buckets) {
            cumulative_count += count;
            writeln!(
                text,
                "{name}_bucket{} {cumulative_count}",
                format_labels(labels, Some(KeyValue::new("le", bound)))
            )?;
        }
        let labels = format_labels(labels, None);
        writeln!(
            text,
            "{name}_sum{labels} {}\n{name}_count{labels} {cumulative_count}",
            counts.sum
        )?;
    }
    Ok(())
}

fn format_labels(labels: &[KeyValue], last: Option<KeyValue>) -> String {
    let pair = |KeyValue { key, value, .. }: &KeyValue| {
        format!(
            "{}=\"{}\"",
            to_identifier(key.as_str()),
            escape_text(&value.as_str()).replace('"', "\\\"")
        )
    };
    let pairs: Vec<_> = labels.iter().chain(&last).map(pair).collect();
    if pairs.is_empty() { String::new() } else { format!("{{{}}}", pairs.join(",")) }
}

fn to_identifier(name: &str) -> String {
    name.replace(|character: char| !character.is_ascii_alphanumeric(), "_")
}

fn escape_text(text: &str) -> String {
    text.replace('\\', "\\\\").replace('\n', "\\n")
}
