//! The embedded store with one million and ten million keys.
//!
//! Filling takes minutes, so the filled data directories stay in the build directory for reuse.

use std::{
    fs,
    path::PathBuf,
    process::{Command, Stdio},
    time::Instant,
};

use anyhow::{Result, ensure};
use raincheck_client::store::{
    Store,
    proto::{ListRequest, PutRequest, write::Kind},
};
use tokio::{runtime, task::JoinSet};

use crate::harness::{Bench, Server, Table};

const KEY_COUNTS: [u64; 2] = [1_000_000, 10_000_000];
const VALUE_BYTES: usize = 100;
const WRITER_COUNT: u64 = 4;

/// Hashes `number` to a key, so that neither writes nor reads are sequential.
fn format_key(number: u64) -> String {
    format!("{:016x}", number.wrapping_mul(0x9e37_79b9_7f4a_7c15))
}

fn random_value() -> Vec<u8> {
    let mut value = vec![0; VALUE_BYTES];
    fastrand::fill(&mut value);
    value
}

fn data_directory(bench: &Bench, key_count: u64) -> PathBuf {
    bench.binary_path(&format!("store-of-{key_count}-keys"))
}

fn start_store(bench: &Bench, directory: &std::path::Path) -> Result<Server> {
    bench.serve(&format!("raincheck-store --data-dir {}", directory.display()))
}

fn peak_mebibytes(server: &Server) -> Result<String> {
    Ok(format!("{:.0}", server.process.read_status_field("VmHWM")? / 1024.0))
}

pub(super) fn fill_stores(bench: &Bench) -> Result<()> {
    let runtime = runtime::Builder::new_current_thread().enable_all().build()?;
    let table = Table::new("Filling, by Commits of 1,000 puts", &["Keys", "Peak MiB"]);
    for key_count in
        KEY_COUNTS.into_iter().filter(|key_count| !data_directory(bench, *key_count).exists())
    {
        let partial_directory = bench.temporary_directory().join("filling");
        let server = start_store(bench, &partial_directory)?;
        runtime.block_on(async {
            let store = Store::new(&server.address)?;
            let writers =
                (0..WRITER_COUNT).map(|writer| write_shard(store.clone(), writer, key_count));
            JoinSet::from_iter(writers).join_all().await.into_iter().collect::<Result<()>>()
        })?;
        table.print_row(&[key_count.to_string(), peak_mebibytes(&server)?]);
        drop(server);
        fs::rename(partial_directory, data_directory(bench, key_count))?;
    }
    Ok(())
}

async fn write_shard(store: Store, writer: u64, key_count: u64) -> Result<()> {
    for first in (writer * 1000..key_count).step_by(WRITER_COUNT as usize * 1000) {
        let put = |number| PutRequest {
            key: format_key(number),
            value: random_value().into(),
            ..Default::default()
        };
        store.commit((first..first + 1000).map(put).map(Kind::Put)).await?;
    }
    Ok(())
}

pub(super) fn measure_latencies(bench: &Bench) -> Result<()> {
    fill_stores(bench)?;
    let runtime = runtime::Builder::new_current_thread().enable_all().build()?;
    let table = Table::new(
        "Medians for one caller, with 100-byte values",
        &[
            "Keys",
            "Start after a kill, s",
            "Get, µs",
            "Put, µs",
            "List of 100, µs",
            "Export, s",
            "Peak MiB",
        ],
    );
    for key_count in KEY_COUNTS {
        let started_at = Instant::now();
        let server = start_store(bench, &data_directory(bench, key_count))?;
        let mut cells = runtime.block_on(async {
            let store = Store::new(&server.address)?;
            let random_key = || format_key(fastrand::u64(..key_count));
            store.get(random_key()).await?;
            let page = || ListRequest { page_token: random_key(), ..ListRequest::default() };
            anyhow::Ok(vec![
                key_count.to_string(),
                format!("{:.2}", started_at.elapsed().as_secs_f64()),
                measure_median_micros(async || store.get(random_key()).await.map(drop)).await?,
                measure_median_micros(async || {
                    store.put(random_key(), random_value()).await.map(drop)
                })
                .await?,
                measure_median_micros(async || store.list(page()).await.map(drop)).await?,
            ])
        })?;
        let started_at = Instant::now();
        let mut export: Command = bench.command_on_load_core(bench.binary_path("raincheck-cli"));
        export
            .args(["--server", &server.address, "export"])
            .arg(bench.temporary_directory().join("backup"));
        ensure!(export.stdout(Stdio::null()).status()?.success(), "the export failed");
        cells.extend([
            format!("{:.1}", started_at.elapsed().as_secs_f64()),
            peak_mebibytes(&server)?,
        ]);
        table.print_row(&cells);
    }
    Ok(())
}

async fn measure_median_micros(
    call: impl AsyncFn() -> Result<(), tonic::Status>,
) -> Result<String> {
    let mut latencies = Vec::new();
    for _ in 0..2000 {
        let started_at = Instant::now();
        call().await?;
        latencies.push(started_at.elapsed());
    }
    latencies.sort_unstable();
    Ok(latencies[latencies.len() / 2].as_micros().to_string())
}
