//! `tonic-stock` migrated to Raincheck, with only the builder changed.

use clap::Parser;

#[tokio::main]
async fn main() -> anyhow::Result<()> {
    raincheck_bench::Baseline::parse().serve_on_raincheck().await
}
