//! The `raincheck-load` command.

mod arguments;
mod calls;
mod compare;
mod config_file;
mod connection;
mod dry_run;
mod exit;
mod ghz;
mod load;
mod logging;
mod merge;
mod output;
mod parse;
mod run;
mod search;
mod stages;

use std::{ffi::OsString, process::ExitCode};

use anyhow::{Result, ensure};
use clap::{CommandFactory, Parser, Subcommand};
pub(crate) use parse::parse_ratio;
use raincheck_wire::text::escape_control_characters;

use self::{exit::Exit, output::warn};
use crate::{load::Load, request::Metadata};

const EXAMPLES: &str = "\
Examples:
  raincheck-load localhost:50051
  raincheck-load localhost:50051 --call pkg.Service/Get --data '{\"id\": \"{{counter}}\"}' --rate 1000
  raincheck-load localhost:50051 --call pkg.Service/Get --check 'response.count > 0'
  raincheck-load --config test.toml
  raincheck-load localhost:50051 --call pkg.Service/Get --find-capacity --threshold 'p99<20ms'

Exit codes: 0 success; 1 threshold breached, no call succeeded or server lost; 2 set-up error;
3 invalid run; 130 interrupted.";

/// A load tester for any gRPC service.
#[derive(Parser)]
#[command(name = "raincheck-load", version, after_help = EXAMPLES)]
#[command(
    args_conflicts_with_subcommands = true,
    arg_required_else_help = true,
    disable_help_subcommand = true,
    disable_version_flag = true
)]
struct Cli {
    #[command(subcommand)]
    command: Option<Command>,
    #[command(flatten)]
    run: run::RunArgs,
    /// Print version
    #[arg(short = 'V', short_alias = 'v', long, action = clap::ArgAction::Version, help_heading = None::<&str>)]
    version: (),
}

#[derive(Subcommand)]
enum Command {
    /// Show two JSON reports side by side, and optionally fail on a regression.
    Compare(compare::CompareArgs),
    /// Merge the JSON reports of concurrent runs, such as from several machines.
    Merge(merge::MergeArgs),
}

/// Runs the command line in `arguments`, whose first item is the binary's name.
pub fn main(arguments: impl IntoIterator<Item = OsString>) -> ExitCode {
    ExitCode::from(run_command(arguments).unwrap_or_else(|error| {
        warn(&format!("error: {}", escape_control_characters(&format!("{error:#}"))));
        Exit::SetupError
    }) as u8)
}

fn run_command(arguments: impl IntoIterator<Item = OsString>) -> Result<Exit> {
    let expanded = config_file::expand_arguments(Cli::command(), arguments)?;
    let mut cli = Cli::parse_from(expanded.arguments);
    cli.run.calls.embedded_scenario = expanded.embedded_scenario;
    match cli.command {
        None => cli.run.run(),
        Some(Command::Compare(arguments)) => arguments.run(),
        Some(Command::Merge(arguments)) => arguments.run(),
    }
}

/// Parses the load and metadata from `arguments`. Fails if a flag names a file to read.
pub(crate) fn parse_without_files<'a>(
    arguments: impl Iterator<Item = &'a str>,
) -> Result<(Load, Metadata)> {
    let arguments = ["raincheck-load"].into_iter().chain(arguments).map(OsString::from);
    let arguments = arguments::normalize_arguments(&Cli::command(), arguments).arguments;
    let run = Cli::try_parse_from(arguments)?.run;
    ensure!(run.calls.input_files().is_empty(), "the flags name a file");
    Ok((run.load.build_load()?, run.calls.load_metadata()?))
}
