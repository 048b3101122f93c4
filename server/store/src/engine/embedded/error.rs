//! Errors from opening, verifying or repairing a data directory.

use std::{
    io,
    path::{Path, PathBuf},
};

use super::layout::format_root_cause;
use crate::engine_api::EngineError;

/// Why a data directory cannot be used.
#[derive(Debug, thiserror::Error)]
#[error("cannot use the data directory {}: {kind}", path.display())]
pub struct OpenError {
    path: PathBuf,
    kind: OpenErrorKind,
}

impl OpenError {
    pub(super) fn new(path: &Path, kind: OpenErrorKind) -> Self {
        Self { path: std::path::absolute(path).unwrap_or_else(|_| path.into()), kind }
    }
}

#[derive(Debug, thiserror::Error)]
pub(super) enum OpenErrorKind {
    #[error("another raincheck-store is using it")]
    Locked,
    #[error("it has format {0}, and this raincheck-store reads only formats 1 and 2")]
    OtherFormat(u32),
    #[error("it has no FORMAT file and no fjall directory")]
    Uninitialized,
    #[error(
        "its fjall directory, which holds all the data, is missing; move it back, or restore a \
         backup into a new data directory"
    )]
    NoDatabase,
    #[error("{0}; no file was changed; run `raincheck-store verify` or `raincheck-store repair`")]
    Corrupt(Corruption),
    #[error(transparent)]
    Io(#[from] io::Error),
    #[error(transparent)]
    Engine(#[from] EngineError),
    #[error("{0}")]
    Database(String),
}

impl From<fjall::Error> for OpenErrorKind {
    fn from(error: fjall::Error) -> Self {
        Self::Database(format_root_cause(&error))
    }
}

/// A file of the data directory that is corrupt or missing.
#[derive(Debug, thiserror::Error)]
#[error("{} {cause}", path.display())]
pub struct Corruption {
    pub(super) path: PathBuf,
    pub(super) cause: String,
}
