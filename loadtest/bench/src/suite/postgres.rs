//! Write throughput of two replicas on one PostgreSQL server, and the cost of idle waits.
//!
//! The database, the replicas and the load share all cores, as the database and pgbench do.

use std::{
    fs,
    process::Command,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, ensure};
use raincheck_client::store::{Store, proto::WaitRequest};
use tempfile::TempDir;
use tokio::{runtime::Runtime, task::JoinSet, time::sleep};

use super::client::run_load;
use crate::harness::{Bench, Process, Server, Table, find_free_address, run_for_output};

const IDLE_WAITS: usize = 100_000;

/// One transaction per put, into a table like the store's.
const PGBENCH_PUT: &str = "\\set key random(1, 1000000000000000000)
INSERT INTO plain VALUES (convert_to('bench/' || to_hex(:key::bigint), 'UTF8'), 1, 0, 'VALUE')
ON CONFLICT (key) DO UPDATE SET value = excluded.value;";

/// A PostgreSQL server with its default settings, which is stopped when dropped.
struct Database {
    directory: TempDir,
    url: String,
}

impl Database {
    fn start() -> Result<Self> {
        // On disk, and accessible to the `postgres` user.
        let directory = TempDir::new_in("/var/tmp")?;
        let address = find_free_address()?;
        let database = Self { directory, url: format!("postgres://bench@{address}/postgres") };
        if rustix::process::geteuid().is_root() {
            run_for_output(Command::new("chown").arg("postgres").arg(database.directory.path()))?;
        }
        let (host, port) = address.split_once(':').context("the address has no port")?;
        database.run("initdb", &["--no-sync", "-U", "bench"])?;
        database
            .run("pg_ctl", &["start", "-l", "log", "-o", &format!("-h {host} -p {port} -k ''")])?;
        Ok(database)
    }

    fn run(&self, program: &str, arguments: &[&str]) -> Result<String> {
        let binary_directory = run_for_output(Command::new("pg_config").arg("--bindir"))?;
        // PostgreSQL refuses to run as root.
        let mut command = Command::new("env");
        if rustix::process::geteuid().is_root() {
            command.args(["runuser", "-u", "postgres", "--"]);
        }
        command
            .arg(format!("{}/{program}", binary_directory.trim()))
            .args(["-D", "data"])
            .args(arguments);
        run_for_output(command.current_dir(&self.directory))
    }

    fn clear(&self) -> Result<()> {
        let sql = "DROP SCHEMA public CASCADE; CREATE SCHEMA public;
            CREATE TABLE plain (key bytea PRIMARY KEY, revision bigint, expires_at bigint, value bytea)";
        run_for_output(Command::new("psql").args([&self.url, "-c", sql, "-c", "CHECKPOINT"]))
            .map(drop)
    }

    fn start_replicas(&self, bench: &Bench) -> Result<[Server; 2]> {
        self.clear()?;
        let start = || start_store(bench, "--postgres", &self.url);
        Ok([start()?, start()?])
    }

    fn run_pgbench(&self, clients: usize) -> Result<f64> {
        self.clear()?;
        let script = self.directory.path().join("put.sql");
        fs::write(&script, PGBENCH_PUT.replace("'VALUE'", &format!("'{}'", "v".repeat(256))))?;
        let flags = format!("-n -M prepared -T 2 -j 2 -c {clients} {} -f", self.url);
        let report = run_for_output(Command::new("pgbench").args(flags.split(' ')).arg(script))?;
        let rate = report.lines().find_map(|line| line.strip_prefix("tps = ")?.split(' ').next());
        Ok(rate.context("pgbench printed no rate")?.parse()?)
    }
}

impl Drop for Database {
    fn drop(&mut self) {
        let _ = self.run("pg_ctl", &["stop", "-m", "immediate"]);
    }
}

fn start_store(bench: &Bench, flag: &str, storage: &str) -> Result<Server> {
    let address = find_free_address()?;
    let mut command = Command::new(bench.binary_path("raincheck-store"));
    command.args([flag, storage, "--listen", &address, "--admin=off", "--max-long-lived=200000"]);
    Ok(Server { process: Process::serve(&mut command, &address)?, address })
}

fn join_addresses(servers: &[Server]) -> String {
    servers.iter().map(|server| &*server.address).collect::<Vec<_>>().join(",")
}

fn measure_puts_per_second(bench: &Bench, servers: &[Server], workload: &str) -> Result<f64> {
    let flags = "--bytes 256 --callers 512 --connections 4 --millis 2000 --current-thread";
    let line = format!("{} {workload} {flags}", join_addresses(servers));
    Ok(run_load(Command::new(bench.binary_path("client-load")), &line)?.calls_per_second)
}

pub(super) fn measure_puts(bench: &Bench) -> Result<()> {
    let database = Database::start()?;
    let cases = ["put", "keyed-put", "8", "16", "32", "64", "96"];
    let rates = bench.measure_medians(&cases, |case| match case.parse() {
        Ok(clients) => database.run_pgbench(clients),
        Err(_) => measure_puts_per_second(bench, &database.start_replicas(bench)?, case),
    })?;
    let best = rates[2..].iter().copied().fold(0.0, f64::max);
    let table =
        Table::new("256-byte puts on PostgreSQL", &["Through", "A second", "× pgbench's best"]);
    for (case, rate) in cases.into_iter().zip(rates) {
        let name = match case {
            "put" => "Two replicas, 512 callers".into(),
            "keyed-put" => "The same, with idempotency keys".into(),
            clients => format!("pgbench, {clients} clients"),
        };
        table.print_row(&[name, format!("{rate:.0}"), format!("{:.2}", rate / best)]);
    }
    Ok(())
}

pub(super) fn measure_waits(bench: &Bench) -> Result<()> {
    let database = Database::start()?;
    let runtime = Runtime::new()?;
    let millis = runtime.block_on(measure_wake_up_millis(&database.start_replicas(bench)?))?;
    Table::new(
        "ms from sending a Put to its Wait's answer on the other replica",
        &["Median", "Slowest"],
    )
    .print_row(
        &[millis[millis.len() / 2], millis[millis.len() - 1]].map(|value| format!("{value:.1}")),
    );

    let table =
        Table::new("Puts a second beside idle Waits", &["Engine", "None", "100,000", "Ratio"]);
    for engine in ["fjall", "PostgreSQL"] {
        let [baseline_rate, loaded_rate] = bench.measure_medians(&[0, IDLE_WAITS], |&waits| {
            let directory = TempDir::new_in(bench.temporary_directory())?;
            let servers = match engine {
                "fjall" => {
                    vec![start_store(bench, "--data-dir", &directory.path().to_string_lossy())?]
                }
                _ => database.start_replicas(bench)?.into(),
            };
            let mut wait_tasks = runtime.block_on(start_waits(&servers, waits))?;
            let rate = measure_puts_per_second(bench, &servers, "put")?;
            ensure!(wait_tasks.try_join_next().is_none(), "a wait has ended");
            runtime.block_on(wait_tasks.shutdown());
            Ok(rate)
        })?;
        let ratio = format!("{:.2}", loaded_rate / baseline_rate);
        table.print_row(&[
            engine.into(),
            format!("{baseline_rate:.0}"),
            format!("{loaded_rate:.0}"),
            ratio,
        ]);
    }
    Ok(())
}

async fn measure_wake_up_millis([writer, waiter]: &[Server; 2]) -> Result<Vec<f64>> {
    let writer = Store::new(&writer.address)?;
    let waiter = Store::new(&waiter.address)?;
    let mut millis = Vec::new();
    for key in (0..100).map(|number| format!("key/{number}")) {
        let put = async {
            sleep(Duration::from_millis(fastrand::u64(10..40))).await;
            let sent_at = Instant::now();
            writer.put(&key, "").await.map(|_| sent_at)
        };
        let wait = waiter.wait(WaitRequest { key: key.clone(), ..WaitRequest::default() });
        let (sent_at, _) = tokio::try_join!(put, wait)?;
        millis.push(sent_at.elapsed().as_secs_f64() * 1e3);
    }
    millis.sort_by(f64::total_cmp);
    Ok(millis)
}

/// Starts `count` waits, each on a distinct key or prefix, with 500 per connection.
async fn start_waits(servers: &[Server], count: usize) -> Result<JoinSet<()>> {
    let mut wait_tasks = JoinSet::new();
    for (first, server) in (0..count).step_by(500).zip(servers.iter().cycle()) {
        let store = Store::new(&server.address)?;
        let initial_wait =
            store.wait(WaitRequest { key: "k".into(), max_wait_millis: 1, ..Default::default() });
        let revision = initial_wait.await?.revision;
        for number in first..first + 500 {
            let store = store.clone();
            let prefix = number % 2 == 0;
            let key = format!("idle/{number}");
            let known_revision = if prefix { revision } else { 0 };
            let request = WaitRequest { key, known_revision, prefix, max_wait_millis: 300_000 };
            wait_tasks.spawn(async move { _ = store.wait(request).await });
        }
        sleep(Duration::from_millis(10)).await;
    }
    sleep(Duration::from_millis(500)).await;
    Ok(wait_tasks)
}
