//! Three servers in a chain, of which the last is overloaded.

use anyhow::{Context, Result};
use raincheck_proto::lab::{WorkRequest, lab_service_client::LabServiceClient};

use crate::harness::{
    Bench, LoadGenerator, Server, Table, find_free_address, report, run_for_output,
};

/// With the device's own 4 ms, this allows under 250 calls a second, so that three servers on one
/// core are far from using all of it.
const WORK: &str = r#"{"backend_micros": 1}"#;
const LOAD_FACTOR: f64 = 3.0;

struct Tier {
    server: Server,
    /// Only Raincheck has an admin port.
    admin_address: Option<String>,
}

pub(super) fn measure_goodput(bench: &Bench) -> Result<()> {
    let table = Table::new(
        "Three tiers with the last at 3× its capacity, 200 ms deadline at the front",
        &[
            "Servers",
            "Capacity, calls a second",
            "Goodput, % of capacity",
            "p99 of OK, ms",
            "Attempts a call, front to middle",
            "Middle to last",
        ],
    );
    for (name, binary) in [("Raincheck", "tonic-moved"), ("tonic", "tonic-stock")] {
        let start_last = || Tier::start(bench, binary, "--batch-items 1");
        let closed_loop = "--concurrency 4 --duration 1s";
        let capacity = report::compute_goodput(
            &LoadGenerator::run(bench, &start_last()?.server, "Work", WORK, closed_loop)?,
            0.1..0.9,
        );
        let last = start_last()?;
        let middle = Tier::start(bench, binary, &format!("--forward {}", last.server.address))?;
        let front = Tier::start(bench, binary, &format!("--forward {}", middle.server.address))?;
        let rate = LOAD_FACTOR * capacity;
        let flags = format!("--timeout 200ms --arrivals poisson --rate {rate} --duration 5s");
        let report = LoadGenerator::run(bench, &front.server, "Work", WORK, &flags)?;
        let [front, middle, last] =
            [front.count_calls()?, middle.count_calls()?, last.count_calls()?];
        table.print_row(&[
            name.into(),
            format!("{capacity:.0}"),
            format!("{:.1}", 100.0 * report::compute_goodput(&report, 1.0..5.0) / capacity),
            format!("{:.0}", report::get_p99_millis(&report.total.ok_latency_ms)),
            format!("{:.3}", middle.received / front.started),
            format!("{:.3}", last.received / middle.started),
        ]);
    }
    Ok(())
}

struct CallCounts {
    /// Attempts that arrived, refused ones included.
    received: f64,
    /// Handlers that started, each of which made one call to the next tier.
    started: f64,
}

impl Tier {
    fn start(bench: &Bench, binary: &str, flags: &str) -> Result<Self> {
        let admin_address = (binary == "tonic-moved").then(find_free_address).transpose()?;
        let admin_flag = admin_address.as_ref().map(|address| format!("--admin {address}"));
        let command_line = format!("{binary} {flags} {}", admin_flag.unwrap_or_default());
        Ok(Self { server: bench.serve(&command_line)?, admin_address })
    }

    fn count_calls(&self) -> Result<CallCounts> {
        let received = self.admin_address.as_deref().map(count_received_calls).transpose()?;
        // Work without a backend responds with the number of handlers that started before it.
        let started = tokio::runtime::Runtime::new()?.block_on(async {
            let channel = raincheck_client::Channel::new(&self.server.address)?;
            let response = LabServiceClient::new(channel).work(WorkRequest::default()).await?;
            anyhow::Ok(response.into_inner().sequence as f64)
        })?;
        // tonic refuses nothing.
        Ok(CallCounts { received: received.unwrap_or(started), started })
    }
}

fn count_received_calls(admin_address: &str) -> Result<f64> {
    let url = format!("http://{admin_address}/metrics");
    let page = run_for_output(std::process::Command::new("curl").args(["-fsS", &url]))?;
    let counts =
        page.lines().filter(|line| line.starts_with("rpc_server_call_duration_seconds_count"));
    counts
        .map(|line| Ok(line.rsplit_once(' ').context("a sample has no value")?.1.parse::<f64>()?))
        .sum()
}
