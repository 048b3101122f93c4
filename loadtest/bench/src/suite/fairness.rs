//! What a light caller gets from a server that a heavy caller overloads, with default settings.

use std::{fs, thread::sleep, time::Duration};

use anyhow::{Result, ensure};
use raincheck_loadtest::report::Report;

use crate::harness::{Bench, LoadGenerator, Table, report};

/// The light caller starts after this long, when the overload is established.
const HEAD_START: Duration = Duration::from_secs(1);
const LIGHT_DURATION: Duration = Duration::from_secs(3);

/// A method, its request, and the flags of `raincheck-load`.
type Caller = [&'static str; 3];

struct Scenario {
    description: &'static str,
    heavy: Caller,
    light: Caller,
    /// Both callers are one principal at one address. Otherwise metadata names each.
    shares_token: bool,
}

const SCENARIOS: [Scenario; 4] = [
    Scenario {
        description: "20 calls a second beside a caller with no deadline at 2× a back end's capacity",
        heavy: ["Work", r#"{"backend_micros": 1000}"#, "--rate 2000 --timeout 0"],
        light: ["Work", r#"{"backend_micros": 1000}"#, "--rate 20 --timeout 500ms"],
        shares_token: false,
    },
    Scenario {
        description: "20 Echos a second beside 5 ms of CPU a call at 3×, with one token and address",
        heavy: ["Work", r#"{"cpu_micros": 5000}"#, "--rate 600 --timeout 5s"],
        light: ["Echo", "{}", "--rate 20 --timeout 100ms"],
        shares_token: true,
    },
    Scenario {
        description: "20 calls a second that also block for 20 ms, beside 2× a back end's capacity",
        heavy: ["Work", r#"{"backend_micros": 2000}"#, "--rate 1000 --timeout 200ms"],
        light: [
            "Work",
            r#"{"backend_micros": 2000, "block_micros": 20000}"#,
            "--rate 20 --timeout 200ms",
        ],
        shares_token: false,
    },
    Scenario {
        description: "200 calls a second of 200 µs of CPU beside a caller at 5×",
        heavy: ["Work", r#"{"cpu_micros": 200}"#, "--rate 25000 --timeout 100ms"],
        light: ["Work", r#"{"cpu_micros": 200}"#, "--rate 200 --timeout 100ms"],
        shares_token: false,
    },
];

pub(super) fn measure_light_callers(bench: &Bench) -> Result<()> {
    let table = Table::new(
        "The light caller's calls, in its worst round",
        &["Load", "Served, %", "p99, ms"],
    );
    for scenario in &SCENARIOS {
        let (mut served_percent, mut p99_millis) = (100.0_f64, 0.0_f64);
        for _ in 0..bench.rounds {
            let total = run_scenario(bench, scenario)?.total.clone();
            served_percent = served_percent.min(100.0 * (1.0 - total.calls.error_ratio()));
            p99_millis = p99_millis.max(report::get_p99_millis(&total.latency_ms));
        }
        table.print_row(&[
            scenario.description.into(),
            format!("{served_percent:.1}"),
            format!("{p99_millis:.1}"),
        ]);
    }
    Ok(())
}

/// Returns the light caller's report.
fn run_scenario(bench: &Bench, scenario: &Scenario) -> Result<Report> {
    let token_path = bench.temporary_directory().join("token");
    fs::write(&token_path, format!("{:032x}", fastrand::u128(..)))?;
    let token_flag = format!("--token-file {}", token_path.display());
    let server_flag = if scenario.shares_token { &token_flag } else { "--caller-metadata caller" };
    let server = bench.serve(&format!("raincheck-lab {server_flag}"))?;
    let start_caller = |name: &str, [method, data, flags]: Caller, duration: Duration| {
        let name_flag = format!("--header caller:{name}");
        let identity = if scenario.shares_token { &token_flag } else { &name_flag };
        let flags = format!(
            "{flags} {identity} --arrivals poisson --connections 4 --duration {}ms",
            duration.as_millis()
        );
        LoadGenerator::start(bench, &server.address, method, data, &flags)
    };
    let mut heavy = start_caller("heavy", scenario.heavy, HEAD_START + 2 * LIGHT_DURATION)?;
    sleep(HEAD_START);
    let report = start_caller("light", scenario.light, LIGHT_DURATION)?.finish()?;
    ensure!(heavy.child.try_wait()?.is_none(), "the heavy caller exited before the light one");
    ensure!(!report.total.statuses.contains_key("UNAUTHENTICATED"), "the token was not accepted");
    Ok(report)
}
