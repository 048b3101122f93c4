//! Rewrites the forms of arguments that ghz accepts and `clap` does not.

use std::ffi::OsString;

use clap::{Arg, ArgAction, Command};
use raincheck_wire::duration;

/// The flags for which zero means the same as omitting them. `--rate 0` stays an error, because a
/// script that computes a rate of zero does not expect an unlimited one.
const ZERO_MEANS_UNSET: [&str; 23] = [
    "-r",
    "--rps",
    "-n",
    "--total",
    "--connections",
    "-z",
    "--duration",
    "-x",
    "--max-duration",
    "--stream-call-count",
    "--stream-call-duration",
    "--load-start",
    "--load-step",
    "--load-end",
    "--load-step-duration",
    "--load-max-duration",
    "--concurrency-start",
    "--concurrency-step",
    "--concurrency-end",
    "--concurrency-step-duration",
    "--concurrency-max-duration",
    "--keepalive",
    "--cpus",
];

pub(super) struct NormalizedArguments<'a> {
    pub(super) arguments: Vec<OsString>,
    /// The flags that were removed because their value was zero or `false`.
    pub(super) unset_flags: Vec<&'a Arg>,
}

/// Accepts `--switch=true`, `--switch=false`, `--no-switch`, and zero for "unset".
pub(super) fn normalize_arguments(
    command: &Command,
    arguments: impl IntoIterator<Item = OsString>,
) -> NormalizedArguments<'_> {
    let mut normalized = NormalizedArguments { arguments: Vec::new(), unset_flags: Vec::new() };
    let mut arguments = arguments.into_iter().peekable();
    while let Some(argument) = arguments.next() {
        let (name, value) = split_flag(argument.to_str().unwrap_or_default());
        if let Some((flag, is_enabled)) = parse_switch(command, name, value) {
            match (is_enabled, flag.get_long()) {
                (true, _) => normalized.arguments.push(name.into()),
                // Unlike here, TLS is ghz's default.
                (false, Some("insecure")) => normalized.arguments.push("--tls".into()),
                (false, _) => normalized.unset_flags.push(flag),
            }
        } else if ZERO_MEANS_UNSET.contains(&name)
            && value.map_or_else(
                || arguments.next_if(|next| next.to_str().is_some_and(is_zero)).is_some(),
                is_zero,
            )
        {
            normalized.unset_flags.extend(find_flag(command, name));
        } else {
            normalized.arguments.push(argument);
        }
    }
    normalized
}

/// Splits `--name=value`, `-n=value` or `-nvalue`.
fn split_flag(argument: &str) -> (&str, Option<&str>) {
    match argument.split_at_checked(2) {
        Some(("--", _)) => {
            argument.split_once('=').map_or((argument, None), |(name, value)| (name, Some(value)))
        }
        Some((name, value)) if !value.is_empty() => (name, Some(value.trim_start_matches('='))),
        _ => (argument, None),
    }
}

/// Finds `--name` or `-n`.
fn find_flag<'a>(command: &'a Command, name: &str) -> Option<&'a Arg> {
    let name = name.strip_prefix('-')?;
    command.get_arguments().find(|flag| match name.strip_prefix('-') {
        Some(long) => list_long_names(flag).any(|known| known == long),
        None => flag.get_short().is_some_and(|short| name.chars().eq([short])),
    })
}

pub(super) fn list_long_names(flag: &Arg) -> impl Iterator<Item = &str> {
    flag.get_long().into_iter().chain(flag.get_all_aliases().into_iter().flatten())
}

pub(super) fn is_switch(flag: &Arg) -> bool {
    matches!(flag.get_action(), ArgAction::SetTrue)
}

/// Returns the switch and its state, if the argument states one explicitly.
fn parse_switch<'a>(
    command: &'a Command,
    name: &str,
    value: Option<&str>,
) -> Option<(&'a Arg, bool)> {
    let (flag, is_enabled) = match value {
        Some(value) => (find_flag(command, name)?, value.parse().ok()?),
        None => (find_flag(command, &format!("--{}", name.strip_prefix("--no-")?))?, false),
    };
    is_switch(flag).then_some((flag, is_enabled))
}

fn is_zero(value: &str) -> bool {
    value == "0" || duration::parse(value).is_ok_and(|duration| duration.is_zero())
}
