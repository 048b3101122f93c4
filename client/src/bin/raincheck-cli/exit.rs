//! Errors, and the exit codes by which scripts distinguish them.

use std::{io, process::ExitCode};

use raincheck_client::{BuildError, StatusExt};
use tonic::{Code, Status};

use crate::output::escape_bytes;

pub(crate) const HELP: &str = "\
Exit codes:
  0  success
  1  any other failure
  2  invalid arguments
  3  the key was not found
  4  conflict: a revision condition failed, a counter holds no number, or a lock was lost
  5  the store was unavailable
  6  nothing changed, or a lock was not acquired, within --max-wait
  7  the store's history no longer reaches the revision of a watch
Otherwise, `lock` exits with the code of its command.";

#[derive(Clone, Copy)]
pub(crate) enum ExitStatus {
    Success = 0,
    Other = 1,
    Usage = 2,
    NotFound = 3,
    Conflict = 4,
    Unavailable = 5,
    Unchanged = 6,
    HistoryGap = 7,
}

pub(crate) struct CliError(pub(crate) ExitStatus, pub(crate) String);

impl CliError {
    /// If the store was unavailable, the message also states whether the write may have been
    /// applied.
    pub(crate) fn from_write_status(status: Status) -> Self {
        let outcome = if status.never_ran() { "was not made" } else { "may have been made" };
        match Self::from(status) {
            Self(exit_status @ ExitStatus::Unavailable, message) => {
                Self(exit_status, format!("{message}; the write {outcome}"))
            }
            error => error,
        }
    }

    pub(crate) fn report(self) -> ExitCode {
        if !matches!(self.0, ExitStatus::Success) {
            eprintln!("raincheck-cli: {}", escape_bytes(self.1.as_bytes()));
        }
        ExitCode::from(self.0 as u8)
    }
}

impl From<Status> for CliError {
    fn from(status: Status) -> Self {
        let exit_status = match status.code() {
            Code::InvalidArgument => ExitStatus::Usage,
            Code::FailedPrecondition => ExitStatus::Conflict,
            Code::Unavailable | Code::DeadlineExceeded | Code::ResourceExhausted => {
                ExitStatus::Unavailable
            }
            _ => ExitStatus::Other,
        };
        let message = Some(status.message()).filter(|message| !message.is_empty());
        Self(exit_status, message.unwrap_or(status.code().description()).into())
    }
}

impl From<BuildError> for CliError {
    fn from(error: BuildError) -> Self {
        Self(ExitStatus::Usage, error.to_string())
    }
}

impl From<io::Error> for CliError {
    fn from(error: io::Error) -> Self {
        // A reader such as `head` closes the pipe early, which is not an error.
        let exit_status = if error.kind() == io::ErrorKind::BrokenPipe {
            ExitStatus::Success
        } else {
            ExitStatus::Other
        };
        Self(exit_status, format!("cannot write the output: {error}"))
    }
}
