//! tonic tuned for one core: a single-threaded runtime and mimalloc.

use clap::Parser;

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

#[tokio::main(flavor = "current_thread")]
async fn main() -> anyhow::Result<()> {
    raincheck_bench::Baseline::parse().serve_on_tonic().await
}
