//! The benchmark suite. Each benchmark measures Raincheck and its baseline in the same run, with
//! the server on one core and the load on another.

mod harness;
mod suite;

use std::{env, process::Command};

use anyhow::{Result, ensure};
use clap::{Parser, builder::PossibleValuesParser};

use crate::harness::{Bench, Options};

/// Measures Raincheck against its baselines, and prints Markdown tables. Needs Linux and two cores.
#[derive(Parser)]
struct Args {
    /// The benchmarks to run [default: all]
    #[arg(value_parser = PossibleValuesParser::new(suite::ALL.iter().map(|(name, _)| *name)))]
    names: Vec<String>,
    #[command(flatten)]
    options: Options,
    /// Allows a debug build, to check that a benchmark runs. The results are then meaningless
    #[arg(long)]
    trial: bool,
}

fn main() -> Result<()> {
    let args = Args::parse();
    ensure!(
        args.trial || !cfg!(debug_assertions),
        "benchmarks need a release build: add --release"
    );
    // `cargo run` builds only this binary, not the ones that it measures.
    if let Some(cargo) = env::var_os("CARGO") {
        let build_status =
            Command::new(cargo).args(["build", "--release", "--workspace"]).status()?;
        ensure!(build_status.success(), "the build failed");
    }
    let bench = Bench::new(args.options)?;
    for (name, run) in suite::ALL {
        if args.names.is_empty() || args.names.iter().any(|selected| selected == name) {
            println!("\n## {name}");
            run(&bench)?;
        }
    }
    Ok(())
}
