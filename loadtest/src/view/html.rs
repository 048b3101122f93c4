//! Renders the report as one HTML page, without scripts or external resources.

use std::time::{Duration, UNIX_EPOCH};

use maud::{DOCTYPE, Html, html};
use raincheck_wire::text::escape_control_characters;

use super::{charts::build_charts, tables};
use crate::report::Report;

// XSS-SAFETY: The style sheet is a constant.
const STYLE_SHEET: Html = Html::from_already_escaped_const(include_str!("report.css"));

const CONTENT_SECURITY_POLICY: &str = "default-src 'none'; style-src 'unsafe-inline'";

/// `maud` escapes markup but not control characters, so text from `report` is also passed through
/// [`escape_control_characters`].
pub(crate) fn render(report: &Report) -> String {
    let title = escape_control_characters(report.get_title());
    let started_at = UNIX_EPOCH + Duration::from_millis(report.started_unix_ms);
    let page = html! {
        (DOCTYPE)
        html lang="en" {
            meta charset="utf-8";
            meta name="viewport" content="width=device-width, initial-scale=1";
            meta http-equiv="Content-Security-Policy" content=(CONTENT_SECURITY_POLICY);
            style { (STYLE_SHEET) }
            title { (title) " · load test" }
            main {
                h1 { (title) }
                @for cause in &report.invalid {
                    p.banner.red { b { "Invalid run." } " " (escape_control_characters(cause)) }
                }
                @for result in report.thresholds.iter().filter(|result| !result.passed) {
                    p.banner.red {
                        b { "Breached “" (escape_control_characters(&result.threshold)) "”:" }
                        " " (escape_control_characters(&result.actual))
                    }
                }
                @for warning in &report.notes {
                    p.banner.orange { (escape_control_characters(warning)) }
                }
                dl {
                    dt { "Started" }
                    dd { (humantime::format_rfc3339_seconds(started_at)) }
                    @for (label, value) in tables::summary_fields(report) {
                        dt { (label) }
                        dd { (escape_control_characters(&value)) }
                    }
                }
                div.charts {
                    @for chart in build_charts(report) { (chart.render_html()) }
                }
                @for (heading, table) in tables::build_tables(report) {
                    h2 { (heading) }
                    (table.render_html())
                }
            }
        }
    };
    page.into_string() + "\n"
}
