//! The CPU cost per call of exporting traces and metrics.

use std::{
    convert::Infallible,
    sync::atomic::{AtomicU64, Ordering::Relaxed},
    task::{Context, Poll},
    thread,
};

use anyhow::{Result, ensure};
use tonic::{
    Response,
    body::Body,
    codegen::{BoxFuture, http},
    server::{Grpc, NamedService},
    transport::Server,
};
use tonic_prost::ProstCodec;
use tower::{Service, service_fn};

use super::echo::measure_saturated;
use crate::harness::{Bench, Table, find_free_address};

static EXPORT_COUNT: AtomicU64 = AtomicU64::new(0);

pub(super) fn measure_cost(bench: &Bench) -> Result<()> {
    let address = find_free_address()?;
    let core = bench.load_core();
    let listen = address.parse()?;
    thread::spawn(move || -> Result<()> {
        rustix::thread::sched_setaffinity(None, &core)?;
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
        Ok(runtime.block_on(Server::builder().add_service(Collector).serve(listen))?)
    });
    let measure_lab = |variables: &str| {
        let server = bench.serve(&format!("{variables} raincheck-lab"))?;
        anyhow::Ok(measure_saturated(bench, &server)?.cpu_micros)
    };
    let cases = [("No exporter", None), ("1% sampled", Some(0.01)), ("All sampled", Some(1.0))];
    let costs = bench.measure_medians(&cases, |(_, sample_ratio)| {
        let Some(sample_ratio) = sample_ratio else { return measure_lab("") };
        let variables = format!(
            "OTEL_EXPORTER_OTLP_ENDPOINT=http://{address} OTEL_TRACES_SAMPLER=parentbased_traceidratio OTEL_TRACES_SAMPLER_ARG={sample_ratio}"
        );
        let cost = measure_lab(&variables)?;
        ensure!(EXPORT_COUNT.swap(0, Relaxed) > 0, "no span reached the collector");
        Ok(cost)
    })?;
    let table = Table::new(
        "64-byte Echo with OTLP export of traces and metrics",
        &["Export", "µs of CPU a call", "Added"],
    );
    for ((name, _), cost) in cases.iter().zip(costs) {
        table.print_row(&[
            name.to_string(),
            format!("{cost:.2}"),
            format!("{:.0}%", 100.0 * (cost / costs[0] - 1.0)),
        ]);
    }
    Ok(())
}

/// An OTLP trace collector that discards spans.
#[derive(Clone)]
struct Collector;

impl NamedService for Collector {
    const NAME: &str = "opentelemetry.proto.collector.trace.v1.TraceService";
}

impl Service<http::Request<Body>> for Collector {
    type Response = http::Response<Body>;
    type Error = Infallible;
    type Future = BoxFuture<Self::Response, Infallible>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), Infallible>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, request: http::Request<Body>) -> Self::Future {
        EXPORT_COUNT.fetch_add(1, Relaxed);
        let accept = service_fn(async |_| Ok(Response::new(())));
        Box::pin(async move {
            Ok(Grpc::new(ProstCodec::<(), ()>::default()).unary(accept, request).await)
        })
    }
}
