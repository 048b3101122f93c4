//! The same services on Raincheck and on stock tonic, across message sizes, connection counts and
//! streaming types.

use std::{fs, io::Write, process::Command};

use anyhow::{Result, ensure};
use flate2::{Compression, write::GzEncoder};
use prost::Message;
use raincheck_interop::proto::{InputRequest, OutputRequest, Payload, ResponseParameters};
use raincheck_proto::lab::EchoRequest;
use raincheck_wire::framing::frame_message;

use super::echo;
use crate::harness::{
    Bench, Table,
    h2load::{Call, Load},
};

const SERVERS: [&str; 2] = ["tonic-moved", "tonic-stock"];
const ONE_CALL: Load = Load { connections: 1, streams: 1, calls: 1 };

struct Workload {
    name: &'static str,
    call: Call,
    load: Load,
}

fn new_workload(
    name: &'static str,
    call: Call,
    [connections, streams, calls]: [u64; 3],
) -> Workload {
    Workload { name, call, load: Load { connections, streams, calls } }
}

pub(super) fn measure_unary(bench: &Bench) -> Result<()> {
    let tls = |bytes| Call { scheme: "https", ..echo::new_call(bytes) };
    let awaiting =
        Call::new("grpc.testing.TestService/StreamingOutputCall", &output_request(1, 64, 1000));
    let workloads = [
        new_workload("1 KiB", echo::new_call(1 << 10), [8, 64, 150_000]),
        new_workload("16 KiB", echo::new_call(16 << 10), [8, 16, 30_000]),
        new_workload("64 KiB", echo::new_call(64 << 10), [8, 8, 10_000]),
        new_workload("1 MiB", echo::new_call(1 << 20), [8, 4, 800]),
        new_workload("4 MB", echo::new_call(4_000_000), [2, 2, 160]),
        new_workload("TLS", tls(64), [8, 64, 200_000]),
        new_workload("TLS, 256 KiB", tls(256 << 10), [8, 4, 2000]),
        new_workload("gzip both ways, 8 KiB of text", new_gzipped_echo()?, [8, 16, 5000]),
        new_workload("A handler that awaits a 1 ms timer", awaiting, [8, 64, 100_000]),
    ];
    compare_servers(bench, workloads, |program| bench.command_on_server_core(program))
}

pub(super) fn measure_connections(bench: &Bench) -> Result<()> {
    let workloads = [(1, 64, 200_000), (1, 1, 20_000), (64, 1, 80_000), (1000, 1, 80_000)].map(
        |(connections, streams, calls)| {
            new_workload("64 bytes", echo::new_call(64), [connections, streams, calls])
        },
    );
    compare_servers(bench, workloads, |program| bench.command_on_server_core(program))?;
    let busy = new_workload(
        "Two I/O threads, sharing two cores with the load",
        echo::new_call(64),
        [8, 64, 400_000],
    );
    compare_servers(bench, [busy], Command::new)
}

pub(super) fn measure_streams(bench: &Bench) -> Result<()> {
    let download = |message_count, bytes| {
        Call::new(
            "grpc.testing.TestService/StreamingOutputCall",
            &output_request(message_count, bytes, 0),
        )
    };
    let upload = |message_count, bytes| {
        let request = InputRequest { payload: payload(bytes), expect_compressed: None };
        Call::new("grpc.testing.TestService/StreamingInputCall", &request).repeated(message_count)
    };
    let bidirectional = |message_count, bytes| {
        let request = OutputRequest { payload: payload(bytes), ..output_request(1, bytes, 0) };
        Call::new("grpc.testing.TestService/FullDuplexCall", &request).repeated(message_count)
    };
    let workloads = [
        new_workload("Server streams 10 × 64 bytes", download(10, 64), [8, 16, 80_000]),
        new_workload("Server streams 10,000 × 64 bytes", download(10_000, 64), [4, 4, 400]),
        new_workload("Server streams 100 × 64 KiB", download(100, 64 << 10), [4, 4, 400]),
        new_workload("Caller streams 10 × 64 bytes", upload(10, 64), [8, 16, 80_000]),
        new_workload("Caller streams 10,000 × 64 bytes", upload(10_000, 64), [4, 4, 400]),
        new_workload("Caller streams 100 × 64 KiB", upload(100, 64 << 10), [4, 4, 200]),
        new_workload("Both stream 10 × 64 bytes", bidirectional(10, 64), [8, 16, 60_000]),
        new_workload("Both stream 10,000 × 64 bytes", bidirectional(10_000, 64), [4, 4, 200]),
        new_workload("Both stream 100 × 64 KiB", bidirectional(100, 64 << 10), [4, 4, 160]),
    ];
    compare_servers(bench, workloads, |program| bench.command_on_server_core(program))
}

fn compare_servers(
    bench: &Bench,
    workloads: impl IntoIterator<Item = Workload>,
    new_command: impl Fn(std::path::PathBuf) -> Command,
) -> Result<()> {
    let table = Table::new(
        "µs a call, on Raincheck and on stock tonic",
        &["Work", "Connections × streams", "CPU", "tonic's", "Ratio", "Elapsed", "tonic's"],
    );
    let identity = rcgen::generate_simple_self_signed([])?;
    let pem = bench.temporary_directory().join("tls.pem");
    fs::write(&pem, identity.cert.pem() + &identity.signing_key.serialize_pem())?;
    for Workload { name, call, load } in workloads {
        let serve = |program| {
            let mut command = new_command(bench.binary_path(program));
            if call.scheme == "https" {
                command.arg("--tls").arg(&pem);
            }
            bench.listen(command)
        };
        // tonic's response size is the reference for a successful call.
        let response_bytes =
            call.count_response_bytes(bench, &serve(SERVERS[1])?.address, ONE_CALL)?;
        ensure!(response_bytes > 0, "{name}: the call failed");
        let [raincheck, tonic] = bench.measure_medians_by(
            &SERVERS,
            |program| call.measure_cost(bench, &serve(program)?, load, response_bytes),
            |cost| cost.cpu_micros,
        )?;
        table.print_row(&[
            name.into(),
            format!("{} × {}", load.connections, load.streams),
            format!("{:.1}", raincheck.cpu_micros),
            format!("{:.1}", tonic.cpu_micros),
            format!("{:.2}", tonic.cpu_micros / raincheck.cpu_micros),
            format!("{:.1}", raincheck.elapsed_micros),
            format!("{:.1}", tonic.elapsed_micros),
        ]);
    }
    Ok(())
}

fn output_request(message_count: usize, bytes: usize, interval_us: i32) -> OutputRequest {
    let parameters = ResponseParameters { size: bytes as i32, interval_us };
    OutputRequest {
        response_parameters: vec![parameters; message_count],
        ..OutputRequest::default()
    }
}

fn payload(bytes: usize) -> Option<Payload> {
    Some(Payload { body: vec![b'x'; bytes] })
}

fn new_gzipped_echo() -> Result<Call> {
    let mut random = fastrand::Rng::with_seed(1);
    let records =
        std::iter::repeat_with(|| format!(r#"{{"user": {}, "ok": true}},"#, random.u16(..)));
    let body = records.flat_map(String::into_bytes).take(8 << 10).collect();
    let mut gzip = GzEncoder::new(Vec::new(), Compression::default());
    gzip.write_all(&EchoRequest { body }.encode_to_vec())?;
    let headers = &["grpc-encoding: gzip", "grpc-accept-encoding: gzip"];
    Ok(Call { body: frame_message(&gzip.finish()?, true), headers, ..echo::new_call(0) })
}
