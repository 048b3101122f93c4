//! tonic, configured as in its tutorial.

use clap::Parser;

#[tokio::main]
async fn main() -> anyhow::Result<()> {
    raincheck_bench::Baseline::parse().serve_on_tonic().await
}
