//! Increments a new counter at a constant rate through the typed client, for the cluster test.
//!
//! Prints a line after the first call, and a JSON summary when standard input closes.

use std::{fs, path::PathBuf, time::Duration};

use anyhow::Result;
use clap::Parser;
use raincheck_client::{Channel, TlsOptions, store::Store};
use serde_json::json;
use tokio::{
    task::{JoinSet, spawn_blocking},
    time::{Instant, interval},
};

const CALL_INTERVAL: Duration = Duration::from_millis(10);
const MAX_CALLS: usize = 60_000;

/// Long enough to measure an outage, whose duration the cluster test then checks.
const TIMEOUT: Duration = Duration::from_secs(120);

#[derive(Parser)]
struct Args {
    target: String,
    key: String,
    #[arg(long)]
    token_file: PathBuf,
    #[arg(long)]
    cacert: PathBuf,
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<()> {
    let Args { target, key, token_file, cacert } = Args::parse();
    let channel = Channel::builder(&target)
        .tls(TlsOptions { authorities: Some(cacert), ..TlsOptions::default() })
        .bearer_token(fs::read_to_string(token_file)?.trim());
    let store = Store::from_builder(channel)?.with_timeout(TIMEOUT);
    store.increment(&key, 0).await?;
    println!("begun");

    let stdin_reader = spawn_blocking(|| std::io::stdin().lines().count());
    let mut calls = JoinSet::new();
    let mut ticks = interval(CALL_INTERVAL);
    while !stdin_reader.is_finished() && calls.len() < MAX_CALLS {
        ticks.tick().await;
        let store = store.clone();
        let key = key.clone();
        let started_at = Instant::now();
        calls.spawn(async move { store.increment(key, 1).await.map(|_| started_at.elapsed()) });
    }

    let results = calls.join_all().await;
    let latencies = || results.iter().flatten();
    let failures =
        results.iter().filter_map(|result| result.as_ref().err()).map(ToString::to_string);
    let summary = json!({
        "ok": latencies().count(),
        "failures": failures.collect::<Vec<_>>(),
        "slowest_seconds": latencies().max().map(Duration::as_secs_f64),
        "counter": store.increment(key, 0).await?.value,
    });
    println!("{summary}");
    Ok(())
}
