//! The process around a Raincheck server: settings, access control, logging, signals, exit codes.
//!
//! The `raincheck` library leaves these to the binary. The store and the lab share this crate.

mod access;
#[doc(hidden)]
pub mod fuzz;
mod listener;
mod logging;
mod reload;
mod settings;
mod signals;
mod sources;
mod systemd;

use std::process::ExitCode;

use anyhow::Context;
use clap::{Args, Command, FromArgMatches};
use listenfd::ListenFd;
use raincheck::Server;
use raincheck_telemetry::Telemetry;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use crate::{
    access::Access, listener::Listener, logging::Logging, reload::Reloader, settings::Settings,
    signals::Signals, sources::Sources,
};

/// Reads the settings, lets `build` add its services, and serves until SIGTERM or SIGINT.
///
/// `A` declares the binary's own flags, which also work as environment variables and in the
/// settings file; its doc comment heads `--help`. `build` runs inside a Tokio runtime, after the
/// ports are bound. A failure prints one line to standard error, and exits with 2 for an invalid
/// setting and 1 otherwise.
pub fn run<A: Args>(
    name: &'static str,
    build: impl FnOnce(A, Server) -> anyhow::Result<Server>,
) -> ExitCode {
    run_with_commands(name, |_| None, build)
}

/// Like [`run`], for a binary with subcommands. If `run_command` returns `Some`, the process exits
/// with that result and binds no port.
pub fn run_with_commands<A: Args>(
    name: &'static str,
    run_command: impl FnOnce(&A) -> Option<anyhow::Result<()>>,
    build: impl FnOnce(A, Server) -> anyhow::Result<Server>,
) -> ExitCode {
    let command = A::augment_args(Settings::augment_args(Command::new(name)));
    let sources = Sources::new(command.version(env!("CARGO_PKG_VERSION")), std::env::args_os());
    // Must run before any thread starts, because it modifies the environment.
    let inherited_sockets = ListenFd::from_env();
    let initialized = sources.read().and_then(|matches| {
        let settings = Settings::from_arg_matches(&matches)?;
        let args = A::from_arg_matches(&matches)?;
        Ok((
            settings,
            args,
            matches,
            Telemetry::from_env_with_warnings(name)?,
            Signals::install(name)?,
        ))
    });
    let (error, exit_code) = match initialized {
        Err(error) => (error, 2),
        Ok((settings, args, matches, (telemetry, warnings), signals)) => {
            let (logging, _log_guard) =
                Logging::install(settings.log_format, &settings.reloadable.log_level, &telemetry);
            warnings.iter().for_each(|warning| tracing::warn!("{warning}"));
            let result = run_command(&args).unwrap_or_else(|| {
                signals.mark_starting();
                let access = Access::load(settings.access.clone())
                    .map_err(|error| raincheck::Error::InvalidSetting(format!("{error:#}")))?;
                let reloader = Reloader::new(sources, matches, logging, access);
                serve(&settings, inherited_sockets, reloader, &signals, |server| {
                    build(args, with_telemetry(server, &telemetry))
                })
            });
            drop(telemetry);
            match result {
                Ok(()) => return ExitCode::SUCCESS,
                Err(error)
                    if matches!(
                        error.downcast_ref(),
                        Some(raincheck::Error::InvalidSetting(_))
                    ) =>
                {
                    (error, 2)
                }
                Err(error) => (error, 1),
            }
        }
    };
    eprintln!("{name}: {error:#}");
    ExitCode::from(exit_code)
}

fn with_telemetry(mut server: Server, telemetry: &Telemetry) -> Server {
    if let Some(sampler) = telemetry.sampler() {
        server = server.trace(sampler);
    }
    match telemetry.meter() {
        Some(meter) => server.meter(meter),
        None => server,
    }
}

fn serve(
    settings: &Settings,
    mut inherited_sockets: ListenFd,
    reloader: Reloader,
    signals: &Signals,
    build: impl FnOnce(Server) -> anyhow::Result<Server>,
) -> anyhow::Result<()> {
    raise_open_file_limit();
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let result = runtime.block_on(async {
        let listener = Listener::open(&settings.listen, &mut inherited_sockets)?;
        let mut server =
            reloader.access.apply_access_control(settings.server_builder(), &listener)?;
        let mut admin_address = None;
        if let Some(address) = settings.admin.0 {
            let admin = raincheck::listen(address).context("admin port (set by --admin)")?;
            admin_address = Some(admin.local_addr()?);
            server = server.admin(admin);
        }
        tokio::spawn(reloader.watch_files(server.control())?);
        let server = build(server)?;
        let address = listener.address()?;
        // First polled after the server has validated its settings and started.
        let shutdown = async {
            let shutdown = signals.mark_serving();
            let admin = admin_address.map(tracing::field::display);
            tracing::info!(%address, admin, "listening");
            systemd::notify_ready();
            shutdown.await;
            systemd::notify_stopping();
        };
        listener.serve(server, shutdown).await
    });
    // Tasks that handlers spawned must not keep the process alive past the drain grace period.
    runtime.shutdown_background();
    result
}

/// The usual soft limit of 1,024 is far below the default `max_connections`.
fn raise_open_file_limit() {
    let maximum = getrlimit(Resource::Nofile).maximum;
    if let Err(error) = setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum }) {
        tracing::debug!(%error, "cannot raise the limit on open files");
    }
}
