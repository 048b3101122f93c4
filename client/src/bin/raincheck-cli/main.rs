//! `raincheck-cli`: reads and writes a `raincheck-store` from the shell.

mod arguments;
mod commands;
mod commit;
mod connection;
mod exit;
mod export;
mod guarded_process;
mod import;
mod lock;
mod output;
mod progress;
mod watch;

use std::process::ExitCode;

use clap::Parser;

#[tokio::main(flavor = "current_thread")]
async fn main() -> ExitCode {
    match commands::run_command(arguments::Arguments::parse()).await {
        Ok(exit_code) => exit_code,
        Err(error) => error.report(),
    }
}
