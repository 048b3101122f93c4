//! The client's CPU cost per call, and the effect of hedging on tail latency.

use std::{process::Command, time::Duration};

use anyhow::{Context, Result};
use raincheck::Server;
use raincheck_client::{Builder, Channel, HedgingPolicy};
use raincheck_proto::lab::{EchoRequest, lab_service_client::LabServiceClient};
use tokio::{
    net::TcpListener,
    task::JoinSet,
    time::{Instant, interval, sleep},
};
use tokio_stream::wrappers::TcpListenerStream;
use tower::util::ThenLayer;

use crate::harness::{Bench, Table, run_for_output};

pub(super) struct LoadResult {
    pub(super) calls_per_second: f64,
    cpu_micros: f64,
}

/// Runs `client-load` with the arguments in `command_line`.
pub(super) fn run_load(mut client: Command, command_line: &str) -> Result<LoadResult> {
    let stdout = run_for_output(client.args(command_line.split_whitespace()))?;
    let (rate, cost) =
        stdout.trim().split_once(' ').context("client-load printed no measurements")?;
    Ok(LoadResult { calls_per_second: rate.parse()?, cpu_micros: cost.parse()? })
}

pub(super) fn measure_cpu(bench: &Bench) -> Result<()> {
    let server = bench.serve("raincheck-lab")?;
    let table = Table::new(
        "µs of client CPU an Echo, retries enabled",
        &["Bytes", "Callers", "Runtime", "Raincheck", "tonic's channel", "tonic ÷ Raincheck"],
    );
    for (bytes, callers, runtime) in [
        (64, 256, "default, one core"),
        (64, 256, "default, all cores"),
        (64, 256, "current-thread"),
        (64, 1, "default, all cores"),
        (1 << 20, 8, "default, one core"),
    ] {
        let [raincheck, tonic] = bench.measure_medians(&["echo", "tonic-echo"], |workload| {
            let path = bench.binary_path("client-load");
            let is_pinned = !runtime.ends_with("all cores");
            let client =
                if is_pinned { bench.command_on_load_core(path) } else { Command::new(path) };
            let flag = if runtime == "current-thread" { "--current-thread" } else { "" };
            let load = format!("--bytes {bytes} --callers {callers} --millis 1000 {flag}");
            Ok(run_load(client, &format!("{} {workload} {load}", server.address))?.cpu_micros)
        })?;
        table.print_row(&[
            bytes.to_string(),
            callers.to_string(),
            runtime.into(),
            format!("{raincheck:.2}"),
            format!("{tonic:.2}"),
            format!("{:.2}", tonic / raincheck),
        ]);
    }
    Ok(())
}

const STALL_DURATION: Duration = Duration::from_millis(100);
const HEDGING_DELAY: Duration = Duration::from_millis(5);
const CALL_COUNT: usize = 8000;

/// The servers and the client share this process, because this measures latency, not CPU cost.
pub(super) fn measure_hedging(_: &Bench) -> Result<()> {
    let table = Table::new(
        "1,000 Echoes a second to three servers, one of which stalls 1% of its calls for 100 ms",
        &["Policy", "p50, ms", "p99, ms", "p99.9, ms", "Attempts a call"],
    );
    tokio::runtime::Builder::new_current_thread().enable_all().build()?.block_on(async {
        let targets = [
            start_stalling_server(0.01).await?,
            start_stalling_server(0.0).await?,
            start_stalling_server(0.0).await?,
        ]
        .join(",");
        let plain = Channel::builder(&targets);
        let hedged = Channel::builder(&targets).hedge(HedgingPolicy::after(HEDGING_DELAY));
        for (name, builder) in [("None", plain), ("A hedge after 5 ms", hedged)] {
            let (latencies, attempts) = measure_latencies(builder).await?;
            let quantile_millis = |quantile: f64| {
                latencies[(CALL_COUNT as f64 * quantile) as usize].as_secs_f64() * 1e3
            };
            let [p50, p99, p999] =
                [0.5, 0.99, 0.999].map(|quantile| format!("{:.2}", quantile_millis(quantile)));
            table.print_row(&[
                name.into(),
                p50,
                p99,
                p999,
                format!("{:.4}", attempts / CALL_COUNT as f64),
            ]);
        }
        Ok(())
    })
}

async fn start_stalling_server(stall_probability: f64) -> Result<String> {
    let stall = ThenLayer::new(move |response| async move {
        if fastrand::f64() < stall_probability {
            sleep(STALL_DURATION).await;
        }
        std::convert::identity::<Result<_, std::convert::Infallible>>(response)
    });
    let server = raincheck_lab::add_to(Server::builder().io_threads(1).layer(stall))?;
    let listener = TcpListener::bind("127.0.0.1:0").await?;
    let address = listener.local_addr()?.to_string();
    let incoming = TcpListenerStream::new(listener);
    tokio::spawn(server.serve_with_incoming_shutdown(incoming, std::future::pending()));
    Ok(address)
}

/// Starts one call per millisecond in an open loop. Returns sorted latencies and the attempt count.
async fn measure_latencies(builder: Builder) -> Result<(Vec<Duration>, f64)> {
    let channel = builder.build()?;
    let mut ticks = interval(Duration::from_millis(1));
    let mut calls = JoinSet::new();
    for _ in 0..CALL_COUNT {
        ticks.tick().await;
        let mut client = LabServiceClient::new(channel.clone());
        let start = Instant::now();
        let request = EchoRequest { body: vec![b'x'; 64].into() };
        calls.spawn(async move { client.echo(request).await.map(|_| start.elapsed()) });
    }
    let mut latencies = calls.join_all().await.into_iter().collect::<Result<Vec<_>, _>>()?;
    latencies.sort_unstable();
    Ok((latencies, channel.stats().attempts as f64))
}
