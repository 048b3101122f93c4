//! Converts driver and task failures to the engine's errors.

use std::error::Error;

use crate::engine_api::EngineError;

pub(super) fn task_stopped_error<E>(_: E) -> EngineError {
    EngineError::Database("the database task stopped before returning a result".into())
}

/// Omits the database error's detail field, which may quote a row.
pub(super) fn describe_error(error: &tokio_postgres::Error) -> String {
    match (error.as_db_error(), error.source()) {
        (Some(database_error), _) => database_error.message().into(),
        (None, Some(source)) => format!("{error}: {source}"),
        (None, None) => error.to_string(),
    }
}
