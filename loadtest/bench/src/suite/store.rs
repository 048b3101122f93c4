//! The embedded store compared with etcd.

use std::fs;

use anyhow::{Result, ensure};
use tempfile::TempDir;

use super::client::run_load;
use crate::harness::{Bench, LoadGenerator, Process, Server, Table, find_free_address};

/// Measures synced writes, each to a new random key.
pub(super) fn measure_puts(bench: &Bench) -> Result<()> {
    let table = Table::new(
        "Synced Puts a second",
        &[
            "Bytes",
            "Connections × callers",
            "etcd",
            "Raincheck",
            "× etcd",
            "With idempotency keys",
            "× etcd",
        ],
    );
    for (bytes, connections, callers_per_connection, millis) in
        [(256, 8, 64, 3000), (256, 1, 512, 2000), (256, 1, 1, 1000), (64 << 10, 8, 4, 1000)]
    {
        let callers = connections * callers_per_connection;
        let load = format!(
            "--bytes {bytes} --connections {connections} --callers {callers} --millis {millis}"
        );
        let [etcd, plain, keyed] =
            bench.measure_medians(&["etcd-put", "put", "keyed-put"], |workload| {
                let directory = TempDir::new_in(bench.temporary_directory())?;
                let serve = if *workload == "etcd-put" { serve_etcd } else { serve_store };
                let Server { process: _process, address } = serve(bench, &directory)?;
                let client = bench.command_on_load_core(bench.binary_path("client-load"));
                Ok(run_load(client, &format!("{address} {workload} {load} --current-thread"))?
                    .calls_per_second)
            })?;
        table.print_row(&[
            bytes.to_string(),
            format!("{connections} × {callers_per_connection}"),
            format!("{etcd:.0}"),
            format!("{plain:.0}"),
            format!("{:.2}", plain / etcd),
            format!("{keyed:.0}"),
            format!("{:.2}", keyed / etcd),
        ]);
    }
    Ok(())
}

/// Measures each method on 100,000 keys with 100-byte values, against etcd's closest equivalent.
pub(super) fn measure_methods(bench: &Bench) -> Result<()> {
    let directories = [
        TempDir::new_in(bench.temporary_directory())?,
        TempDir::new_in(bench.temporary_directory())?,
    ];
    let store = serve_store(bench, &directories[0])?;
    let etcd = serve_etcd(bench, &directories[1])?;
    let schema = bench.temporary_directory().join("etcd.proto");
    fs::write(&schema, include_str!("../../../tests/peers/etcd.proto"))?;
    let run = |(method, data): &(&str, String), flags: &str| {
        let mut command = bench.command_on_load_core(bench.binary_path("raincheck-load"));
        match method.strip_prefix("etcd ") {
            Some(method) => command
                .args([&etcd.address, "--call", &format!("etcdserverpb.KV/{method}"), "--proto"])
                .arg(&schema),
            None => command.args([
                &store.address,
                "--call",
                &format!("raincheck.store.v1.StoreService/{method}"),
            ]),
        };
        let report =
            LoadGenerator::spawn(bench, command.args(["--data", data]).args(flags.split(' ')))?;
        let total = report.finish()?.total;
        ensure!(total.calls.ok == total.calls.planned, "{method}: calls failed: {:?}", total.calls);
        Ok([total.goodput_per_s, total.latency_ms.millis(0.5).unwrap_or(f64::NAN) * 1e3])
    };
    let put = |key: &str| format!(r#"{{"key": "{key}", "value": "{{{{randomBytes 100}}}}"}}"#);
    let pair_requests = |store_method, etcd_method, data: String| {
        [(store_method, data.clone()), (etcd_method, data)]
    };
    for fill in pair_requests("Put", "etcd Put", put("k/{{counter}}")) {
        run(&fill, "--concurrency 512 --total 100000")?;
    }

    let random_key = "k/{{randomInt 0 100000}}";
    let ten_puts = |field| {
        format!(
            r#"{{"{field}": [{}]}}"#,
            (0..10)
                .map(|index| format!(r#"{{"put": {}}}"#, put(&format!("t{index}/{random_key}"))))
                .collect::<Vec<_>>()
                .join(",")
        )
    };
    let table = Table::new(
        "Calls a second from 256 callers, and one caller's median µs",
        &["Method", "Raincheck", "etcd", "× etcd", "One caller", "etcd's"],
    );
    for (name, requests) in [
        ("Get", pair_requests("Get", "etcd Range", format!(r#"{{"key": "{random_key}"}}"#))),
        (
            "List of 111",
            [
                ("List", r#"{"prefix": "k/555", "page_size": 1000}"#.into()),
                ("etcd Range", r#"{"key": "k/555", "range_end": "k/556"}"#.into()),
            ],
        ),
        ("Put", pair_requests("Put", "etcd Put", put(random_key))),
        (
            "Increment, beside etcd's Put",
            [
                ("Increment", format!(r#"{{"key": "n/{random_key}", "delta": 1}}"#)),
                ("etcd Put", format!(r#"{{"key": "n/{random_key}", "value": "MQ=="}}"#)),
            ],
        ),
        ("Commit of 10 Puts", [("Commit", ten_puts("writes")), ("etcd Txn", ten_puts("success"))]),
        (
            "Delete",
            pair_requests("Delete", "etcd DeleteRange", format!(r#"{{"key": "{random_key}"}}"#)),
        ),
    ] {
        // Limit the number of deletes, so that most of them find their key.
        let [serial_flags, concurrent_flags] = if name == "Delete" {
            ["--total 500", "--total 10000"]
        } else {
            ["--duration 500ms", "--duration 1500ms"]
        };
        let serial_micros = bench.measure_medians(&requests, |request| {
            Ok(run(request, &format!("--concurrency 1 {serial_flags}"))?[1])
        })?;
        let [store_goodput, etcd_goodput] = bench.measure_medians(&requests, |request| {
            Ok(run(request, &format!("--concurrency 256 --connections 8 {concurrent_flags}"))?[0])
        })?;
        let [rate, etcd_rate, micros, etcd_micros] =
            [store_goodput, etcd_goodput, serial_micros[0], serial_micros[1]]
                .map(|value| format!("{value:.0}"));
        table.print_row(&[
            name.into(),
            rate,
            etcd_rate,
            format!("{:.2}", store_goodput / etcd_goodput),
            micros,
            etcd_micros,
        ]);
    }
    Ok(())
}

pub(super) fn serve_store(bench: &Bench, directory: &TempDir) -> Result<Server> {
    let mut command = bench.command_on_server_core(bench.binary_path("raincheck-store"));
    command.arg("--data-dir").arg(directory.path());
    bench.listen(command)
}

pub(super) fn serve_etcd(bench: &Bench, directory: &TempDir) -> Result<Server> {
    let address = find_free_address()?;
    let clients = format!("http://{address}");
    let peers = format!("http://{}", find_free_address()?);
    let mut command = bench.command_on_server_core("etcd");
    command.args(["--listen-client-urls", &clients, "--advertise-client-urls", &clients]);
    command.args(["--listen-peer-urls", &peers, "--initial-advertise-peer-urls", &peers]);
    command.args(["--initial-cluster", &format!("default={peers}"), "--data-dir"]);
    Ok(Server { process: Process::serve(command.arg(directory.path()), &address)?, address })
}
