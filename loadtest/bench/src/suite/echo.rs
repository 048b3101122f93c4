//! The server's CPU cost per call with a handler that does no work.

use std::{
    thread::sleep,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, ensure};
use raincheck_proto::lab::EchoRequest;

use crate::harness::{
    Bench, LoadGenerator, Process, Server, Table, find_free_address,
    h2load::{Call, Load},
    raw_generator::{LoadModel, RawGenerator},
    run_for_output,
};

pub(super) const SATURATING_LOAD: Load = Load { connections: 8, streams: 64, calls: 400_000 };

/// Long enough that no call expires on a busy machine.
pub(super) const CALL_TIMEOUT: Duration = Duration::from_secs(20);

const WARM_UP: Duration = Duration::from_millis(300);

const DIRECT: &str = "raincheck-lab --dispatch direct";
const TOWER: &str = "raincheck-lab --dispatch tower";

pub(super) fn new_call(bytes: usize) -> Call {
    let request = EchoRequest { body: vec![b'x'; bytes].into() };
    Call::new("raincheck.lab.v1.LabService/Echo", &request)
}

pub(super) fn measure_small_calls(bench: &Bench) -> Result<()> {
    let servers = [
        DIRECT,
        TOWER,
        "tonic-moved",
        "tonic-stock",
        "tonic-tuned",
        "ntex-grpc",
        "tonic-stock --spawn-blocking",
    ];
    let costs = bench.measure_servers(
        &servers,
        |server| measure_saturated(bench, server),
        |cost| cost.cpu_micros,
    )?;
    let table = Table::new(
        "64-byte Echo, 8 connections × 64 streams",
        &["Server", "µs of CPU a call", "× the first row's", "Calls a second", "Core busy"],
    );
    for (server, cost) in &costs {
        table.print_row(&[
            format!("`{server}`"),
            format!("{:.2}", cost.cpu_micros),
            format!("{:.2}", cost.cpu_micros / costs[0].1.cpu_micros),
            format!("{:.0}", cost.calls_per_second),
            format!("{:.0}%", cost.cpu_micros * cost.calls_per_second / 1e4),
        ]);
    }
    Ok(())
}

pub(super) fn measure_light_load(bench: &Bench) -> Result<()> {
    let table = Table::new(
        "64-byte Echo, open loop on 50 connections",
        &[
            "Calls a second",
            "Server",
            "µs of CPU a call",
            "× the first row's",
            "Median latency, µs",
        ],
    );
    for rate in [2000.0, 10_000.0] {
        let costs = bench.measure_servers(
            &[DIRECT, TOWER, "tonic-stock", "ntex-grpc"],
            |server| measure_at_rate(bench, server, rate),
            |(cpu_micros, _)| *cpu_micros,
        )?;
        for (server, (cpu_micros, latency_micros)) in &costs {
            table.print_row(&[
                rate.to_string(),
                format!("`{server}`"),
                format!("{cpu_micros:.1}"),
                format!("{:.2}", cpu_micros / costs[0].1.0),
                format!("{latency_micros:.0}"),
            ]);
        }
    }
    Ok(())
}

/// Returns the server's CPU time per call and the median latency, in microseconds.
fn measure_at_rate(bench: &Bench, server: &Server, rate: f64) -> Result<(f64, f64)> {
    let flags = format!(
        "--rate {rate} --connections 50 --duration {}ms --timeout {}s \
         --header x-request-id:{{{{uuid}}}}",
        (2 * WARM_UP + bench.measurement_duration).as_millis(),
        CALL_TIMEOUT.as_secs()
    );
    let data = format!(r#"{{"body": "{}eA=="}}"#, "eHh4".repeat(21));
    let generator = LoadGenerator::start(bench, &server.address, "Echo", &data, &flags)?;
    sleep(WARM_UP.mul_f64(1.5));
    let (started_at, cpu_before) = (Instant::now(), server.process.cpu_time()?);
    sleep(bench.measurement_duration);
    let core_share =
        (server.process.cpu_time()? - cpu_before).div_duration_f64(started_at.elapsed());
    let total = generator.finish()?.total;
    ensure!(
        total.calls.ok == total.calls.planned,
        "{} of {} calls succeeded",
        total.calls.ok,
        total.calls.planned
    );
    let latency_millis = total.latency_ms.millis(0.5).context("the report has no latencies")?;
    Ok((1e6 * core_share / rate, 1e3 * latency_millis))
}

/// Compares with servers in other languages, which `peers/build.sh` builds.
pub(super) fn measure_foreign_servers(bench: &Bench) -> Result<()> {
    let peer_directory = bench.get_peer_directory()?;
    let hadoop = |mut java: std::process::Command| {
        java.arg("-cp").arg(format!("{0}:{0}/jars/*", peer_directory.display()));
        java.arg("org.apache.hadoop.ipc.EchoBench");
        java
    };
    let servers = ["raincheck-lab", "grpc-go", "Hadoop IPC, now", "Hadoop IPC, postponed"];
    let costs = bench.measure_medians(&servers, |&name| {
        let address = find_free_address()?;
        let (_, port) = address.split_once(':').context("the address has no port")?;
        if let Some(response_mode) = name.strip_prefix("Hadoop IPC, ") {
            let mut java = hadoop(bench.command_on_server_core("java"));
            let server = Process::serve(java.args(["serve", port, response_mode]), &address)?;
            let mut java = hadoop(bench.command_on_load_core("java"));
            let stdout = run_for_output(java.args(["load", port, &server.id().to_string()]))?;
            let micros = stdout.split_once(", ").and_then(|(_, rest)| rest.split(' ').next());
            return Ok(micros.context("Hadoop's client printed no measurement")?.parse()?);
        }
        let server = if name == "grpc-go" {
            let mut go = bench.command_on_server_core(peer_directory.join("grpc-go"));
            Server { process: Process::serve(go.arg(&address), &address)?, address }
        } else {
            bench.serve(name)?
        };
        Ok(measure_saturated(bench, &server)?.cpu_micros)
    })?;
    let table = Table::new(
        "64-byte Echo, 8 connections × 64 streams",
        &["Server", "µs of CPU a call", "× Raincheck's"],
    );
    for (server, cost) in servers.into_iter().zip(costs) {
        table.print_row(&[server.into(), format!("{cost:.2}"), format!("{:.2}", cost / costs[0])]);
    }
    Ok(())
}

pub(super) struct SaturatedCost {
    pub(super) cpu_micros: f64,
    calls_per_second: f64,
}

pub(super) fn measure_saturated(bench: &Bench, server: &Server) -> Result<SaturatedCost> {
    let Load { connections, streams, .. } = SATURATING_LOAD;
    let load = LoadModel::StreamsPerConnection(streams as usize);
    bench.run_on_load_core(|| {
        let mut generator =
            RawGenerator::connect(&server.address, connections as usize, CALL_TIMEOUT)?;
        generator.run_without_failures(load, WARM_UP.as_secs_f64())?;
        let (started_at, cpu_before) = (Instant::now(), server.process.cpu_time()?);
        let call_count =
            generator.run_without_failures(load, bench.measurement_duration.as_secs_f64())? as f64;
        Ok(SaturatedCost {
            cpu_micros: (server.process.cpu_time()? - cpu_before).as_secs_f64() * 1e6 / call_count,
            calls_per_second: call_count / started_at.elapsed().as_secs_f64(),
        })
    })
}
