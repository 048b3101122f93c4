//! ghz's flags that have no effect here.

use std::time::Duration;

use raincheck_wire::duration;

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
enum DurationStop {
    Close,
    Wait,
    Ignore,
}

#[derive(clap::Args)]
#[command(next_help_heading = "ghz's flags without effect")]
pub(super) struct IgnoredArgs {
    /// Failed calls are always counted
    #[arg(long)]
    count_errors: bool,
    /// Templates are always expanded for each message
    #[arg(long)]
    stream_dynamic_messages: bool,
    /// A template function costs nothing unless it is used
    #[arg(long)]
    disable_template_functions: bool,
    /// Calls in flight at the end always finish, as with wait
    #[arg(long, value_name = "ACTION", ignore_case = true)]
    duration_stop: Option<DurationStop>,
    /// Calls are always distributed over the connections, as with round_robin
    #[arg(long, value_name = "NAME")]
    lb_strategy: Option<String>,
    /// No keepalive pings are sent
    #[arg(long, value_name = "TIME", value_parser = duration::parse)]
    keepalive: Option<Duration>,
}

impl IgnoredArgs {
    /// Describes each flag that requests a behaviour other than the actual one.
    pub(super) fn list_warnings(&self) -> impl Iterator<Item = &'static str> {
        let warnings = [
            (
                self.duration_stop.is_some_and(|action| action != DurationStop::Wait),
                "--duration-stop is ignored; calls in flight at the end finish",
            ),
            (
                self.lb_strategy.as_ref().is_some_and(|name| name != "round_robin"),
                "--lb-strategy is ignored; calls are distributed over the target's addresses",
            ),
            (self.keepalive.is_some(), "--keepalive is ignored; no pings are sent"),
        ];
        warnings.into_iter().filter_map(|(applies, warning)| applies.then_some(warning))
    }
}
