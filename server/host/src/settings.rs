//! The settings that all server binaries share.

use std::{num::NonZeroUsize, path::PathBuf, time::Duration};

use bytesize::ByteSize;
use clap::Args;
use raincheck::{Handlers, Limits, Quota, Server};
use tracing_subscriber::filter::Targets;

use crate::{
    access::AccessSettings,
    listener::{Address, OptionalAddress},
    logging,
};

#[derive(Args)]
pub(crate) struct Settings {
    /// Where to serve gRPC: HOST:PORT or unix:PATH
    #[arg(long, value_name = "ADDRESS", default_value = "127.0.0.1:50051")]
    pub(crate) listen: Address,

    /// Where to serve the admin pages: HOST:PORT or off
    #[arg(long, value_name = "ADDRESS", default_value = "127.0.0.1:9464")]
    pub(crate) admin: OptionalAddress,

    /// A TOML file of settings, named like these flags. Flags and variables override it
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,

    /// Threads that read and write connections [default: one per core]
    #[arg(long, value_name = "N", value_parser = parse_positive_integer)]
    io_threads: Option<usize>,

    /// Threads that run handlers. `auto` sizes the pool by their blocking time
    #[arg(long, value_name = "N|auto", default_value = "auto", value_parser = parse_handlers)]
    handlers: Handlers,

    /// Maximum threads for `--handlers auto` [default: 128 per core, 1024 at most]
    #[arg(long, value_name = "N", value_parser = parse_positive_integer)]
    max_handlers: Option<usize>,

    /// Identify callers by this metadata key, which a proxy sets, instead of by address
    #[arg(long, value_name = "KEY")]
    caller_metadata: Option<http::HeaderName>,

    /// Let pages of this origin, such as https://app.example.com, call with gRPC-Web. Repeatable
    #[arg(long, value_name = "ORIGIN", value_delimiter = ',')]
    #[allow(rustdoc::bare_urls, reason = "this is the text of --help")]
    grpc_web_origin: Vec<String>,

    /// Ask each connection to reconnect after about this long, such as 5m [default: never]
    #[arg(long, value_name = "TIME", value_parser = raincheck_wire::duration::parse)]
    max_connection_age: Option<Duration>,

    /// How long to keep serving after SIGTERM, while reporting not ready
    #[arg(long, value_name = "TIME", default_value = "0s", value_parser = raincheck_wire::duration::parse)]
    drain_delay: Duration,

    /// How long in-flight calls may take to finish after the drain delay
    #[arg(long, value_name = "TIME", default_value = "10s", value_parser = raincheck_wire::duration::parse)]
    drain_grace: Duration,

    /// The log format
    #[arg(long, value_name = "FORMAT", default_value = "text")]
    pub(crate) log_format: logging::Format,

    /// Log calls that take this long, with their phases, at most one per second
    #[arg(long, value_name = "TIME", default_value = "1s", value_parser = raincheck_wire::duration::parse)]
    slow_call: Duration,

    #[command(flatten)]
    pub(crate) access: AccessSettings,

    #[command(flatten)]
    pub(crate) reloadable: ReloadableSettings,
}

#[derive(Args)]
#[command(next_help_heading = "Reloaded on SIGHUP, and when the file changes")]
pub(crate) struct ReloadableSettings {
    /// Maximum calls queued for a handler
    #[arg(long, value_name = "N", default_value_t = Limits::default().queue, value_parser = parse_positive_integer)]
    queue: usize,

    /// Maximum calls between arrival and response, including held calls
    #[arg(long, value_name = "N", default_value_t = Limits::default().max_in_flight, value_parser = parse_positive_integer)]
    max_in_flight: usize,

    /// Maximum open long polls and streams
    #[arg(long, value_name = "N", default_value_t = Limits::default().max_long_lived, value_parser = parse_positive_integer)]
    max_long_lived: usize,

    /// Maximum open connections
    #[arg(long, value_name = "N", default_value_t = Limits::default().max_connections, value_parser = parse_positive_integer)]
    max_connections: usize,

    /// Maximum buffered bytes of requests and unsent responses
    #[arg(long, value_name = "SIZE", default_value_t = ByteSize(Limits::default().max_buffered_bytes as u64))]
    max_buffered_bytes: ByteSize,

    /// The timeout of a call that has no deadline [default: none, but a hold may last only 1m]
    #[arg(long, value_name = "TIME", value_parser = raincheck_wire::duration::parse)]
    default_timeout: Option<Duration>,

    /// A rate for each caller: rate=N/PERIOD[,kind=KIND][,burst=N][,method=NAME][,caller=NAME]. Repeatable
    #[arg(long, value_name = "RULE", value_delimiter = ';')]
    quota: Vec<Quota>,

    /// What to log: a level, then any TARGET=LEVEL, such as raincheck::connections=debug
    #[arg(long, value_name = "LEVEL", default_value = "info", value_parser = logging::parse_level)]
    pub(crate) log_level: Targets,
}

impl Settings {
    pub(crate) fn server_builder(&self) -> Server {
        let handlers = match self.handlers {
            Handlers::Auto { .. } => Handlers::Auto { max: self.max_handlers },
            fixed => fixed,
        };
        let mut server = Server::builder()
            .handlers(handlers)
            .limits(self.reloadable.limits())
            .slow_call(self.slow_call)
            .drain_delay(self.drain_delay)
            .drain_grace(self.drain_grace);
        if let Some(count) = self.io_threads {
            server = server.io_threads(count);
        }
        if let Some(key) = &self.caller_metadata {
            server = server.identify_by_metadata(key.clone());
        }
        if !self.grpc_web_origin.is_empty() {
            server = server.grpc_web(&self.grpc_web_origin);
        }
        if let Some(age) = self.max_connection_age {
            server = server.max_connection_age(age);
        }
        server
    }
}

impl ReloadableSettings {
    pub(crate) fn limits(&self) -> Limits {
        Limits {
            max_connections: self.max_connections,
            queue: self.queue,
            max_in_flight: self.max_in_flight,
            max_long_lived: self.max_long_lived,
            max_buffered_bytes: self.max_buffered_bytes.as_u64().try_into().unwrap_or(usize::MAX),
            default_timeout: self.default_timeout.unwrap_or(Limits::default().default_timeout),
            quotas: self.quota.clone(),
        }
    }
}

fn parse_positive_integer(text: &str) -> Result<usize, &'static str> {
    text.parse().map(NonZeroUsize::get).map_err(|_| "expected a whole number of at least 1")
}

fn parse_handlers(text: &str) -> Result<Handlers, &'static str> {
    match text {
        "auto" => Ok(Handlers::default()),
        _ => parse_positive_integer(text)
            .map(Handlers::Fixed)
            .map_err(|_| "expected auto or a number of at least 1"),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// clap derives flags from field names, and the environment variables and file keys follow.
    #[test]
    fn flag_names_are_stable() {
        let command = Settings::augment_args(clap::Command::new("test"));
        let flags: Vec<_> = command.get_arguments().filter_map(clap::Arg::get_long).collect();
        let expected = [
            "listen",
            "admin",
            "config",
            "io-threads",
            "handlers",
            "max-handlers",
            "caller-metadata",
            "grpc-web-origin",
            "max-connection-age",
            "drain-delay",
            "drain-grace",
            "log-format",
            "slow-call",
            "tls-cert",
            "tls-key",
            "tls-client-ca",
            "token-file",
            "access",
            "allow-anonymous",
            "allow-plaintext",
            "queue",
            "max-in-flight",
            "max-long-lived",
            "max-connections",
            "max-buffered-bytes",
            "default-timeout",
            "quota",
            "log-level",
        ];
        assert_eq!(flags, expected);
    }
}
