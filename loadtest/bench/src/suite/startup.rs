//! The startup time of the command-line tools.

use std::{fs, process::Command, time::Instant};

use anyhow::{Context, Result, ensure};
use tempfile::TempDir;

use super::store::{serve_etcd, serve_store};
use crate::harness::{Bench, Table, run_for_output};

const REPEAT_COUNT: u32 = 50;

pub(super) fn measure_cli(bench: &Bench) -> Result<()> {
    let directories = [
        TempDir::new_in(bench.temporary_directory())?,
        TempDir::new_in(bench.temporary_directory())?,
    ];
    let store = serve_store(bench, &directories[0])?;
    let etcd = serve_etcd(bench, &directories[1])?;
    let clients = [
        (bench.binary_path("raincheck-cli"), format!("--server={}", store.address)),
        ("etcdctl".into(), format!("--endpoints={}", etcd.address)),
    ];
    let table = Table::new("ms from start to exit", &["Command", "raincheck-cli", "etcdctl"]);
    for command in ["put key value", "get key"] {
        let [raincheck, etcdctl] = bench.measure_medians(&clients, |(program, server)| {
            let started_at = Instant::now();
            for _ in 0..REPEAT_COUNT {
                run_for_output(Command::new(program).arg(server).args(command.split(' ')))?;
            }
            Ok(started_at.elapsed().as_secs_f64() * 1e3 / f64::from(REPEAT_COUNT))
        })?;
        table.print_row(&[
            format!("`{command}`"),
            format!("{raincheck:.1}"),
            format!("{etcdctl:.1}"),
        ]);
    }
    Ok(())
}

/// Measures how long each tool takes to read a data file and make one call.
pub(super) fn measure_data_files(bench: &Bench) -> Result<()> {
    let server = bench.serve("raincheck-lab")?;
    let data = bench.temporary_directory().join("requests.jsonl");
    let script = bench.temporary_directory().join("data.js");
    let address = &server.address;
    let method = "raincheck.lab.v1.LabService/Postpone";
    fs::write(
        &script,
        format!(
            "import {{ SharedArray }} from 'k6/data';
            import grpc from 'k6/net/grpc';
            const rows = new SharedArray('rows', () => open({data:?}).trim().split('\\n').map(row => JSON.parse(row)));
            const client = new grpc.Client();
            export default function () {{
              client.connect('{address}', {{ plaintext: true, reflect: true }});
              client.invoke('{method}', rows[0]);
            }}"
        ),
    )?;
    let raincheck_load = format!(
        "{} {address} --call {method} --total 1 --data-file {}",
        bench.binary_path("raincheck-load").display(),
        data.display()
    );
    let k6 = format!("k6 run --quiet --no-usage-report --address= {}", script.display());
    let table = Table::new(
        "From start to the first call, with a JSON Lines file",
        &["Lines", "MB", "raincheck-load, s", "MiB", "k6, s", "MiB"],
    );
    for lines in [1000, 100_000, 1_000_000] {
        let line =
            |_| format!("{{\"name\": \"user-{:032x}\", \"holds\": 0}}\n", fastrand::u128(..));
        let text: String = (0..lines).map(line).collect();
        fs::write(&data, &text)?;
        let costs = bench.measure_medians_by(
            &[&raincheck_load, &k6],
            |line| measure_command(bench, line),
            |cost| cost[0],
        )?;
        let cells = costs
            .into_iter()
            .flat_map(|[seconds, mib]| [format!("{seconds:.2}"), format!("{mib:.0}")]);
        let size = [lines.to_string(), format!("{:.1}", text.len() as f64 / 1e6)];
        table.print_row(&size.into_iter().chain(cells).collect::<Vec<_>>());
    }
    Ok(())
}

/// Runs a command line, and returns its elapsed seconds and peak MiB.
fn measure_command(bench: &Bench, line: &str) -> Result<[f64; 2]> {
    let started_at = Instant::now();
    let peak = bench.temporary_directory().join("peak");
    let mut time = bench.command_on_load_core("time");
    let stdout =
        run_for_output(time.args(["--format=%M", "--output"]).arg(&peak).args(line.split(' ')))?;
    ensure!(!stdout.is_empty(), "`{line}` printed no summary");
    let kib: f64 =
        fs::read_to_string(peak)?.trim().parse().context("GNU time printed no peak memory")?;
    Ok([started_at.elapsed().as_secs_f64(), kib / 1024.0])
}
