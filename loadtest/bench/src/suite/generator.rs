//! The load tester's own CPU and memory cost, and its scheduling accuracy.

use std::{fs, process::Command, thread::sleep, time::Duration};

use anyhow::{Context, Result, ensure};

use super::echo;
use crate::harness::{Bench, LoadGenerator, Table, h2load::Load, run_for_output};

const ECHO: &str = "raincheck.lab.v1.LabService/Echo";
const CLOSED_LOOP_FLAGS: &str = "--connections 8 --concurrency 512";
/// The fastest configuration, so that the generator saturates before the server.
const FASTEST_SERVER: &str = "raincheck-lab --inline-echo";
const CALL_COUNT: u64 = 1_000_000;
const K6_CALL_COUNT: u64 = 40_000;

/// The same check in CEL and for k6.
const CHECK_FLAG: &str = "--check=response.body==request.body";
const K6_CHECK: &str = "check(response, { echo: (it) => it.message.body === request.body })";

enum Generator {
    /// With the request data and further flags.
    Raincheck(String, &'static str),
    H2load,
    /// With a JavaScript expression that is true for a correct `response`.
    K6(&'static str),
}

/// A 64-byte request that is distinct for each `number`.
fn fixed_request(number: u32) -> String {
    format!(r#"{{"body":"{number:084}AA=="}}"#)
}

pub(super) fn measure_cpu(bench: &Bench) -> Result<()> {
    let server = bench.serve("raincheck-lab")?;
    let list = format!("[{}]", (0..1000).map(fixed_request).collect::<Vec<_>>().join(","));
    let templated =
        |template: &str| Generator::Raincheck(format!(r#"{{"body":"{template}"}}"#), "");
    let cases = [
        ("`raincheck-load`, one fixed request", Generator::Raincheck(fixed_request(0), "")),
        ("with a check on one field", Generator::Raincheck(fixed_request(0), CHECK_FLAG)),
        ("1,000 fixed requests", Generator::Raincheck(list, "")),
        ("`{{randomBytes 64}}`", templated("{{randomBytes 64}}")),
        (
            "`{{uuid}}`, `{{zipf}}` and `{{randomString}}`",
            templated("{{uuid}}{{zipf 1000000 1.1}}{{randomString 26}}"),
        ),
        ("h2load", Generator::H2load),
        ("k6", Generator::K6("true")),
        ("k6 with the same check", Generator::K6(K6_CHECK)),
    ];
    let costs = bench.measure_medians(&cases, |(_, generator)| {
        let before = children_cpu_seconds()?;
        let calls = match generator {
            Generator::Raincheck(data, flags) => {
                let flags = format!("{CLOSED_LOOP_FLAGS} --total {CALL_COUNT} {flags}");
                let calls = LoadGenerator::start(bench, &server.address, "Echo", data, &flags)?
                    .finish()?
                    .total
                    .calls;
                ensure!(calls.ok == CALL_COUNT, "calls failed: {calls:?}");
                CALL_COUNT
            }
            Generator::K6(check) => run_for_output(&mut k6_command(bench, &server.address, check)?)
                .map(|_| K6_CALL_COUNT)?,
            Generator::H2load => {
                let call = echo::new_call(64);
                let load = Load { calls: CALL_COUNT, ..echo::SATURATING_LOAD };
                call.run(bench, &server.address, load, CALL_COUNT * call.body.len() as u64)?;
                CALL_COUNT
            }
        };
        Ok((children_cpu_seconds()? - before) * 1e6 / calls as f64)
    })?;
    let table = Table::new(
        "64-byte Echo, closed loop: 8 connections × 64 callers, or for k6 64 callers with a connection each",
        &["Generator", "µs of its CPU a call", "× the first row"],
    );
    for ((name, _), cost) in cases.iter().zip(costs) {
        table.print_row(&[
            name.to_string(),
            format!("{cost:.2}"),
            format!("{:.2}", cost / costs[0]),
        ]);
    }
    Ok(())
}

fn k6_command(bench: &Bench, address: &str, check: &str) -> Result<Command> {
    let script = format!(
        "import {{ check }} from 'k6';
        import execution from 'k6/execution';
        import grpc from 'k6/net/grpc';
        export const options = {{ vus: 64, iterations: {K6_CALL_COUNT} }};
        const client = new grpc.Client(), request = {};
        export default function () {{
          if (__ITER === 0) client.connect('{address}', {{ plaintext: true, reflect: true }});
          const response = client.invoke('{ECHO}', request);
          if (response.status !== grpc.StatusOK || !{check}) execution.test.abort();
        }}",
        fixed_request(0)
    );
    let path = bench.temporary_directory().join("echo.js");
    fs::write(&path, script)?;
    let mut command = bench.command_on_load_core("k6");
    command.args(["run", "--quiet", "--no-usage-report", "--address", ""]).arg(path);
    Ok(command)
}

/// The user and system CPU time of all child processes that have exited.
fn children_cpu_seconds() -> Result<f64> {
    let stat = fs::read_to_string("/proc/self/stat")?;
    let fields =
        stat.rsplit_once(") ").context("/proc/self/stat has no command name")?.1.split(' ');
    let ticks: u64 = fields.skip(13).take(2).map(str::parse::<u64>).sum::<Result<_, _>>()?;
    Ok(ticks as f64 / rustix::param::clock_ticks_per_second() as f64)
}

pub(super) fn measure_open_loop(bench: &Bench) -> Result<()> {
    let server = bench.serve(FASTEST_SERVER)?;
    let table = Table::new(
        "64-byte Echo, open loop on 8 connections for 5 s",
        &[
            "Offered a second",
            "OK a second",
            "Unsent",
            "Median lag, µs",
            "p99 lag, µs",
            "Median latency, µs",
            "Valid",
        ],
    );
    for rate in [10_000, 50_000, 150_000, 250_000] {
        let flags = format!("--rate {rate} --connections 8 --duration 5s --warmup 500ms");
        let report =
            LoadGenerator::start(bench, &server.address, "Echo", &fixed_request(0), &flags)?
                .finish()?;
        let micros = |millis: Option<f64>| format!("{:.0}", millis.unwrap_or(f64::NAN) * 1e3);
        let lag = &report.measurements.generator.send_lag_ms;
        table.print_row(&[
            rate.to_string(),
            format!("{:.0}", report.total.goodput_per_s),
            report.total.calls.unsent.to_string(),
            micros(lag.millis(0.5)),
            micros(lag.millis(0.99)),
            micros(report.total.latency_ms.millis(0.5)),
            if report.invalid.is_empty() { "yes" } else { "no" }.into(),
        ]);
    }
    Ok(())
}

pub(super) fn measure_memory(bench: &Bench) -> Result<()> {
    let server = bench.serve(FASTEST_SERVER)?;
    let table =
        Table::new("The load tester's memory, closed loop", &["Calls", "Peak resident MiB"]);
    for calls in [1_000_000, 20_000_000] {
        let flags = format!("{CLOSED_LOOP_FLAGS} --total {calls}");
        let generator =
            LoadGenerator::start(bench, &server.address, "Echo", &fixed_request(0), &flags)?;
        // `VmHWM` disappears when the process exits.
        let peak_kib = || -> Option<f64> {
            let status =
                fs::read_to_string(format!("/proc/{}/status", generator.child.id())).ok()?;
            status.split_once("VmHWM:")?.1.split_whitespace().next()?.parse().ok()
        };
        let mut peak = 0.0;
        while let Some(kib) = peak_kib() {
            peak = kib;
            sleep(Duration::from_millis(5));
        }
        ensure!(generator.finish()?.total.calls.ok == calls, "calls failed");
        table.print_row(&[calls.to_string(), format!("{:.1}", peak / 1024.0)]);
    }
    Ok(())
}
