//! Closed-loop load from h2load, which is fast enough to saturate any server's core.

use std::{
    fs,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, ensure};
use prost::Message;
use raincheck_wire::framing::{PREFIX_BYTES, frame_message};

use super::{
    bench::{Bench, Server},
    process::run_for_output,
};

#[derive(Clone, Copy)]
pub(crate) struct Load {
    pub(crate) connections: u64,
    pub(crate) streams: u64,
    pub(crate) calls: u64,
}

/// The call that h2load repeats.
#[derive(Clone)]
pub(crate) struct Call {
    /// `package.Service/Method`.
    pub(crate) method: &'static str,
    /// Framed messages.
    pub(crate) body: Vec<u8>,
    pub(crate) headers: &'static [&'static str],
    pub(crate) scheme: &'static str,
    pub(crate) content_type: &'static str,
    pub(crate) is_http1: bool,
}

/// The server's cost per call.
pub(crate) struct CallCost {
    pub(crate) cpu_micros: f64,
    pub(crate) elapsed_micros: f64,
}

/// The size of `message` with its gRPC length prefix.
pub(crate) fn framed_length(message: &impl Message) -> u64 {
    (PREFIX_BYTES + message.encoded_len()) as u64
}

impl Call {
    pub(crate) fn new(method: &'static str, request: &impl Message) -> Self {
        Self {
            method,
            body: frame_message(&request.encode_to_vec(), false),
            headers: &[],
            scheme: "http",
            content_type: "application/grpc",
            is_http1: false,
        }
    }

    /// Repeats the request message `message_count` times in the body.
    pub(crate) fn repeated(self, message_count: usize) -> Self {
        Self { body: self.body.repeat(message_count), ..self }
    }

    /// Runs `load`, and fails unless the response bodies total `expected_bytes`. h2load itself
    /// counts a refusal as a success.
    pub(crate) fn run(
        &self,
        bench: &Bench,
        address: &str,
        load: Load,
        expected_bytes: u64,
    ) -> Result<()> {
        let received = self.count_response_bytes(bench, address, load)?;
        ensure!(
            received == expected_bytes,
            "calls failed: received {received} bytes, expected {expected_bytes}"
        );
        Ok(())
    }

    /// Measures the cost per call after a warm-up. Every response must have `response_bytes`.
    pub(crate) fn measure_cost(
        &self,
        bench: &Bench,
        server: &Server,
        load: Load,
        response_bytes: u64,
    ) -> Result<CallCost> {
        let run = |calls| {
            self.run(bench, &server.address, Load { calls, ..load }, calls * response_bytes)
        };
        run((load.calls / 10).max(load.connections))?;
        let started_at = Instant::now();
        let cpu_before = server.process.cpu_time()?;
        run(load.calls)?;
        let micros_per_call = |time: Duration| time.as_secs_f64() * 1e6 / load.calls as f64;
        let cpu_micros = micros_per_call(server.process.cpu_time()? - cpu_before);
        let elapsed_micros = micros_per_call(started_at.elapsed());
        Ok(CallCost { cpu_micros, elapsed_micros })
    }

    /// Runs `load`, and returns the total size of the response bodies.
    pub(crate) fn count_response_bytes(
        &self,
        bench: &Bench,
        address: &str,
        load: Load,
    ) -> Result<u64> {
        let body = bench.temporary_directory().join("request.bin");
        fs::write(&body, &self.body)?;
        let content_type = format!("content-type: {}", self.content_type);
        let headers =
            [&content_type, "te: trailers"].into_iter().chain(self.headers.iter().copied());
        let report = run_for_output(
            bench
                .command_on_load_core("h2load")
                .args(headers.flat_map(|header| ["-H", header]))
                .args(self.is_http1.then_some("--h1"))
                .arg("-d")
                .arg(&body)
                .args([
                    format!("-c{}", load.connections),
                    format!("-m{}", load.streams),
                    format!("-n{}", load.calls),
                ])
                .arg(format!("{}://{address}/{}", self.scheme, self.method)),
        )?;
        let traffic = report.lines().find_map(|line| line.strip_suffix(") data")?.rsplit_once('('));
        Ok(traffic.with_context(|| format!("no traffic in:\n{report}"))?.1.parse()?)
    }
}
