//! The errors that an engine returns.

/// Why an engine operation failed.
#[derive(Clone, Debug, thiserror::Error)]
pub enum EngineError {
    /// A read failed. Nothing was written, and a retry is safe.
    #[error("the store could not read its data: {0}")]
    Read(String),
    /// A write failed and may or may not be durable. No further write may be attempted.
    #[error("the store could not write its data: {0}")]
    Write(String),
    /// The disk is almost full. Nothing was written, and a retry is safe.
    #[error(
        "the store refuses writes while its disk is full: {available_bytes} bytes are available, \
         and it needs {required_bytes}"
    )]
    DiskFull {
        /// The free space of the data directory's file system.
        available_bytes: u64,
        /// The size of the batch, and the space reserved for the engine's background work.
        required_bytes: u64,
    },
    /// The database is unavailable or returned an error. Nothing was written, and a retry is safe.
    #[error("the store cannot use its database: {0}")]
    Database(String),
    /// The commit may or may not be durable. The database stays consistent, so writes may continue.
    #[error("the database did not confirm the commit: {0}")]
    Unconfirmed(String),
}

impl EngineError {
    /// The message, without the prefix of [`Self::Database`].
    pub(crate) fn into_cause(self) -> String {
        match self {
            Self::Database(cause) => cause,
            other => other.to_string(),
        }
    }
}

impl From<EngineError> for tonic::Status {
    fn from(error: EngineError) -> Self {
        Self::unavailable(error.to_string())
    }
}
