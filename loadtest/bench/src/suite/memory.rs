//! The memory cost of a held call and of an idle connection.

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use raincheck_proto::lab::{WorkRequest, WorkResponse};

use super::echo::CALL_TIMEOUT;
use crate::harness::{
    Bench, Server, Table,
    h2load::{Call, Load, framed_length},
    raw_generator::{LoadModel, RawGenerator},
};

const CALL_COUNT: u64 = 100_000;
const HOLD_DURATION: Duration = Duration::from_secs(3);

/// With the warm-up's, these stay below the usual limit of 1,024 file descriptors.
const IDLE_CONNECTION_COUNT: usize = 800;
const WARM_UP_CONNECTION_COUNT: usize = 100;
const IDLE_DURATION: Duration = Duration::from_millis(1500);

pub(super) fn measure_held_calls(bench: &Bench) -> Result<()> {
    let servers = ["raincheck-lab", "tonic-stock"];
    let costs = bench.measure_medians(&servers, |server| measure_kib_per_call(bench, server))?;
    let table =
        Table::new("100,000 calls waiting at once", &["Server", "KiB a call", "× Raincheck's"]);
    for (server, cost) in servers.iter().zip(costs) {
        table.print_row(&[
            format!("`{server}`"),
            format!("{cost:.2}"),
            format!("{:.2}", cost / costs[0]),
        ]);
    }
    Ok(())
}

/// The growth in resident memory per call, sampled just before the first response.
fn measure_kib_per_call(bench: &Bench, server: &str) -> Result<f64> {
    let server = bench.serve(server)?;
    let idle_kib = server.process.read_status_field("VmRSS")?;
    let request =
        WorkRequest { hold_micros: HOLD_DURATION.as_micros().try_into()?, ..Default::default() };
    let response_bytes =
        (0..CALL_COUNT).map(|sequence| framed_length(&WorkResponse { sequence })).sum();
    let load = Load { connections: 100, streams: CALL_COUNT / 100, calls: CALL_COUNT };
    let method = "raincheck.lab.v1.LabService/Work";
    let started_at = Instant::now();
    let loaded_kib = std::thread::scope(|scope| {
        let sample = scope.spawn(|| {
            std::thread::sleep(HOLD_DURATION.mul_f64(0.95));
            server.process.read_status_field("VmRSS")
        });
        Call::new(method, &request).run(bench, &server.address, load, response_bytes)?;
        sample.join().expect("the sampling thread panicked")
    })?;
    ensure!(
        started_at.elapsed() < HOLD_DURATION.mul_f64(1.9),
        "the calls were not all held concurrently"
    );
    Ok((loaded_kib - idle_kib) / CALL_COUNT as f64)
}

pub(super) fn measure_idle_connections(bench: &Bench) -> Result<()> {
    let costs = bench.measure_servers(
        &["raincheck-lab", "tonic-stock", "ntex-grpc"],
        |server| bench.run_on_load_core(|| measure_kib_per_connection(server)),
        |cost| *cost,
    )?;
    let table = Table::new(
        "800 idle connections that have each made one call",
        &["Server", "KiB a connection"],
    );
    for (server, cost) in costs {
        table.print_row(&[format!("`{server}`"), format!("{cost:.1}")]);
    }
    Ok(())
}

/// The growth in resident memory per connection, which excludes the kernel's socket buffers.
fn measure_kib_per_connection(server: &Server) -> Result<f64> {
    let open_connections = |connection_count: usize| {
        let mut generator = RawGenerator::connect(&server.address, connection_count, CALL_TIMEOUT)?;
        let load = LoadModel::RatePerSecond(4.0 * connection_count as f64);
        generator.run_without_failures(load, 0.25)?;
        anyhow::Ok(generator)
    };
    let _warm_up_connections = open_connections(WARM_UP_CONNECTION_COUNT)?;
    let before_kib = server.process.read_status_field("VmRSS")?;
    let _connections = open_connections(IDLE_CONNECTION_COUNT)?;
    std::thread::sleep(IDLE_DURATION);
    Ok((server.process.read_status_field("VmRSS")? - before_kib) / IDLE_CONNECTION_COUNT as f64)
}
