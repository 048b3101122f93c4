//! Builds the charts of a report.

use super::{
    bins::{Bin, build_bins},
    chart::{Chart, Point, Scale, Series},
};
use crate::{
    format::{format_millis, format_number, format_rate},
    report::{Capacity, Distribution, Interval, Probe, Report},
};

const MAX_POINTS: usize = 300;

pub(super) fn build_charts(report: &Report) -> Vec<Chart> {
    let mut charts: Vec<Chart> = report.capacity.iter().flat_map(build_capacity_charts).collect();
    charts.extend(build_timeline_charts(report));
    charts.push(build_distribution_chart(report));
    charts
}

fn build_timeline_charts(report: &Report) -> Vec<Chart> {
    let load_s = report.measurements.load_s;
    let duration_s = report.measurements.duration_s;
    let mut timeline = report.measurements.timeline.clone();
    timeline.extend_to((load_s * 1e9) as u64);
    let bins = build_bins(&timeline.downsample(MAX_POINTS), load_s);
    let build_chart = |title, y, series| Chart {
        title,
        x: (Scale::Linear, |time| format!("{} s", format_number(time))),
        min_x_end: load_s,
        y,
        series,
    };
    let build_rate_chart =
        |title, series| build_chart(title, (Scale::Linear, format_rate as _), series);
    let build_latency_chart = |title, get_latency| {
        let series = build_latency_series(&bins, load_s, get_latency);
        build_chart(title, (Scale::Logarithmic, format_millis as _), series)
    };
    let build_series =
        |name, colour, count_calls| build_rate_series(name, colour, &bins, load_s, count_calls);

    let planned = build_series("planned", "grey", |totals| totals.calls.planned);
    let responses =
        build_rate_series("ok replies", "green", &bins, duration_s, |totals| totals.ended_ok);
    let mut errors = vec![
        build_series("unsent", "grey", |totals| totals.calls.unsent),
        build_series("refused", "orange", |totals| totals.refused),
        build_series("failed checks", "blue", |totals| totals.failed_checks),
        build_series("other failures", "red", |totals| {
            totals.calls.failed.saturating_sub(totals.refused).saturating_sub(totals.failed_checks)
        }),
    ];
    // Lines at zero would hide one another.
    errors.retain(|series| series.points.iter().flatten().any(|point| point.y > 0.0));
    let mut charts = vec![
        build_rate_chart("Rate", vec![planned, responses]),
        build_latency_chart("Latency of OK calls", Interval::compute_ok_latency),
    ];
    if !errors.is_empty() {
        charts.push(build_rate_chart("Errors", errors));
    }
    if report.total.calls.failed > 0 {
        let get_latency = |totals: &Interval| Some(totals.failed_latency_ms.clone());
        charts.push(build_latency_chart("Latency of failed calls", get_latency));
    }
    charts
}

/// The series ends at `end_s`.
fn build_rate_series(
    name: &'static str,
    colour: &'static str,
    bins: &[Bin],
    end_s: f64,
    count_calls: fn(&Interval) -> u64,
) -> Series {
    let points = bins.iter().map(|Bin { seconds, totals }| {
        let x_end = seconds.end.min(end_s);
        let covered_s = x_end - seconds.start;
        let y = count_calls(totals) as f64 / covered_s;
        // Under half of the last bin is too noisy to plot.
        let min_covered_s =
            if seconds.start > 0.0 { (seconds.end - seconds.start) / 2.0 } else { 0.0 };
        (covered_s > min_covered_s).then_some(Point { x_start: seconds.start, x_end, y })
    });
    Series { name, colour, points: points.collect() }
}

fn build_latency_series(
    bins: &[Bin],
    load_s: f64,
    get_latency: fn(&Interval) -> Option<Distribution<1>>,
) -> Vec<Series> {
    let latencies: Vec<_> = bins.iter().map(|bin| get_latency(&bin.totals)).collect();
    let build_series = |(name, colour, quantile)| {
        let points = bins.iter().zip(&latencies).map(|(Bin { seconds, .. }, latency)| {
            let y = latency.as_ref()?.millis(quantile)?;
            Some(Point {
                x_start: seconds.start,
                x_end: seconds.end.min(load_s).max(seconds.start),
                y,
            })
        });
        Series { name, colour, points: points.collect() }
    };
    [("max", "grey", 1.0), ("p99", "orange", 0.99), ("p50", "blue", 0.5)].map(build_series).into()
}

/// Plots latency against the number of nines in the percentile, which expands the tail.
fn build_distribution_chart(report: &Report) -> Chart {
    let series = |name, colour, times: &Distribution| {
        let nines = (0..=80).map(|step| f64::from(step) / 20.0);
        let points =
            nines.map(|nines| Some(Point::new(nines, times.millis(1.0 - 10f64.powf(-nines))?)));
        Series { name, colour, points: points.collect() }
    };
    let total = &report.total;
    let mut all = Vec::new();
    // The time from the send is not recorded apart for OK calls.
    if total.calls.failed > 0 {
        all.push(series("failed calls", "red", &total.failed_latency_ms));
    } else if report.open_loop {
        all.push(series("from send", "grey", &total.service_time_ms));
    }
    all.push(series("ok calls", "green", &total.ok_latency_ms));
    let percentile = |nines: f64| format!("p{}", ((1.0 - 10f64.powf(-nines)) * 1e5).round() / 1e3);
    Chart {
        title: "Latency distribution",
        x: (Scale::Integer, percentile),
        min_x_end: 0.0,
        y: (Scale::Logarithmic, format_millis),
        series: all,
    }
}

fn build_capacity_charts(capacity: &Capacity) -> [Chart; 2] {
    let series = |name, colour, value: &dyn Fn(&Probe) -> Option<f64>| {
        let points =
            capacity.probes.iter().map(|probe| Some(Point::new(probe.rate_per_s, value(probe)?)));
        Series { name, colour, points: points.collect() }
    };
    let min_x_end = capacity.probes.last().map_or(0.0, |probe| probe.rate_per_s);
    let chart =
        |title, y, series| Chart { title, x: (Scale::Linear, format_rate), min_x_end, y, series };
    [
        chart(
            "Goodput by offered rate",
            (Scale::Linear, format_rate as _),
            vec![
                series("offered", "grey", &|probe| Some(probe.rate_per_s)),
                series("goodput", "orange", &|probe| Some(probe.goodput_per_s)),
                series("within thresholds", "green", &|probe| {
                    probe.passed.then_some(probe.goodput_per_s)
                }),
            ],
        ),
        chart(
            "p99 of OK calls by offered rate",
            (Scale::Logarithmic, format_millis as _),
            vec![series("p99", "orange", &|probe| probe.ok_p99_ms)],
        ),
    ]
}
