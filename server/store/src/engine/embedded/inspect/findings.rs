//! The results of inspecting a data directory.

use std::{
    fmt::Display,
    io::{self, ErrorKind},
    path::Path,
};

use crate::engine::embedded::error::Corruption;

#[derive(Default)]
pub(crate) struct Findings {
    pub(crate) corruptions: Vec<Corruption>,
    /// Describes the data that a repair cannot recover.
    pub(crate) losses: Vec<String>,
}

impl Findings {
    pub(super) fn add_corruption(&mut self, path: &Path, cause: impl Display) {
        self.corruptions.push(Corruption { path: path.into(), cause: cause.to_string() });
    }

    /// Records a failed read of `path` as corruption. Returns an error instead if the process lacks
    /// permission or memory.
    pub(super) fn check_read<T>(
        &mut self,
        path: &Path,
        result: io::Result<T>,
    ) -> io::Result<Option<T>> {
        let error = match result {
            Ok(value) => return Ok(Some(value)),
            Err(error) => error,
        };
        match error.kind() {
            ErrorKind::NotFound => self.add_corruption(path, "is missing"),
            ErrorKind::PermissionDenied | ErrorKind::OutOfMemory => {
                return Err(io::Error::new(error.kind(), format!("{}: {error}", path.display())));
            }
            ErrorKind::InvalidData => self.add_corruption(path, format!("is corrupt: {error}")),
            _ => self.add_corruption(path, format!("is unreadable: {error}")),
        }
        Ok(None)
    }
}

/// Creates the error that [`Findings::check_read`] reports as corrupt content.
pub(super) fn create_corruption_error(cause: &str) -> io::Error {
    io::Error::new(ErrorKind::InvalidData, cause)
}
