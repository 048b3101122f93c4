//! The one row of `raincheck_head`, which holds the store's revision and its clock.

use tokio_postgres::{SimpleQueryMessage, types::Type};

use super::connection::Connection;
use crate::{clock::Checkpoint, engine_api::EngineError};

/// SQL for the database's wall clock.
macro_rules! wall_millis {
    () => {
        "floor(extract(epoch FROM clock_timestamp()) * 1000)::bigint"
    };
}
pub(super) use wall_millis;

const READ: &str = concat!(
    "SELECT revision, store_millis, wall_millis, ",
    wall_millis!(),
    ", floor(extract(epoch FROM pg_postmaster_start_time()) * 1000000)::bigint, versions_until
     FROM raincheck_head"
);

/// Skips a locked row, since the batch that holds the lock writes the checkpoint itself. Losing a
/// checkpoint is harmless, so the commit is asynchronous.
const WRITE_CHECKPOINT: &str = concat!(
    "UPDATE raincheck_head SET store_millis = greatest(store_millis, $1), wall_millis = ",
    wall_millis!(),
    " WHERE ctid = (SELECT ctid FROM raincheck_head FOR UPDATE SKIP LOCKED LIMIT 1)
         AND set_config('synchronous_commit', 'off', true) IS NOT NULL"
);

#[derive(Clone, Copy, Debug)]
pub(super) struct Head {
    pub(super) revision: u64,
    pub(super) checkpoint: Checkpoint,
    /// The database's wall clock when the row was read.
    pub(super) wall_millis: u64,
    /// The database server's start time in microseconds, which identifies one run of one server.
    pub(super) server_start: u64,
    /// A batch before this time must save the entries that it replaces.
    pub(super) versions_until_millis: u64,
}

impl Head {
    /// Runs `script`, and reads the row in the same round trip.
    pub(super) async fn read(connection: &Connection, script: &str) -> Result<Self, EngineError> {
        let messages = connection.run_script(&[script, READ].concat()).await?;
        let head = messages.iter().rev().find_map(|message| {
            let SimpleQueryMessage::Row(row) = message else { return None };
            let parse_column = |index: usize| row.try_get(index).ok()??.parse().ok();
            Some(Self {
                revision: parse_column(0)?,
                checkpoint: Checkpoint {
                    store_millis: parse_column(1)?,
                    wall_millis: parse_column(2)?,
                },
                wall_millis: parse_column(3)?,
                server_start: parse_column(4)?,
                versions_until_millis: parse_column(5)?,
            })
        });
        head.ok_or_else(|| EngineError::Database("raincheck_head has no row".into()))
    }
}

/// Keeps the checkpoint recent, so that a starting replica relies on the wall clock for only a
/// short interval. As a write, it also detects a database that has become read-only.
pub(super) async fn write_checkpoint(
    connection: &Connection,
    now_millis: u64,
) -> Result<(), EngineError> {
    connection.execute(WRITE_CHECKPOINT, &[(&(now_millis as i64), Type::INT8)]).await?;
    Ok(())
}
