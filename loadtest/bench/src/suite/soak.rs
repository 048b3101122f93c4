//! Twenty minutes of mixed load, cancellations and faults, followed by a check for leaks.

use std::{
    process::Command,
    thread::sleep,
    time::{Duration, Instant},
};

use anyhow::{Result, ensure};
use rustix::process::{Pid, Signal, kill_process};
use serde_json::Value;
use tempfile::TempDir;

use crate::harness::{Bench, LoadGenerator, Server, Table, find_free_address, run_for_output};

const MINUTES: usize = 20;
const ROUND_DURATION: Duration = Duration::from_secs(10);

/// The allowed ratio of the last five minutes' peak memory to the earlier peak. Minimums are not
/// compared, because they only show when the allocator returned memory.
const MAX_GROWTH: f64 = 1.1;

const GAUGES: [&str; 5] = ["connections", "queued", "in_flight", "long_lived", "buffered_bytes"];

/// Each load is a method, a request and `raincheck-load` flags.
const LAB_LOADS: &[[&str; 3]] = &[
    ["Echo", r#"{"body": "{{randomBytes 64}}"}"#, "--rate 2000 --connections 20"],
    ["Echo", r#"{"body": "{{randomString 300000}}"}"#, "--rate 10 --compression zstd"],
    ["Work", r#"{"hold_micros": {{randomInt 0 200000}}}"#, "--rate 1000 --timeout 100ms"],
    [
        "Work",
        r#"{"block_micros": 5000, "backend_micros": 2000}"#,
        "--rate 400 --arrivals burst:800 --timeout 200ms",
    ],
    ["Postpone", r#"{"name": "a", "holds": 2}"#, "--rate 50 --timeout 50ms"],
    ["Release", r#"{"name": "a", "ending": {{randomInt 0 3}}}"#, "--rate 400"],
];

const STORE_LOADS: &[[&str; 3]] = &[
    [
        "Put",
        r#"{"key": "k/{{zipf 5000}}", "value": "{{randomBytes 500}}", "ttl_millis": {{randomInt 0 5000}}}"#,
        "--rate 1000 -H idempotency-key:{{uuid}}",
    ],
    ["Increment", r#"{"key": "n/{{zipf 100}}", "delta": 1}"#, "--rate 300 --timeout 2ms"],
    ["List", r#"{"prefix": "k/{{randomInt 0 10}}"}"#, "--rate 50"],
    ["Wait", r#"{"key": "{{uuid}}"}"#, "--rate 500 --timeout 3s"],
    ["Export", "{}", "--rate 2 --stream-call-count 1"],
];

struct SoakTarget {
    name: &'static str,
    service: &'static str,
    loads: &'static [[&'static str; 3]],
    server: Server,
    admin_address: String,
    /// Resident MiB after each round.
    resident_mib: Vec<f64>,
}

pub(super) fn run_soak(bench: &Bench) -> Result<()> {
    let directory = TempDir::new_in(bench.temporary_directory())?;
    let storage = format!("--data-dir={} --idempotency-retention=30s", directory.path().display());
    let mut targets = [
        SoakTarget::start(bench, "raincheck-lab", "", "raincheck.lab.v1.LabService", LAB_LOADS)?,
        SoakTarget::start(
            bench,
            "raincheck-store",
            &storage,
            "raincheck.store.v1.StoreService",
            STORE_LOADS,
        )?,
    ];
    let end = Instant::now() + Duration::from_secs(60 * MINUTES as u64);
    while Instant::now() < end {
        run_round(bench, &targets)?;
        for target in &mut targets {
            target.resident_mib.push(target.server.process.read_status_field("VmRSS")? / 1024.0);
        }
    }
    // The lab retains named holds until `Release` is called.
    targets[0].start_load(bench, ["Release", r#"{"name": "a"}"#, "--total 100000"])?.finish()?;

    let table = Table::new(
        "Resident MiB in each five minutes, least to most",
        &["Server", "First", "Second", "Third", "Last", "Calls"],
    );
    let reduce_samples = |samples: &[f64], reducer: fn(f64, f64) -> f64| {
        samples.iter().copied().fold(f64::NAN, reducer)
    };
    for target in &targets {
        let range = |samples| {
            format!(
                "{:.0} to {:.0}",
                reduce_samples(samples, f64::min),
                reduce_samples(samples, f64::max)
            )
        };
        let ranges = target.resident_mib.chunks(target.resident_mib.len().div_ceil(4)).map(range);
        let cells = [target.name.into()]
            .into_iter()
            .chain(ranges)
            .chain([target.count_calls()?.to_string()]);
        table.print_row(&cells.collect::<Vec<_>>());
    }
    targets.iter().try_for_each(SoakTarget::wait_until_idle)?;
    println!("\nEvery gauge is back at zero.");
    for SoakTarget { name, resident_mib, .. } in &targets {
        let (before, last) = resident_mib.split_at(resident_mib.len() * 3 / 4);
        ensure!(
            reduce_samples(last, f64::max) <= MAX_GROWTH * reduce_samples(before, f64::max),
            "the peak memory of {name} grew by more than a factor of {MAX_GROWTH}"
        );
    }
    Ok(())
}

/// Runs every load for one round. Halfway through, kills or suspends about a third of the
/// generators, and sometimes suspends a server.
fn run_round(bench: &Bench, targets: &[SoakTarget]) -> Result<()> {
    let loads = targets
        .iter()
        .flat_map(|target| target.loads.iter().map(move |load| target.start_load(bench, *load)));
    let generators = loads.collect::<Result<Vec<_>>>()?;
    let signal =
        |id: u32, signal| Pid::from_raw(id as i32).map_or(Ok(()), |id| kill_process(id, signal));
    sleep(ROUND_DURATION / 2);
    let mut unaffected = Vec::new();
    for (index, generator) in generators.iter().enumerate() {
        match fastrand::u8(..6) {
            0 => signal(generator.child.id(), Signal::KILL)?,
            1 => signal(generator.child.id(), Signal::STOP)?,
            _ => unaffected.push(index),
        }
    }
    if let Some(target) = targets.get(fastrand::usize(..6)) {
        signal(target.server.process.id(), Signal::STOP)?;
        sleep(Duration::from_secs(1));
        signal(target.server.process.id(), Signal::CONT)?;
    }
    let (unaffected, _signalled): (Vec<_>, Vec<_>) =
        generators.into_iter().enumerate().partition(|(index, _)| unaffected.contains(index));
    for (_, generator) in unaffected {
        ensure!(generator.finish()?.total.calls.planned > 0, "a load made no calls");
    }
    Ok(())
}

impl SoakTarget {
    fn start(
        bench: &Bench,
        name: &'static str,
        flags: &str,
        service: &'static str,
        loads: &'static [[&'static str; 3]],
    ) -> Result<Self> {
        let admin_address = find_free_address()?;
        let server = bench
            .serve(&format!("{name} {flags} --admin={admin_address} --max-connection-age=3s"))?;
        Ok(Self { name, service, loads, server, admin_address, resident_mib: Vec::new() })
    }

    fn start_load(&self, bench: &Bench, [method, data, flags]: [&str; 3]) -> Result<LoadGenerator> {
        let mut command = Command::new(bench.binary_path("raincheck-load"));
        command.args([&self.server.address, "--data", data]).args(flags.split(' '));
        command.arg(format!("--call={}/{method}", self.service));
        LoadGenerator::spawn(
            bench,
            command.arg(format!("--duration={}s", ROUND_DURATION.as_secs())),
        )
    }

    fn fetch_admin_page(&self, path: &str) -> Result<String> {
        run_for_output(
            Command::new("curl")
                .args(["-fsS", "--noproxy", "*"])
                .arg(format!("{}/{path}", self.admin_address)),
        )
    }

    fn count_calls(&self) -> Result<u64> {
        let metrics = self.fetch_admin_page("metrics")?;
        let counts = metrics
            .lines()
            .filter(|line| line.starts_with("rpc_server_call_duration_seconds_count"));
        Ok(counts.filter_map(|line| line.rsplit(' ').next()?.parse::<u64>().ok()).sum())
    }

    fn wait_until_idle(&self) -> Result<()> {
        let deadline = Instant::now() + Duration::from_secs(30);
        loop {
            let status: Value = serde_json::from_str(&self.fetch_admin_page("status.json")?)?;
            let phases =
                ["running", "waiting", "held", "outlived"].map(|name| &status["phases"][name]);
            if GAUGES
                .map(|name| &status["now"][name])
                .iter()
                .chain(&phases)
                .all(|value| **value == 0)
            {
                return Ok(());
            }
            ensure!(
                Instant::now() < deadline,
                "gauges are not zero: {} {}",
                status["now"],
                status["phases"]
            );
            sleep(Duration::from_millis(100));
        }
    }
}
