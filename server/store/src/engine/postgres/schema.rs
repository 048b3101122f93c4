//! Creates and migrates the tables. An advisory lock serializes replicas that start concurrently.
//!
//! During a rolling upgrade, replicas of the previous version are running. A migration must either
//! keep their statements correct or make them fail.

use std::time::Duration;

use tokio::time::{Instant, sleep};
use tokio_postgres::error::SqlState;

use super::{connection::Connection, head::Head};
use crate::engine_api::EngineError;

/// The schema version is the number of migrations that have been applied.
const MIGRATIONS: &[&str] = &[
    include_str!("migrations/1.sql"),
    include_str!("migrations/2.sql"),
    include_str!("migrations/3.sql"),
];

/// The lock id is "rainchec" in ASCII. `lock_timeout` ends the wait of a session whose replica has
/// already timed out.
const BEGIN: &str = "
    BEGIN ISOLATION LEVEL READ COMMITTED;
    SET LOCAL idle_in_transaction_session_timeout = '10s';
    SET LOCAL lock_timeout = '20s';
    SELECT pg_advisory_xact_lock(8241984707309495651)";

/// Running replicas queue behind a migration that waits for a table, so it waits only briefly. Two
/// such waits end before PostgreSQL's default `deadlock_timeout`, which would fail either side.
const LIMIT_TABLE_WAIT: &str = "SET LOCAL lock_timeout = '400ms';";

/// The time for which running replicas have the tables to themselves between two attempts.
const RETRY_DELAY: Duration = Duration::from_secs(1);

/// Checking first lets a role without the CREATE privilege use existing tables.
const CREATE_VERSION_TABLE: &str = "
    DO $$ BEGIN
        IF to_regclass('raincheck_schema') IS NULL THEN
            CREATE TABLE raincheck_schema (version integer NOT NULL);
            INSERT INTO raincheck_schema VALUES (0);
        END IF;
    END $$";

/// Fails if a pooler has dropped the `search_path` of the URL's `options`. The store would otherwise
/// use the tables of the default schema, which may be another store's.
pub(super) async fn check_search_path(connection: &Connection) -> Result<(), EngineError> {
    let sql = "SELECT source IN ('client', 'session') FROM pg_settings WHERE name = 'search_path'";
    match connection.query_one(sql, &[]).await?.try_get(0)? {
        true => Ok(()),
        false => Err(EngineError::Database(
            "the search_path in `options` did not reach the database; use --postgres-schema".into(),
        )),
    }
}

/// While the tables are in use, retries until shortly before `deadline`.
pub(super) async fn migrate(
    connection: &Connection,
    deadline: Instant,
) -> Result<Head, EngineError> {
    while !try_migrate(connection).await? {
        if Instant::now() + 2 * RETRY_DELAY >= deadline {
            return Err(EngineError::Database(
                "its tables cannot be migrated while a long transaction, such as an export or \
                 pg_dump, uses them; start again when that has ended"
                    .into(),
            ));
        }
        sleep(RETRY_DELAY).await;
    }
    Head::read(connection, "").await
}

/// Returns `false`, having changed nothing, if another session holds a lock on a table.
async fn try_migrate(connection: &Connection) -> Result<bool, EngineError> {
    connection.run_script(BEGIN).await?;
    connection.create_schema().await?;
    connection.run_script(CREATE_VERSION_TABLE).await?;
    let row = connection.query_one("SELECT version FROM raincheck_schema", &[]).await?;
    let version = row.try_get::<_, i32>(0)?;
    let latest = MIGRATIONS.len();
    let Some(missing) = MIGRATIONS.get(version as usize..) else {
        return Err(EngineError::Database(format!(
            "its schema has version {version}, and this raincheck-store supports up to {latest}"
        )));
    };
    if !missing.is_empty() {
        // This runs last, since a published table cannot be updated before it has a replica
        // identity.
        let set_version = format!("UPDATE raincheck_schema SET version = {latest}");
        let script = [LIMIT_TABLE_WAIT, &missing.concat(), &set_version].concat();
        match connection.run_script(&script).await {
            Err(error) if error.code() == Some(&SqlState::LOCK_NOT_AVAILABLE) => {
                tracing::debug!(version, "the tables are in use; migration retry scheduled");
                connection.run_script("ROLLBACK").await?;
                return Ok(false);
            }
            result => result?,
        };
    }
    connection.run_script("COMMIT").await?;
    Ok(true)
}
