//! Builds a run's configuration from the flags, and runs it.

use std::{path::PathBuf, sync::Arc, time::Duration};

use anyhow::{Context, Result, bail};
use raincheck_telemetry::Telemetry;
use raincheck_wire::{connect::Target, duration, text::escape_control_characters};
use tokio::signal::unix::{SignalKind, signal};
use tracing::debug;

use super::{
    calls::{CallArgs, NO_TARGET},
    connection::{ConnectionArgs, add_connect_hint},
    dry_run::print_requests,
    exit::Exit,
    ghz::IgnoredArgs,
    load::LoadArgs,
    logging,
    output::{OutputArgs, print, warn},
    parse::parse_ratio,
    search::{self, SearchOptions},
};
use crate::{
    engine::{self, LiveMetrics, RunConfig, RunControl},
    load::{Load, Model},
    report::Report,
    request::{SharedCallOptions, Workload},
    schema,
    view::progress::ProgressDisplay,
};

/// The default limits on an open loop's in-flight calls, and on the memory of their requests.
const MAX_IN_FLIGHT: usize = 100_000;
const MAX_IN_FLIGHT_BYTES: usize = 1 << 30;

/// The standard export interval of a minute is longer than most runs.
const TELEMETRY_DEFAULTS: &[(&str, &str)] = &[("OTEL_METRIC_EXPORT_INTERVAL", "1000")];

#[derive(clap::Args)]
pub(super) struct RunArgs {
    /// The server: HOST:PORT, https://HOST[:PORT] or unix:PATH
    target: Option<Target>,
    /// Read flags, and optionally [[calls]], from this TOML or JSON file; the command line overrides it
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
    /// Print the first requests as JSON and send none; --total sets the count
    #[arg(long)]
    dry_run: bool,
    /// Show no progress
    #[arg(short, long)]
    quiet: bool,
    /// Append debug logs to this file
    #[arg(long, value_name = "FILE")]
    debug: Option<PathBuf>,
    #[command(flatten)]
    pub(super) calls: CallArgs,
    #[command(flatten)]
    pub(super) load: LoadArgs,
    #[command(flatten)]
    connection: ConnectionArgs,
    #[command(flatten)]
    output: OutputArgs,
    /// The width of the timeline's intervals [default: 100ms, wider in runs over a minute]
    #[arg(long, value_name = "TIME", value_parser = duration::parse_positive)]
    interval: Option<Duration>,
    /// The 99th percentile of send lag past which a run is invalid
    #[arg(long, value_name = "TIME", default_value = "10ms", value_parser = duration::parse)]
    max_lag: Duration,
    /// Trace this fraction of the calls, like 1% or 0.01, and list the slowest with their trace ids
    #[arg(long, value_name = "FRACTION", value_parser = parse_ratio)]
    trace_sample: Option<f64>,
    #[command(flatten)]
    ignored: IgnoredArgs,
}

impl RunArgs {
    pub(super) fn run(&self) -> Result<Exit> {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
        let telemetry = Telemetry::from_env_with_defaults("raincheck-load", TELEMETRY_DEFAULTS)?;
        logging::install_subscriber(self.trace_sample.map(|_| &telemetry), self.debug.as_deref())?;
        let exit = runtime.block_on(self.execute(&telemetry)).map_err(add_connect_hint);
        runtime.shutdown_background();
        exit
    }

    async fn execute(&self, telemetry: &Telemetry) -> Result<Exit> {
        let load = self.load.build_load()?;
        let mut inputs = self.calls.input_files();
        inputs.extend(self.connection.input_files().chain(self.config.clone()));
        self.output.check_files(&inputs)?;
        let entries = self.calls.load_entries(&mut inputs)?;
        let metadata = self.calls.load_metadata()?;
        self.output.check_files(&inputs)?;
        let sends_authorization = self.calls.has_authorization(&entries, &metadata)?;
        let connector = self
            .target
            .clone()
            .map(|target| self.connection.build_connector(target, sends_authorization))
            .transpose()?;
        let pool = self.calls.load_schema(&entries, connector.as_ref(), &metadata).await?;
        if entries.is_empty() {
            print(&schema::list_methods(&pool)?)?;
            if self.output.expects_report() {
                bail!("there is nothing to report without --call or --scenario");
            }
            return Ok(Exit::Success);
        }
        let connector = connector.context(NO_TARGET)?;
        let mut framing = self.calls.framing();
        framing.compression.take_if(|_| self.dry_run);
        let options = SharedCallOptions {
            pool: &pool,
            metadata: &metadata,
            timeout: self.load.timeout(),
            framing,
            max_response_bytes: self.calls.max_recv_message_size,
            templates_enabled: self.calls.templates_enabled(),
        };
        let workload = Workload::prepare(entries, &options)?;
        for threshold in &self.output.threshold {
            threshold.find_method(workload.methods().iter().map(|method| &method.name))?;
        }
        let seed = self.load.seed.unwrap_or_else(|| fastrand::u32(..).into());
        self.print_warnings(&workload);
        if self.dry_run {
            print_requests(&workload, seed, load.total)?;
            return Ok(Exit::Success);
        }
        for method in workload.methods().iter().filter(|_| !self.quiet) {
            if let Some(request) = &method.generated {
                warn(&escape_control_characters(&format!(
                    "No data for {}, so sending {request}",
                    method.name
                )));
            }
        }

        let workload = Arc::new(workload);
        let metrics = telemetry.meter().map(|meter| {
            Arc::new(LiveMetrics::new(&meter, workload.clone(), seed, self.output.name.as_deref()))
        });
        let config = RunConfig {
            threads: self.count_threads(&load),
            max_in_flight: self
                .load
                .max_in_flight
                .map_or_else(|| default_max_in_flight(&workload), |limit| limit as usize),
            workload,
            metrics,
            timeout: self.load.timeout(),
            retry: self.load.retry_policy(),
            interval: self.interval,
            first_index: 0,
            trace_sample_ratio: self.trace_sample.unwrap_or_default(),
            connector,
            connections: self.connection.connections.map(usize::from),
            load,
            seed,
        };
        let control = stop_on_signals()?;
        let report = match self.load.find_capacity {
            true => {
                let options = SearchOptions {
                    thresholds: &self.output.threshold,
                    max_rate: self.load.max_rate.into(),
                    is_quiet: self.quiet,
                };
                let run_probe = async |config| self.run_and_validate(config, &control).await;
                search::find_capacity(options, config, &control, run_probe).await?
            }
            false => self.run_and_validate(config, &control).await?,
        };
        let Some(report) = report else {
            warn("Interrupted before any load was sent.");
            return Ok(Exit::Interrupted);
        };
        self.output.publish(report)
    }

    /// A thread needs a connection and a caller of its own.
    fn count_threads(&self, load: &Load) -> usize {
        let callers = match load.model {
            Model::Closed => Some(&load.profile),
            Model::Open(_) => load.concurrency_limit.as_ref(),
        };
        let caller_count = callers.map_or(usize::MAX, |it| it.highest_level().ceil() as usize);
        let connection_count = self.connection.connections.unwrap_or(u16::MAX);
        caller_count.min(self.load.cpus.min(connection_count).into())
    }

    fn print_warnings(&self, workload: &Workload) {
        let print_warning =
            |text: &str| warn(&escape_control_characters(&format!("warning: {text}")));
        self.ignored.list_warnings().for_each(print_warning);
        let cpus = self.load.cpus;
        if let Some(count) = self.connection.connections.filter(|count| *count < cpus) {
            print_warning(&format!(
                "each thread needs its own connection, so --connections {count} limits --cpus {cpus}"
            ));
        }
        for method in workload.methods() {
            for field in &method.hex_fields {
                print_warning(&format!(
                    "{}: the value of the bytes field {field} looks like hex, but is read as base64",
                    method.name
                ));
            }
        }
    }

    /// Runs `config` with a progress display, and validates the result. Returns `None` if the run
    /// is stopped while connecting.
    async fn run_and_validate(
        &self,
        config: RunConfig,
        control: &Arc<RunControl>,
    ) -> Result<Option<Report>> {
        control.reset();
        let load = config.load.clone();
        let mut display = ProgressDisplay::new(&load);
        let report = tokio::select! {
            report = engine::run(config, control.clone()) => report?,
            () = display.show(control), if !self.quiet => unreachable!("progress never ends"),
        };
        let Some(mut report) = report else { return Ok(None) };
        report.validate_run(self.max_lag.as_secs_f64() * 1e3, load.profile.first_level());
        report.evaluate_thresholds(&self.output.threshold)?;
        Ok(Some(report))
    }
}

fn default_max_in_flight(workload: &Workload) -> usize {
    (MAX_IN_FLIGHT_BYTES / workload.max_request_bytes_per_call().max(1)).clamp(1, MAX_IN_FLIGHT)
}

fn stop_on_signals() -> Result<Arc<RunControl>> {
    let control = Arc::new(RunControl::default());
    for kind in [SignalKind::interrupt(), SignalKind::terminate()] {
        let mut signals = signal(kind)?;
        let control = control.clone();
        tokio::spawn(async move {
            while signals.recv().await.is_some() {
                debug!(?kind, "stop requested");
                control.stop();
            }
        });
    }
    Ok(control)
}
