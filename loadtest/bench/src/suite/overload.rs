//! Goodput under overload, with default settings.

use std::{thread::sleep, time::Duration};

use anyhow::{Context, Result, ensure};

use crate::harness::{
    Bench, LoadGenerator, Table,
    chart::Chart,
    raw_generator::{LoadModel, RawGenerator},
    report::{compute_goodput, compute_percent_ok, get_p99_millis},
};

const LAB: &str = "raincheck-lab";
const WORK: &str = r#"{"cpu_micros": 200}"#;

/// Calls per second of [`WORK`] that one core could serve with no overhead.
const CAPACITY_PER_SECOND: f64 = 5000.0;
pub(super) const FLAGS: &str = "--timeout 100ms --arrivals poisson --connections 4";

pub(super) fn measure_goodput(bench: &Bench) -> Result<()> {
    let servers = [
        ("Raincheck", LAB),
        ("tonic, spawn_blocking and load shedding", "tonic-stock --spawn-blocking --shed-above 16"),
        ("tonic", "tonic-stock"),
    ];
    let load_factors = [0.5, 0.85, 1.2, 2.0, 5.0, 10.0];
    let closed_loop = "--concurrency 64 --connections 4 --duration 2s";
    let report =
        LoadGenerator::run(bench, &bench.serve("tonic-stock")?, "Work", WORK, closed_loop)?;
    let tonic_capacity = compute_goodput(&report, 0.2..1.8);
    let table = Table::new(
        &format!(
            "200 µs of CPU a call, 100 ms deadline, 4 s of Poisson arrivals. In a closed loop tonic \
             serves {tonic_capacity:.0} calls a second"
        ),
        &[
            "Server",
            "Load",
            "Goodput, % of capacity",
            "% of tonic's closed loop",
            "Refused",
            "Timed out",
            "Other failures",
            "p99 of OK, ms",
            "Peak MiB",
        ],
    );
    let mut lines = Vec::new();
    for (name, command_line) in servers {
        let mut percents = Vec::new();
        for load in load_factors {
            let server = bench.serve(command_line)?;
            let flags = format!("{FLAGS} --rate {} --duration 4s", load * CAPACITY_PER_SECOND);
            let report = LoadGenerator::run(bench, &server, "Work", WORK, &flags)?;
            let goodput = report.total.calls.ok as f64 / 4.0;
            percents.push(100.0 * goodput / CAPACITY_PER_SECOND);
            let count = |status| report.total.statuses.get(status).copied().unwrap_or(0);
            let refused = report.total.attempts.refused + count("RESOURCE_EXHAUSTED");
            table.print_row(&[
                name.into(),
                format!("{load}×"),
                format!("{:.1}", percents[percents.len() - 1]),
                format!("{:.1}", 100.0 * goodput / tonic_capacity),
                refused.to_string(),
                count("DEADLINE_EXCEEDED").to_string(),
                (report.total.calls.failed - refused - count("DEADLINE_EXCEEDED")).to_string(),
                format!("{:.1}", get_p99_millis(&report.total.ok_latency_ms)),
                format!("{:.0}", server.process.read_status_field("VmHWM")? / 1024.0),
            ]);
        }
        lines.push((name, percents));
    }
    let title = "Calls answered in time: 200 µs of CPU a call, 100 ms deadline, one core";
    Chart {
        title,
        x_label: "Load ÷ capacity",
        y_label: "Goodput, % of capacity",
        is_y_logarithmic: false,
        x_values: &load_factors,
        lines,
    }
    .draw(bench, "goodput")
}

pub(super) fn measure_scenarios(bench: &Bench) -> Result<()> {
    let table = Table::new("Raincheck with default settings", &["Load", "Result"]);
    let print_result = |load: &str, result: String| table.print_row(&[load.into(), result]);
    let run_work = |data: &str, flags: &str| {
        LoadGenerator::run(bench, &bench.serve(LAB)?, "Work", data, flags)
    };

    let retries = "--retries 3 --retry-on UNAVAILABLE,DEADLINE_EXCEEDED --ignore-pushback";
    let spike = run_work(WORK, &format!("{FLAGS} --stages 3750:1s,15000:2s,3750:1s {retries}"))?;
    print_result(
        "A 2 s spike at 3× over a base of 75%, from callers that retry at once",
        format!("{:.1}% of the next second's calls served", compute_percent_ok(&spike, 3.0..4.0)),
    );

    let backend = run_work(
        r#"{"backend_micros": 500}"#,
        "--timeout 200ms --arrivals poisson --rate 4000 --duration 4s",
    )?;
    let percent = |seconds| 100.0 * compute_goodput(&backend, seconds) / 2000.0;
    print_result(
        "A back end of 500 µs a call at 2×, 200 ms deadline",
        format!(
            "{:.1}% of its capacity in the first 2 s, {:.1}% after",
            percent(0.0..2.0),
            percent(2.0..4.0)
        ),
    );

    let server = bench.serve(LAB)?;
    let flags = "--timeout 1s --arrivals poisson --rate 5000 --duration 4s";
    let blocking = LoadGenerator::run(bench, &server, "Work", r#"{"block_micros": 10000}"#, flags)?;
    print_result(
        "10 ms of blocking a call at 5,000 a second, 1 s deadline",
        format!(
            "{:.1}% served from the start, p99 {:.0} ms, on {} threads",
            compute_percent_ok(&blocking, 0.0..4.0),
            get_p99_millis(&blocking.total.latency_ms),
            server.process.read_status_field("Threads")?
        ),
    );

    let [latency_millis] = bench.measure_medians(&[LAB], |lab| measure_takeover(bench, lab))?;
    print_result(
        "A handler blocks its I/O thread for 200 ms, beside 2,000 Echos a second",
        format!("The slowest Echo takes {latency_millis:.1} ms"),
    );

    for (load, data, flags) in [
        (
            "One burst of 1,000 calls of 1 ms, 10 s deadline",
            r#"{"cpu_micros": 1000}"#,
            "--timeout 10s --concurrency 1000 --total 1000",
        ),
        (
            "One burst of 3,000 calls to a back end of 1 ms a call, no deadline",
            r#"{"backend_micros": 1000}"#,
            "--timeout 0 --concurrency 3000 --total 3000",
        ),
    ] {
        print_result(load, format!("{} failed", run_work(data, flags)?.total.calls.failed));
    }
    Ok(())
}

/// Returns the highest latency in milliseconds. A method's first call runs on an I/O thread.
fn measure_takeover(bench: &Bench, command_line: &str) -> Result<f64> {
    let server = bench.serve(command_line)?;
    let flags = "--rate 2000 --duration 500ms --timeout 1s";
    let echos = LoadGenerator::start(bench, &server.address, "Echo", "{}", flags)?;
    sleep(Duration::from_millis(150));
    let flags = "--concurrency 1 --total 1";
    LoadGenerator::run(bench, &server, "Work", r#"{"block_micros": 200000}"#, flags)?;
    let total = echos.finish()?.total;
    ensure!(total.calls.ok == total.calls.planned, "{} Echos failed", total.calls.failed);
    total.latency_ms.millis(1.0).context("the report has no latencies")
}

pub(super) fn measure_tiny_calls(bench: &Bench) -> Result<()> {
    let load_factors = [1.1, 2.0, 5.0, 10.0];
    let table = Table::new(
        "Echo past capacity, 100 ms deadline: goodput in % of each server's own capacity, and in \
         brackets the % of calls that were sent",
        &["Connections", "Server", "Capacity, calls a second", "1.1×", "2×", "5×", "10×"],
    );
    for connections in [1, 4, 50] {
        for command_line in bench.select_servers(&[LAB, "tonic-tuned"])? {
            let count_outcomes = |load, counted_seconds| {
                let server = bench.serve(command_line)?;
                bench.run_on_load_core(|| {
                    RawGenerator::connect(&server.address, connections, Duration::from_millis(100))?
                        .count_outcomes(load, counted_seconds)
                })
            };
            let closed_loop = LoadModel::StreamsPerConnection(500 / connections);
            let [capacity] = bench.measure_medians(&[closed_loop], |load| {
                Ok(count_outcomes(*load, 0.2..0.7)?.compute_goodput())
            })?;
            ensure!(capacity > 0.0, "{command_line} served no call in time in a closed loop");
            let counted_seconds = 1.0..1.0 + bench.measurement_duration.as_secs_f64();
            let tallies = bench.measure_medians_by(
                &load_factors,
                |factor| {
                    count_outcomes(
                        LoadModel::RatePerSecond(factor * capacity),
                        counted_seconds.clone(),
                    )
                },
                |tally| tally.compute_goodput(),
            )?;
            let cells = tallies.map(|tally| {
                let sent_percent = 100 * tally.sent_count / tally.scheduled_count.max(1);
                format!("{:.0} ({sent_percent})", 100.0 * tally.compute_goodput() / capacity)
            });
            let names =
                [connections.to_string(), format!("`{command_line}`"), format!("{capacity:.0}")];
            table.print_row(&[&names[..], &cells].concat());
        }
    }
    Ok(())
}
