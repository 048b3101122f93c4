//! The lines in the HTML report's charts.

use std::time::Duration;

use crate::support::{
    TestDirectory,
    mock::{self, Call, Limits},
};

/// Returns the y coordinates of each separate line of the series with `colour` in a chart.
fn list_lines(page: &str, title: &str, colour: &str) -> Vec<Vec<f64>> {
    let slice = |text: &'_ str, start: &str, end: &str| {
        text.split_once(start).unwrap().1.split_once(end).unwrap().0.to_owned()
    };
    let chart = slice(page, &format!("aria-label=\"{title}\""), "</svg>");
    let series = slice(&chart, &format!("<g class=\"{colour}"), "</g>");
    let parse_line = |line: &str| {
        let points = line.split_once('"').unwrap().0.split_whitespace();
        points.map(|point| point.split_once(',').unwrap().1.parse().unwrap()).collect()
    };
    series.split("<polyline points=\"").skip(1).map(parse_line).collect()
}

#[test]
fn latency_chart_has_gap_where_every_call_failed() {
    let (server, _) = mock::start(Limits::default(), async |call: Call| match call.index {
        80..160 => call.respond_with_headers(200, &[("grpc-status", "13")]),
        _ => {
            tokio::time::sleep(Duration::from_millis(20)).await;
            call.respond_ok();
        }
    });
    let directory = TestDirectory::new();
    let flags = "--call test.Shapes/Unary -r 200 -z 1200ms --html report.html";
    let report = directory.run_load(&server, flags, 0);
    let intervals = &report.measurements.timeline.intervals;
    assert!(intervals.iter().all(|each| each.failed_latency_ms.count() == each.calls.failed));
    let page = directory.read("report.html");
    assert_eq!(list_lines(&page, "Latency of OK calls", "blue").len(), 2);
    assert_eq!(list_lines(&page, "Latency of failed calls", "blue").len(), 1);
}

#[test]
fn low_rate_is_level_line() {
    let (server, _) = mock::start(Limits::default(), async |call: Call| call.respond_ok());
    let directory = TestDirectory::new();
    directory.run_load(&server, "--call test.Shapes/Unary -r 5 -z 2s --html report.html", 0);
    let lines = list_lines(&directory.read("report.html"), "Rate", "grey");
    assert!(lines.len() == 1 && lines[0].iter().all(|y| *y == lines[0][0]), "{lines:?}");
}
