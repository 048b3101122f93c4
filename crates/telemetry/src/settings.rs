//! The settings that the `OTEL_*` variables configure.
//!
//! The SDK reads some of them too, but it is case-sensitive and ignores most invalid values
//! silently, so every value is parsed here and passed to it explicitly.

use std::time::Duration;

use opentelemetry_sdk::{metrics::Temporality, trace::Sampler};

use crate::{
    signal::{ExporterSettings, Signal},
    variables::{MAX_INTEGER, Variables},
};

/// The SDK allocates the whole queue at start-up, and a failed allocation aborts the process.
const MAX_QUEUE_SIZE: u64 = 1 << 20;

#[derive(Debug, Default)]
pub(crate) struct Settings {
    pub(crate) traces: Option<TraceSettings>,
    pub(crate) metrics: Option<MetricSettings>,
}

#[derive(Debug)]
pub(crate) struct TraceSettings {
    pub(crate) exporter: ExporterSettings,
    pub(crate) sampler: Sampler,
    pub(crate) queue_size: usize,
    pub(crate) batch_size: usize,
    pub(crate) schedule_delay: Duration,
}

#[derive(Debug)]
pub(crate) struct MetricSettings {
    pub(crate) exporter: ExporterSettings,
    pub(crate) interval: Duration,
    pub(crate) temporality: Temporality,
}

impl Settings {
    pub(crate) fn read(variables: &mut Variables) -> Self {
        if variables.parse_boolean(&["OTEL_SDK_DISABLED"]) {
            return Self::default();
        }
        let traces = TraceSettings::read(variables);
        let metrics = MetricSettings::read(variables);
        if traces.is_some() || metrics.is_some() {
            let name = "OTEL_RESOURCE_ATTRIBUTES";
            for entry in variables.parse_list(name).iter().filter(|entry| !entry.contains('=')) {
                variables.warn_ignored(name, entry, "KEY=VALUE");
            }
        }
        Self { traces, metrics }
    }
}

impl TraceSettings {
    fn read(variables: &mut Variables) -> Option<Self> {
        let exporter = Signal::TRACES.read_settings(variables)?;
        for propagator in variables.parse_list("OTEL_PROPAGATORS") {
            if !propagator.eq_ignore_ascii_case("tracecontext") {
                variables.warn_ignored("OTEL_PROPAGATORS", &propagator, "tracecontext");
            }
        }
        // The SDK applies these correctly, but does not warn.
        for kind in ["ATTRIBUTE", "EVENT", "LINK"] {
            variables
                .parse_integer(&[format!("OTEL_SPAN_{kind}_COUNT_LIMIT")], 0..=u32::MAX.into());
        }
        let queue_size = variables.parse_integer(&["OTEL_BSP_MAX_QUEUE_SIZE"], 1..=MAX_QUEUE_SIZE);
        let queue_size = queue_size.unwrap_or(2048);
        let batch_size =
            variables.parse_integer(&["OTEL_BSP_MAX_EXPORT_BATCH_SIZE"], 1..=MAX_INTEGER);
        let schedule_delay = variables.parse_interval("OTEL_BSP_SCHEDULE_DELAY");
        warn_unsupported_timeout(variables, "OTEL_BSP_EXPORT_TIMEOUT");
        Some(Self {
            exporter,
            sampler: parse_sampler(variables),
            queue_size: queue_size as usize,
            batch_size: batch_size.unwrap_or(512).min(queue_size) as usize,
            schedule_delay: schedule_delay.unwrap_or(Duration::from_secs(5)),
        })
    }
}

impl MetricSettings {
    fn read(variables: &mut Variables) -> Option<Self> {
        let exporter = Signal::METRICS.read_settings(variables)?;
        let interval = variables.parse_interval("OTEL_METRIC_EXPORT_INTERVAL");
        warn_unsupported_timeout(variables, "OTEL_METRIC_EXPORT_TIMEOUT");
        let temporality = variables.parse_keyword(
            &["OTEL_EXPORTER_OTLP_METRICS_TEMPORALITY_PREFERENCE"],
            &[
                ("cumulative", Temporality::Cumulative),
                ("delta", Temporality::Delta),
                ("lowmemory", Temporality::LowMemory),
            ],
        );
        Some(Self {
            exporter,
            interval: interval.unwrap_or(Duration::from_secs(60)),
            temporality: temporality.unwrap_or_default(),
        })
    }
}

/// The SDK's export threads have no timeout other than the exporter's.
fn warn_unsupported_timeout(variables: &mut Variables, name: &str) {
    if let Some((_, value)) = variables.find_first(&[name]) {
        variables
            .add_warning(format!("{name}: ignoring {value:?}; set OTEL_EXPORTER_OTLP_TIMEOUT"));
    }
}

fn parse_sampler(variables: &mut Variables) -> Sampler {
    #[derive(Clone, Copy)]
    enum Root {
        On,
        Off,
        Ratio,
    }
    let samplers = [
        ("always_on", (false, Root::On)),
        ("always_off", (false, Root::Off)),
        ("traceidratio", (false, Root::Ratio)),
        ("parentbased_always_on", (true, Root::On)),
        ("parentbased_always_off", (true, Root::Off)),
        ("parentbased_traceidratio", (true, Root::Ratio)),
    ];
    let (is_parent_based, root) =
        variables.parse_keyword(&["OTEL_TRACES_SAMPLER"], &samplers).unwrap_or((true, Root::On));
    let root = match root {
        Root::On => Sampler::AlwaysOn,
        Root::Off => Sampler::AlwaysOff,
        Root::Ratio => {
            let parse =
                |value: &str| value.parse().ok().filter(|ratio| (0.0..=1.0).contains(ratio));
            let ratio =
                variables.parse_first(&["OTEL_TRACES_SAMPLER_ARG"], "a number from 0 to 1", parse);
            Sampler::TraceIdRatioBased(ratio.unwrap_or(1.0))
        }
    };
    if is_parent_based { Sampler::ParentBased(Box::new(root)) } else { root }
}

#[cfg(test)]
mod tests;
