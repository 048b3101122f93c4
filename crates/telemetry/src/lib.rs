//! Exports traces and metrics over OTLP, configured by the standard `OTEL_*` variables.
//!
//! A signal is exported if it has an endpoint, or `OTEL_TRACES_EXPORTER` or `OTEL_METRICS_EXPORTER`
//! is `otlp`. Export runs on dedicated threads, through a bounded queue that drops spans when it is
//! full, so an unavailable or slow collector delays no call.
//!
//! ```
//! use raincheck_telemetry::Telemetry;
//! use tracing_subscriber::prelude::*;
//!
//! let telemetry = Telemetry::from_env("ledger")?;
//! tracing_subscriber::registry().with(telemetry.layer()).init();
//! // Give `telemetry.sampler()` and `telemetry.meter()` to a server or a channel, and serve.
//! drop(telemetry);
//! # Ok::<(), raincheck_telemetry::Error>(())
//! ```

#[doc(hidden)]
pub mod fuzz;
mod providers;
mod settings;
mod signal;
mod transport;
mod variables;

use std::{
    env,
    io::{self, Write},
    sync::mpsc,
    thread,
    time::Duration,
};

use opentelemetry::{
    metrics::{Meter, MeterProvider},
    trace::TracerProvider,
};
use opentelemetry_sdk::{
    Resource,
    metrics::SdkMeterProvider,
    trace::{Sampler, SdkTracerProvider, ShouldSample},
};
use tokio::runtime::{Builder, Runtime};
use tracing::{Level, Subscriber};
use tracing_subscriber::{Layer, filter::Targets, prelude::*, registry::LookupSpan};

use crate::{
    providers::{build_meter_provider, build_tracer_provider},
    settings::Settings,
    signal::Signal,
    variables::Variables,
};

/// The longest that process exit waits for a collector.
const FLUSH_TIMEOUT: Duration = Duration::from_secs(3);

/// Why export could not be set up.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// The exporter's thread could not be started.
    #[error("cannot start the OTLP thread")]
    Thread(#[from] io::Error),
}

/// The configured exporters, if any. Dropping this flushes them, for at most three seconds.
#[derive(Debug, Default)]
pub struct Telemetry {
    traces: Option<SdkTracerProvider>,
    sampler: Option<Sampler>,
    metrics: Option<SdkMeterProvider>,
    /// Runs the gRPC connections, so that flushing does not depend on the application's runtime.
    runtime: Option<Runtime>,
}

impl Telemetry {
    /// Starts the configured exporters. `service` is the default for `service.name`.
    ///
    /// An invalid or unsupported value is not an error: a warning is written to standard error.
    pub fn from_env(service: &'static str) -> Result<Self, Error> {
        Self::from_env_with_defaults(service, &[])
    }

    /// Like [`from_env`](Self::from_env), with `defaults` as the names and values of variables that
    /// are unset or empty, such as `("OTEL_METRIC_EXPORT_INTERVAL", "1000")`.
    pub fn from_env_with_defaults(
        service: &'static str,
        defaults: &[(&str, &str)],
    ) -> Result<Self, Error> {
        let (telemetry, warnings) = Self::start(service, defaults)?;
        for warning in warnings {
            // `eprintln!` would panic if standard error were a closed pipe.
            let _ = writeln!(io::stderr(), "{service}: warning: {warning}");
        }
        Ok(telemetry)
    }

    /// Like [`from_env`](Self::from_env), but returns the warnings, for an application that logs
    /// them once its subscriber is installed.
    pub fn from_env_with_warnings(service: &'static str) -> Result<(Self, Vec<String>), Error> {
        Self::start(service, &[])
    }

    fn start(
        service: &'static str,
        defaults: &[(&str, &str)],
    ) -> Result<(Self, Vec<String>), Error> {
        let read_variable = |name: &str| {
            let default = defaults.iter().find(|(known, _)| *known == name);
            let value = env::var_os(name).filter(|value| !value.is_empty());
            value.or_else(|| default.map(|(_, value)| value.into()))
        };
        let mut variables = Variables::new(&read_variable);
        let Settings { traces, metrics } = Settings::read(&mut variables);
        let mut telemetry = Self::default();
        let mut warnings = variables.warnings;
        if traces.is_none() && metrics.is_none() {
            return Ok((telemetry, warnings));
        }
        let runtime = Builder::new_multi_thread()
            .worker_threads(1)
            .thread_name("rc-otlp")
            .enable_all()
            .build()?;
        let handle = telemetry.runtime.insert(runtime).handle().clone();
        let _context = handle.enter();

        if let Some(settings) = traces {
            match build_tracer_provider(&settings, build_resource(service)) {
                Ok(provider) => {
                    telemetry.traces = Some(provider);
                    telemetry.sampler = Some(settings.sampler);
                }
                Err(error) => warnings.push(Signal::TRACES.format_disabled(&error.to_string())),
            }
        }
        if let Some(settings) = metrics {
            match build_meter_provider(&settings, build_resource(service)) {
                Ok(provider) => telemetry.metrics = Some(provider),
                Err(error) => warnings.push(Signal::METRICS.format_disabled(&error.to_string())),
            }
        }
        Ok((telemetry, warnings))
    }

    /// A layer that exports `tracing` spans. Filter it, because below `INFO` h2 has a span for
    /// every frame.
    pub fn layer<S>(&self) -> Option<impl Layer<S> + use<S>>
    where
        S: Subscriber + for<'span> LookupSpan<'span>,
    {
        let layer =
            tracing_opentelemetry::layer().with_tracer(self.traces.as_ref()?.tracer("raincheck"));
        Some(
            layer
                .with_location(false)
                .with_threads(false)
                .with_target(false)
                .with_tracked_inactivity(false),
        )
    }

    /// Installs a global subscriber that exports Raincheck's spans, for a process without another.
    pub fn install(&self) {
        if let Some(layer) = self.layer() {
            tracing_subscriber::registry().with(layer.with_filter(raincheck_span_filter())).init();
        }
    }

    /// The sampler that `OTEL_TRACES_SAMPLER` selects. Servers and channels apply it before they
    /// open a span; the layer itself samples every trace that is started.
    pub fn sampler(&self) -> Option<Box<dyn ShouldSample>> {
        Some(Box::new(self.sampler.clone()?))
    }

    /// A meter whose metrics are exported, if metrics are enabled.
    pub fn meter(&self) -> Option<Meter> {
        self.metrics.as_ref().map(|provider| provider.meter("raincheck"))
    }
}

/// A filter for [`Telemetry::layer`] that enables the spans of Raincheck's crates.
pub fn raincheck_span_filter() -> Targets {
    Targets::new().with_target("raincheck", Level::INFO)
}

fn build_resource(service: &'static str) -> Resource {
    let service_name = Resource::builder().build().get(&"service.name".into());
    let is_named = service_name.is_some_and(|name| !name.as_str().starts_with("unknown_service"));
    if is_named { Resource::builder() } else { Resource::builder().with_service_name(service) }
        .build()
}

impl Drop for Telemetry {
    fn drop(&mut self) {
        let Some(runtime) = self.runtime.take() else { return };
        let traces = self.traces.take();
        let metrics = self.metrics.take();
        let (done_sender, done_receiver) = mpsc::channel::<()>();
        // The SDK's timeouts do not cover every blocking operation of `shutdown`.
        thread::spawn(move || {
            let _done_sender = done_sender;
            traces.inspect(|provider| _ = provider.shutdown());
            metrics.inspect(|provider| _ = provider.shutdown());
        });
        let _ = done_receiver.recv_timeout(FLUSH_TIMEOUT);
        runtime.shutdown_background();
    }
}
