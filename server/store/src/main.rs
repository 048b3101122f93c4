//! The `raincheck-store` binary: the server, and the `restore`, `verify` and `repair` commands.

use std::{
    path::{Path, PathBuf},
    process::ExitCode,
    time::Duration,
};

use anyhow::Context;
use raincheck::Server;
use raincheck_store::{
    Restored, Settings, add_to,
    engine::{Embedded, Postgres, PostgresOptions, UrlSource},
};

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

/// A durable, linearizable key-value store over gRPC.
#[derive(clap::Args)]
#[command(next_help_heading = "Store")]
struct StoreArgs {
    /// The data directory; created if it is missing
    #[arg(long, global = true, value_name = "DIR", default_value = "raincheck-data")]
    data_dir: PathBuf,

    /// Store the data in this PostgreSQL database instead, which replicas can share
    #[arg(long, global = true, value_name = "URL", conflicts_with = "data_dir")]
    postgres: Option<String>,

    /// Like --postgres, with the URL in this file, which is read again when it changes
    #[arg(long, global = true, value_name = "FILE", conflicts_with_all = ["data_dir", "postgres"])]
    postgres_file: Option<PathBuf>,

    /// Store the tables in this PostgreSQL schema; created if it is missing
    #[arg(long, global = true, value_name = "NAME", conflicts_with = "data_dir")]
    postgres_schema: Option<String>,

    /// How long an idempotency key is retained; set it above every client's deadline
    #[arg(long, value_name = "TIME", value_parser = parse_retention)]
    #[arg(default_value = humantime::format_duration(Settings::default().retention).to_string())]
    idempotency_retention: Duration,

    /// Append a record of each write request to this file, and respond only once it is on disk
    #[arg(long, value_name = "FILE")]
    audit_log: Option<PathBuf>,

    #[command(subcommand)]
    command: Option<Command>,
}

impl StoreArgs {
    fn require_data_directory(&self) -> anyhow::Result<&Path> {
        let uses_postgres = self.postgres.is_some() || self.postgres_file.is_some();
        anyhow::ensure!(!uses_postgres, "verify and repair work on --data-dir, not on PostgreSQL");
        Ok(&self.data_dir)
    }

    /// Returns `None` if the store uses the embedded engine.
    fn connect_postgres(&self) -> anyhow::Result<Option<Postgres>> {
        let url = self.postgres.clone().map(UrlSource::Text);
        let schema = self.postgres_schema.clone();
        let Some(url) = url.or(self.postgres_file.clone().map(UrlSource::File)) else {
            anyhow::ensure!(
                schema.is_none(),
                "--postgres-schema needs --postgres or --postgres-file"
            );
            return Ok(None);
        };
        Ok(Some(Postgres::connect_with(PostgresOptions { url, schema })?))
    }
}

#[derive(clap::Subcommand)]
enum Command {
    /// Loads a file from `raincheck-cli export` into an empty store, and exits
    Restore { file: PathBuf },
    /// Checks every file of a stopped store's data directory, and exits with 1 if one is corrupt
    Verify,
    /// Rebuilds a corrupt data directory from its intact data, keeps the original and lists losses
    Repair,
}

fn parse_retention(text: &str) -> Result<Duration, String> {
    let retention = raincheck_wire::duration::parse(text).map_err(|error| error.to_string())?;
    if retention < Duration::from_secs(1) {
        return Err(format!("the retention must be at least 1s, got {text}"));
    }
    Ok(retention)
}

fn main() -> ExitCode {
    let run_command = |args: &StoreArgs| {
        // Only the engines' dependencies use the `log` crate, and their INFO messages are noise.
        log::set_max_level(log::LevelFilter::Warn);
        Some(match args.command.as_ref()? {
            Command::Restore { file } => restore_backup(args, file)
                .with_context(|| format!("cannot restore {}", file.display())),
            Command::Verify => args.require_data_directory().and_then(verify_directory),
            Command::Repair => args.require_data_directory().and_then(repair_directory),
        })
    };
    raincheck_host::run_with_commands("raincheck-store", run_command, build_server)
}

fn build_server(args: StoreArgs, server: Server) -> anyhow::Result<Server> {
    let postgres = args.connect_postgres()?;
    let settings = Settings { retention: args.idempotency_retention, audit_log: args.audit_log };
    Ok(match postgres {
        Some(postgres) => add_to(server, postgres, settings)?,
        None => add_to(server, Embedded::open(args.data_dir)?, settings)?,
    })
}

fn restore_backup(args: &StoreArgs, file: &Path) -> anyhow::Result<()> {
    let backup = raincheck_store_common::backup::open_file(file)?;
    let Restored { keys, revision } = match args.connect_postgres()? {
        Some(postgres) => postgres.restore(backup)?,
        None => Embedded::open(&args.data_dir)?.restore(backup)?,
    };
    println!("restored {keys} keys; the store is at revision {revision}");
    Ok(())
}

fn verify_directory(path: &Path) -> anyhow::Result<()> {
    let corruptions = Embedded::verify(path)?;
    corruptions.iter().for_each(|corruption| println!("found: {corruption}"));
    anyhow::ensure!(
        corruptions.is_empty(),
        "the data directory {} is corrupt; restore a backup or run `raincheck-store repair`",
        path.display()
    );
    println!("the data directory {} is intact", path.display());
    Ok(())
}

fn repair_directory(path: &Path) -> anyhow::Result<()> {
    let Some(report) = Embedded::repair(path)? else {
        println!("the data directory {} is intact; nothing was changed", path.display());
        return Ok(());
    };
    report.corruptions.iter().for_each(|corruption| println!("found: {corruption}"));
    report.losses.iter().for_each(|loss| println!("lost: {loss}"));
    match report.losses.is_empty() {
        true => println!("no acknowledged write was lost"),
        false => println!("a key whose last change was lost is absent or has an earlier value"),
    }
    println!(
        "recovered {} keys; the original is in {}",
        report.key_count,
        report.original_path.display()
    );
    Ok(())
}
