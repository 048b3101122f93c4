//! One database connection, which qualifies the table names in every statement with the schema.

use std::{borrow::Cow, sync::Arc, time::Duration};

use tokio::{task::AbortHandle, time::timeout};
use tokio_postgres::{
    Client, Error, Row, SimpleQueryMessage,
    types::{ToSql, Type},
};

use super::error::describe_error;
use crate::engine_api::EngineError;

/// PostgreSQL truncates a longer identifier.
const MAX_SCHEMA_NAME_BYTES: usize = 63;

/// The prefix of every table name of the store.
const TABLE_PREFIX: &str = "raincheck_";

type Arguments<'a> = &'a [(&'a (dyn ToSql + Sync), Type)];

/// The quoted name of the tables' schema. If it is `None`, the session's `search_path` applies.
#[derive(Clone)]
pub(super) struct Schema(Option<Arc<str>>);

impl Schema {
    /// The name is limited to characters that need no escaping in an identifier or a literal.
    pub(super) fn new(name: Option<&str>) -> Result<Self, String> {
        let Some(name) = name else { return Ok(Self(None)) };
        let is_allowed = |byte: u8| byte.is_ascii_alphanumeric() || b"_-".contains(&byte);
        if !(1..=MAX_SCHEMA_NAME_BYTES).contains(&name.len()) || !name.bytes().all(is_allowed) {
            return Err(format!(
                "the schema name {name:?} must be 1 to {MAX_SCHEMA_NAME_BYTES} ASCII letters, \
                 digits, underscores or hyphens"
            ));
        }
        Ok(Self(Some(format!("\"{name}\"").into())))
    }

    pub(super) fn quoted_name(&self) -> Option<&str> {
        self.0.as_deref()
    }

    fn qualify_tables<'a>(&self, sql: &'a str) -> Cow<'a, str> {
        match &self.0 {
            Some(name) => sql.replace(TABLE_PREFIX, &format!("{name}.{TABLE_PREFIX}")).into(),
            None => sql.into(),
        }
    }
}

/// Dropping it closes the connection, which rolls back any open transaction.
pub(super) struct Connection {
    client: Client,
    driver: AbortHandle,
    schema: Schema,
    /// The URL that the connection was opened with.
    pub(super) url: Arc<str>,
}

impl Connection {
    pub(super) fn new(client: Client, driver: AbortHandle, schema: Schema, url: Arc<str>) -> Self {
        Self { client, driver, schema, url }
    }

    pub(super) fn is_closed(&self) -> bool {
        self.client.is_closed()
    }

    pub(super) async fn query(
        &self,
        sql: &str,
        arguments: Arguments<'_>,
    ) -> Result<Vec<Row>, Error> {
        self.client.query_typed(&self.schema.qualify_tables(sql), arguments).await
    }

    pub(super) async fn query_one(
        &self,
        sql: &str,
        arguments: Arguments<'_>,
    ) -> Result<Row, Error> {
        self.client.query_typed_one(&self.schema.qualify_tables(sql), arguments).await
    }

    /// Returns the number of rows that `sql` changed.
    pub(super) async fn execute(&self, sql: &str, arguments: Arguments<'_>) -> Result<u64, Error> {
        self.client.execute_typed(&self.schema.qualify_tables(sql), arguments).await
    }

    /// Runs several statements in one round trip.
    pub(super) async fn run_script(&self, sql: &str) -> Result<Vec<SimpleQueryMessage>, Error> {
        self.client.simple_query(&self.schema.qualify_tables(sql)).await
    }

    /// Creates the schema if it is named and missing. Checking first lets a role without the
    /// CREATE privilege use one that exists.
    pub(super) async fn create_schema(&self) -> Result<(), Error> {
        let Some(name) = self.schema.quoted_name() else { return Ok(()) };
        let sql = format!(
            "DO $$ BEGIN IF to_regnamespace('{name}') IS NULL THEN CREATE SCHEMA {name}; END IF; END $$"
        );
        self.client.batch_execute(&sql).await
    }
}

impl Drop for Connection {
    fn drop(&mut self) {
        // Otherwise the driver task would wait for outstanding responses, which may never arrive.
        self.driver.abort();
    }
}

pub(super) async fn with_timeout<T>(
    duration: Duration,
    operation: impl Future<Output = Result<T, EngineError>>,
) -> Result<T, EngineError> {
    let timeout_error = |_| Err(EngineError::Database(format!("no response within {duration:?}")));
    timeout(duration, operation).await.unwrap_or_else(timeout_error)
}

impl From<Error> for EngineError {
    fn from(error: Error) -> Self {
        Self::Database(describe_error(&error))
    }
}
