//! Why the load tester follows a fixed schedule: a closed loop hides stalls, and a sliding-window
//! pacer creates bursts.

use std::{
    fs,
    process::Child,
    thread::sleep,
    time::{Duration, UNIX_EPOCH},
};

use anyhow::{Context, Result, ensure};
use rustix::process::{Pid, Signal, kill_process};

use crate::harness::{Bench, LoadGenerator, Table};

const RATE: u64 = 10_000;
const WINDOW: u64 = 1_000;
const SECONDS: u64 = 6;
const PAUSE_COUNT: usize = 5;
const PAUSE_DURATION: Duration = Duration::from_millis(30);
const BIN_MICROS: u64 = 10_000;
const SETTLING_MICROS: u64 = 100_000;

fn suspend_process(process: Pid, duration: Duration) -> Result<()> {
    kill_process(process, Signal::STOP)?;
    sleep(duration);
    Ok(kill_process(process, Signal::CONT)?)
}

pub(super) fn measure_stall(bench: &Bench) -> Result<()> {
    let server = bench.serve("raincheck-lab")?;
    let start = |load: &str| {
        let flags = format!("{load} --duration 30s");
        LoadGenerator::start(bench, &server.address, "Work", r#"{"blockMicros": 5000}"#, &flags)
    };
    let loads = [
        ("Closed, 1 caller", start("--concurrency 1")?),
        ("Open, 200 a second", start("--rate 200")?),
    ];
    sleep(Duration::from_secs(10));
    let pid = Pid::from_raw(server.process.read_status_field("Pid")? as i32)
        .context("the server's PID is invalid")?;
    suspend_process(pid, Duration::from_secs(2))?;

    let table = Table::new(
        "Both loads at once for 30 s, on a server that takes 5 ms a call and freezes once for 2 s",
        &["Load", "Calls", "Failed", "p50, ms", "p99, ms", "Slowest, ms"],
    );
    for (name, generator) in loads {
        let total = generator.finish()?.total;
        let [p50, p99, slowest] = [0.5, 0.99, 1.0].map(|quantile| {
            format!("{:.1}", total.latency_ms.millis(quantile).unwrap_or(f64::NAN))
        });
        table.print_row(&[
            name.into(),
            total.calls.planned.to_string(),
            total.calls.failed.to_string(),
            p50,
            p99,
            slowest,
        ]);
    }
    Ok(())
}

pub(super) fn measure_evenness(bench: &Bench) -> Result<()> {
    let table = Table::new(
        "Arrivals in each 10 ms at 10,000 calls a second, leaving out five pauses of 30 ms and the 100 ms after each",
        &[
            "Pacer",
            "Fewest",
            "1st percentile",
            "99th",
            "Most",
            "Within 20% of 100",
            "Calls of 60,000",
        ],
    );
    for is_raincheck in [true, false] {
        let log = bench.temporary_directory().join("arrivals");
        let mut arrival_logger = bench.command_on_server_core(bench.binary_path("pacing-peer"));
        let address = crate::harness::find_free_address()?;
        let _server = crate::harness::Process::serve(
            arrival_logger.arg("count").arg(&log).args(["--listen", &address]),
            &address,
        )?;
        let pauses = if is_raincheck {
            let flags = format!("--rate {RATE} --duration {SECONDS}s");
            pause_repeatedly(
                &mut LoadGenerator::start(bench, &address, "Echo", "{}", &flags)?.child,
            )?
        } else {
            let mut sliding_window_pacer =
                bench.command_on_load_core(bench.binary_path("pacing-peer"));
            sliding_window_pacer
                .args(["slide", &address])
                .args([RATE, WINDOW, SECONDS].map(|number| number.to_string()));
            pause_repeatedly(&mut sliding_window_pacer.spawn()?)?
        };
        sleep(Duration::from_millis(100));
        let arrivals: Vec<u64> =
            fs::read_to_string(&log)?.lines().map(str::parse).collect::<Result<_, _>>()?;
        let mut bins = count_settled_bins(&arrivals, &pauses);
        ensure!(!bins.is_empty(), "no calls arrived");
        bins.sort_unstable();
        let even_count = bins.iter().filter(|calls| (80..=120).contains(*calls)).count();
        let [min, low, high, max] =
            [0, 1, 99, 100].map(|percent| bins[(bins.len() - 1) * percent / 100].to_string());
        let name = if is_raincheck {
            "`raincheck-load`".into()
        } else {
            format!("Sliding window of {WINDOW} sends")
        };
        let even_percent = format!("{:.1}%", 100.0 * even_count as f64 / bins.len() as f64);
        table.print_row(&[name, min, low, high, max, even_percent, arrivals.len().to_string()]);
    }
    Ok(())
}

/// Suspends `generator` repeatedly, then waits for it to exit. Returns the start and end of each
/// pause in Unix microseconds, like the arrival log.
fn pause_repeatedly(generator: &mut Child) -> Result<Vec<(u64, u64)>> {
    let now = || UNIX_EPOCH.elapsed().unwrap_or_default().as_micros() as u64;
    let mut pauses = Vec::new();
    for _ in 0..PAUSE_COUNT {
        sleep(Duration::from_millis(485));
        let started_at = now();
        suspend_process(Pid::from_child(generator), PAUSE_DURATION)?;
        pauses.push((started_at, now()));
    }
    generator.wait()?;
    Ok(pauses)
}

/// Counts the arrivals in each complete bin from the first pause on, skipping bins that overlap a
/// pause or its settling time.
fn count_settled_bins(arrivals: &[u64], pauses: &[(u64, u64)]) -> Vec<usize> {
    let count_before = |time: u64| arrivals.partition_point(|arrival| *arrival < time);
    let is_settled = |start: &u64| {
        pauses.iter().all(|(started_at, ended_at)| {
            start + BIN_MICROS <= *started_at || *start >= ended_at + SETTLING_MICROS
        })
    };
    let end = arrivals.last().map_or(0, |last| last - BIN_MICROS);
    let starts = (pauses[0].0..end).step_by(BIN_MICROS as usize).filter(is_settled);
    starts.map(|start| count_before(start + BIN_MICROS) - count_before(start)).collect()
}
