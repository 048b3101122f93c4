//! Logging to standard error, as text or JSON, with trace IDs and a reloadable level.

use std::io::{IsTerminal, stderr};

use clap::ValueEnum;
use opentelemetry::Context;
use raincheck_telemetry::{Telemetry, raincheck_span_filter};
use raincheck_wire::trace::trace_id;
use tracing::{Event, Level, Metadata, level_filters::LevelFilter};
use tracing_appender::non_blocking::{NonBlockingBuilder, WorkerGuard};
use tracing_subscriber::{
    Registry,
    filter::{FilterExt, Targets, filter_fn},
    fmt::{
        self, FmtContext, FormatEvent,
        format::{DefaultFields, Writer},
    },
    prelude::*,
    reload,
};

/// Lines beyond this backlog are dropped, so that a stalled log reader cannot block the server.
const MAX_BUFFERED_LINES: usize = 4096;

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub(crate) enum Format {
    Text,
    Json,
}

pub(crate) struct Logging(reload::Handle<Targets, Registry>);

impl Logging {
    /// Installs the global subscriber. Dropping the returned guard flushes the buffered lines.
    pub(crate) fn install(
        format: Format,
        level: &Targets,
        telemetry: &Telemetry,
    ) -> (Self, WorkerGuard) {
        let (level, handle) = reload::Layer::new(level.clone());
        let writer = NonBlockingBuilder::default()
            .buffered_lines_limit(MAX_BUFFERED_LINES)
            .thread_name("rc-log");
        let (writer, guard) = writer.finish(stderr());
        let log_layer = fmt::layer().event_format(EventFormatter(format)).with_writer(writer);
        // Without a hint here, `and` discards the level filter's hint, and every event would be
        // evaluated.
        let event_filter = filter_fn(may_log).with_max_level_hint(Level::TRACE);
        let log_layer = log_layer.with_filter(level.and(event_filter));
        let span_layer = telemetry.layer().map(|layer| layer.with_filter(raincheck_span_filter()));
        tracing_subscriber::registry().with(log_layer).with(span_layer).init();
        (Self(handle), guard)
    }

    pub(crate) fn set_level(&self, level: &Targets) -> anyhow::Result<()> {
        Ok(self.0.reload(level.clone())?)
    }
}

/// Dependencies are capped at `INFO`, whatever the configured level. Below it, the OTLP exporter's h2
/// logs headers with credentials, and tokio-postgres logs stored values.
fn may_log(metadata: &Metadata<'_>) -> bool {
    metadata.is_event()
        && (*metadata.level() <= Level::INFO || metadata.target().starts_with("raincheck"))
}

/// Formats events as `tracing-subscriber` does, and appends the current trace ID.
struct EventFormatter(Format);

impl FormatEvent<Registry, DefaultFields> for EventFormatter {
    fn format_event(
        &self,
        context: &FmtContext<'_, Registry, DefaultFields>,
        mut writer: Writer<'_>,
        event: &Event<'_>,
    ) -> std::fmt::Result {
        let mut line = String::new();
        let line_writer = Writer::new(&mut line);
        match self.0 {
            Format::Text => fmt::format().with_ansi(stderr().is_terminal()).format_event(
                context,
                line_writer,
                event,
            ),
            Format::Json => {
                fmt::format().json().flatten_event(true).format_event(context, line_writer, event)
            }
        }?;
        let line = line.trim_end();
        match (Context::map_current(trace_id), self.0) {
            (None, _) => writeln!(writer, "{line}"),
            (Some(id), Format::Text) => writeln!(writer, "{line} trace_id={id}"),
            (Some(id), Format::Json) => {
                writeln!(writer, r#"{},"trace_id":"{id}"}}"#, &line[..line.len() - 1])
            }
        }
    }
}

/// Parses `LEVEL[,TARGET=LEVEL...]`. [`Targets`] alone would parse a misspelled level as a module
/// name, and log nothing.
pub(crate) fn parse_level(text: &str) -> Result<Targets, String> {
    let hint = "expected off, error, warn, info or debug, then any TARGET=LEVEL";
    let mut levels = text.split(',').map(|part| part.rsplit('=').next().unwrap_or(part));
    let is_level = |level: &str| !level.is_empty() && level.parse::<LevelFilter>().is_ok();
    text.parse().ok().filter(|_| levels.all(is_level)).ok_or_else(|| hint.into())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn global_max_level_follows_configured_level() {
        let level = |text| parse_level(text).unwrap();
        let (logging, _log_guard) =
            Logging::install(Format::Text, &level("info"), &Telemetry::default());
        assert_eq!(LevelFilter::current(), LevelFilter::INFO);
        logging.set_level(&level("debug")).unwrap();
        assert_eq!(LevelFilter::current(), LevelFilter::DEBUG);
    }
}
