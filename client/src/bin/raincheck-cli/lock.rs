//! The `lock` command, which runs a child process while it holds a lock.

use std::{
    ffi::OsString,
    io,
    os::unix::process::ExitStatusExt,
    process::{self, Command, ExitCode},
    time::Duration,
};

use raincheck_client::store::Store;
use rustix::process::Signal;
use tokio::signal::unix::{SignalKind, signal};

use crate::{
    exit::{CliError, ExitStatus},
    guarded_process::GuardedProcess,
};

/// Returns the exit code of `command`, which is not empty.
pub(crate) async fn run_with_lock(
    store: &Store,
    key: &str,
    ttl: Duration,
    max_wait: Duration,
    command: &[OsString],
) -> Result<ExitCode, CliError> {
    let owner = format!("raincheck-cli, process {}", process::id());
    let Some(lock) = store.try_lock(key, owner, ttl, max_wait).await? else {
        return Err(CliError(
            ExitStatus::Unchanged,
            format!("the lock \"{key}\" is held by another client"),
        ));
    };
    let map_run_error = |error| {
        CliError(ExitStatus::Other, format!("cannot run {}: {error}", command[0].display()))
    };
    let run = async {
        let mut signals = Signals::listen().map_err(map_run_error)?;
        let mut child = GuardedProcess::spawn(
            Command::new(&command[0])
                .args(&command[1..])
                .env("RAINCHECK_FENCING_TOKEN", lock.token().to_string()),
        )
        .map_err(map_run_error)?;
        match lock.run_while_held(signals.forward_until_exit(&mut child)).await {
            Ok(status) => status.map_err(map_run_error),
            Err(cause) => {
                // The loss is reported a fifth of the TTL early, and this uses half of that time.
                child.terminate(ttl / 10).await;
                Err(CliError(
                    ExitStatus::Conflict,
                    format!("{}; the command was terminated", cause.message()),
                ))
            }
        }
    };
    let result = run.await;
    let released = lock.release().await;
    let status = result?;
    match released {
        Ok(true) => {}
        Ok(false) => {
            return Err(CliError(
                ExitStatus::Conflict,
                "the lock was lost before the command exited".into(),
            ));
        }
        Err(status) => {
            eprintln!("raincheck-cli: the lock remains until it expires: {}", status.message())
        }
    }
    // Shells report a signal in the same way.
    Ok(ExitCode::from(
        status.code().or(status.signal().map(|number| 128 + number)).unwrap_or(1) as u8
    ))
}

/// While these are handled, this process outlives its child, and so releases the lock.
struct Signals {
    child: tokio::signal::unix::Signal,
    hangup: tokio::signal::unix::Signal,
    interrupt: tokio::signal::unix::Signal,
    terminate: tokio::signal::unix::Signal,
}

impl Signals {
    fn listen() -> io::Result<Self> {
        Ok(Self {
            child: signal(SignalKind::child())?,
            hangup: signal(SignalKind::hangup())?,
            interrupt: signal(SignalKind::interrupt())?,
            terminate: signal(SignalKind::terminate())?,
        })
    }

    async fn forward_until_exit(
        &mut self,
        child: &mut GuardedProcess,
    ) -> io::Result<process::ExitStatus> {
        loop {
            if let Some(status) = child.try_wait()? {
                return Ok(status);
            }
            let signal = tokio::select! {
                _ = self.child.recv() => continue,
                _ = self.hangup.recv() => Signal::HUP,
                _ = self.interrupt.recv() => Signal::INT,
                _ = self.terminate.recv() => Signal::TERM,
            };
            child.send_signal(signal);
        }
    }
}
