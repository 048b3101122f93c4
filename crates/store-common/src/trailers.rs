//! The names of the trailers that describe a failed write.

/// The revision of the key whose condition failed.
pub const CURRENT_REVISION: &str = "raincheck-current-revision";

/// The index of the write at which a Commit failed.
pub const FAILED_WRITE: &str = "raincheck-failed-write";
