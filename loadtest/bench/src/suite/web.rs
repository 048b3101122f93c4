//! gRPC-Web and plain HTTP routes, over HTTP/1.1 and HTTP/2.

use std::time::Duration;

use anyhow::Result;
use http::Request;
use raincheck_bench::WEB_ORIGIN;
use raincheck_proto::lab::WorkRequest;

use super::echo;
use crate::harness::{
    Bench, Table,
    h2load::{Call, Load},
    http_load::{HttpLoad, HttpOutcome},
};

const BUILT_IN: &str = "raincheck-lab --grpc-web-origin https://app.example.com";
const GRPC_WEB: &str = "application/grpc-web+proto";

/// The frame that holds `grpc-status:0`.
const TRAILER_FRAME_BYTES: usize = 20;

/// Whether the requests are gRPC-Web, and whether they use HTTP/1.1.
const CASES: [(&str, bool, bool); 4] = [
    ("gRPC-Web, HTTP/1.1", true, true),
    ("gRPC-Web, HTTP/2", true, false),
    ("A route, HTTP/1.1", false, true),
    ("A route, HTTP/2", false, false),
];

const TIMEOUT: Duration = Duration::from_millis(100);
const WARM_UP: Duration = Duration::from_millis(500);

pub(super) fn measure_cpu(bench: &Bench) -> Result<()> {
    let table = Table::new(
        "64-byte Echo on 64 HTTP/1.1 connections, or on 8 HTTP/2 connections × 64 streams",
        &["Requests", "Server", "µs of CPU a request", "× the first server's"],
    );
    for (name, is_grpc_web, is_http1) in CASES {
        let echo =
            Call { is_http1, headers: &["origin: https://app.example.com"], ..echo::new_call(64) };
        let call = match is_grpc_web {
            true => Call { content_type: GRPC_WEB, ..echo },
            false => Call { method: "echo", content_type: "application/octet-stream", ..echo },
        };
        let response_bytes = call.body.len() + usize::from(is_grpc_web) * TRAILER_FRAME_BYTES;
        let load = match is_http1 {
            true => Load { connections: 64, streams: 1, calls: 40_000 },
            false => Load { connections: 8, streams: 64, calls: 80_000 },
        };
        let mut servers = vec!["tonic-moved --web", "tonic-stock --web", "tonic-tuned --web"];
        servers.extend(is_grpc_web.then_some(BUILT_IN));
        let costs = bench.measure_servers(
            &servers,
            |server| Ok(call.measure_cost(bench, server, load, response_bytes as u64)?.cpu_micros),
            |cpu_micros| *cpu_micros,
        )?;
        for (server, cpu_micros) in &costs {
            table.print_row(&[
                name.into(),
                format!("`{server}`"),
                format!("{cpu_micros:.2}"),
                format!("{:.2}", cpu_micros / costs[0].1),
            ]);
        }
    }
    Ok(())
}

pub(super) fn measure_goodput(bench: &Bench) -> Result<()> {
    [2000, 1000].into_iter().try_for_each(|cpu_micros| measure_goodput_at(bench, cpu_micros))
}

fn measure_goodput_at(bench: &Bench, cpu_micros: u32) -> Result<()> {
    let capacity_per_second = 1e6 / f64::from(cpu_micros);
    let table = Table::new(
        &format!(
            "{cpu_micros} µs of CPU a request, a 100 ms timeout in the client and the server, Poisson arrivals at 10× capacity"
        ),
        &["Requests", "Server", "Goodput, % of capacity", "Refused", "Failed"],
    );
    let measured_duration = 2 * bench.measurement_duration;
    let work = Call::new(
        "raincheck.lab.v1.LabService/Work",
        &WorkRequest { cpu_micros, ..WorkRequest::default() },
    );
    for (name, is_grpc_web, is_http1) in CASES {
        let (path, content_type) = match is_grpc_web {
            true => (work.method.into(), GRPC_WEB),
            false => (format!("work/{cpu_micros}"), "application/octet-stream"),
        };
        let count = |outcomes: &[HttpOutcome], expected| {
            outcomes.iter().filter(|outcome| **outcome == expected).count()
        };
        let results = bench.measure_servers(
            &["tonic-moved --web --timeout 100ms", "tonic-stock --web --timeout 100ms"],
            |server| {
                let request = Request::post(format!("http://{}/{path}", server.address))
                    .header("content-type", content_type)
                    .header("origin", WEB_ORIGIN)
                    .body(work.body.clone().into())?;
                let load = HttpLoad {
                    request,
                    is_http1,
                    requests_per_second: 10.0 * capacity_per_second,
                    duration: WARM_UP + measured_duration,
                    timeout: TIMEOUT,
                };
                bench.run_on_load_core(|| load.run(WARM_UP))
            },
            |outcomes| count(outcomes, HttpOutcome::Ok) as f64,
        )?;
        for (server, outcomes) in &results {
            let goodput = count(outcomes, HttpOutcome::Ok) as f64 / measured_duration.as_secs_f64();
            table.print_row(&[
                name.into(),
                format!("`{server}`"),
                format!("{:.1}", 100.0 * goodput / capacity_per_second),
                count(outcomes, HttpOutcome::Refused).to_string(),
                count(outcomes, HttpOutcome::Failed).to_string(),
            ]);
        }
    }
    Ok(())
}
