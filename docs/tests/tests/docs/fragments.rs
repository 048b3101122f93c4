//! Declares the variables and imports that each code fragment assumes. Compiled, but not run.
#![allow(dead_code, unused_variables, clippy::unit_arg)]

use std::{error::Error, fs::File, net::SocketAddr, sync::mpsc::Sender};

use pb::{
    Line,
    ledger_client::LedgerClient,
    ledger_server::{Ledger, LedgerServer},
};

pub(crate) mod pb {
    tonic::include_proto!("ledger.v1");
}

macro_rules! include_block {
    ($name:literal) => {
        Ok(include!(concat!(env!("OUT_DIR"), "/blocks/", $name)))
    };
}

type FragmentResult = Result<(), Box<dyn Error>>;

async fn compile_readme(ledger: impl Ledger, address: SocketAddr) -> FragmentResult {
    include_block!("README-2.rust")
}

async fn compile_migration(ledger: impl Ledger, address: SocketAddr) -> FragmentResult {
    include_block!("moving-from-tonic-1.diff")
}

async fn compile_channel(line: Line) -> FragmentResult {
    include_block!("clients-1.rust")
}

async fn compile_http(
    ledger: impl Ledger,
    axum_router: impl Into<tonic::service::Routes>,
    address: SocketAddr,
) -> FragmentResult {
    include_block!("http-1.rust")
}

fn compile_policies(targets: &str) -> FragmentResult {
    include_block!("clients-2.rust")
}

async fn compile_propagation(
    mut ledger: LedgerClient<raincheck_client::Channel>,
    line: Line,
    tonic_channel: tonic::transport::Channel,
) -> FragmentResult {
    let mut audit = ledger.clone();
    let audit_line = line.clone();
    include_block!("clients-3.rust")
}

async fn compile_store_client() -> FragmentResult {
    include_block!("clients-4.rust")
}

async fn compile_retry_cache(ledger: impl Ledger, address: SocketAddr) -> FragmentResult {
    let authorize = |request: tonic::Request<()>| Ok(request);
    include_block!("clients-5.rust")
}

async fn compile_telemetry(ledger: impl Ledger, address: SocketAddr) -> FragmentResult {
    include_block!("tracing-1.rust")
}

fn compile_call_error(
    request: tonic::Request<Line>,
    file: &File,
    sync_queue: &Sender<raincheck::Hold>,
) -> Result<(), tonic::Status> {
    include_block!("deferred-replies-2.rust")
}

async fn compile_limits(ledger: impl Ledger, address: SocketAddr) -> FragmentResult {
    include_block!("overload-1.rust")
}

fn compile_set_limits(control: &raincheck::Control) -> FragmentResult {
    include_block!("overload-2.rust")
}

async fn compile_tls(ledger: impl Ledger, address: SocketAddr) -> FragmentResult {
    include_block!("access-1.rust")
}

fn compile_call_end(ledger: impl Ledger) -> FragmentResult {
    include_block!("moving-from-tonic-1.rust")
}

fn compile_marks(ledger: impl Ledger) -> FragmentResult {
    include_block!("moving-from-tonic-2.rust")
}

fn compile_drain_started(
    request: tonic::Request<Line>,
    events: impl futures_util::StreamExt,
) -> FragmentResult {
    include_block!("moving-from-tonic-3.rust")
}

async fn compile_control_fail(
    ledger: impl Ledger,
    address: SocketAddr,
    run_journal_writer: fn() -> std::io::Result<()>,
) -> FragmentResult {
    include_block!("moving-from-tonic-4.rust")
}
