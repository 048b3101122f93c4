//! Diagnostic logging.

use std::{env, fs::OpenOptions, io, path::Path, sync::Arc};

use anyhow::{Context, Result};

use raincheck_telemetry::{Telemetry, raincheck_span_filter};
use tracing::Level;
use tracing_subscriber::{
    filter::{FilterExt, Targets, filter_fn},
    fmt::{self, writer::BoxMakeWriter},
    prelude::*,
};

use super::output::warn;

/// Has the same syntax as the servers' `--log-level`.
const LOG_LEVEL_VARIABLE: &str = "RAINCHECK_LOG_LEVEL";

/// Installs the subscriber for logs and for the spans that `telemetry` exports. If neither is
/// enabled there is no subscriber, and a log statement costs one atomic load. `debug_file` enables
/// debug logs, and receives them instead of standard error.
pub(super) fn install_subscriber(
    telemetry: Option<&Telemetry>,
    debug_file: Option<&Path>,
) -> Result<()> {
    let debug_filter = debug_file.map(|_| Targets::new().with_default(Level::DEBUG));
    let Some(log_filter) = debug_filter.or_else(read_log_filter) else {
        telemetry.into_iter().for_each(Telemetry::install);
        return Ok(());
    };
    let writer = match debug_file {
        Some(path) => {
            let file = OpenOptions::new().create(true).append(true).open(path);
            BoxMakeWriter::new(Arc::new(
                file.with_context(|| format!("cannot write {}", path.display()))?,
            ))
        }
        None => BoxMakeWriter::new(io::stderr),
    };
    // Dependencies are excluded, because the OTLP exporter's `h2` logs its headers, with credentials.
    // Without the level hint, this filter would discard the hint of `log_filter`.
    let own_events =
        filter_fn(|metadata| metadata.is_event() && metadata.target().starts_with("raincheck"))
            .with_max_level_hint(Level::TRACE);
    let logs = fmt::layer().with_ansi(false).with_writer(writer).log_internal_errors(false);
    let spans = telemetry
        .and_then(Telemetry::layer)
        .map(|layer| layer.with_filter(raincheck_span_filter()));
    tracing_subscriber::registry()
        .with(logs.with_filter(log_filter.and(own_events)))
        .with(spans)
        .init();
    Ok(())
}

fn read_log_filter() -> Option<Targets> {
    let value = env::var(LOG_LEVEL_VARIABLE).ok().filter(|value| !value.is_empty())?;
    let warn_invalid =
        |error: &_| warn(&format!("warning: ignoring {LOG_LEVEL_VARIABLE}={value:?}: {error}"));
    value.parse::<Targets>().inspect_err(warn_invalid).ok()
}
