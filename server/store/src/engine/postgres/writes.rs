//! Write queries. A batch is one transaction: lock, read if necessary, then write and commit in one
//! round trip.

use std::io::Read;

use bytes::Bytes;
use futures_util::future::join;
use tokio_postgres::{
    error::{DbError, Severity},
    types::Type,
};

use super::{
    connection::Connection,
    head::{Head, wall_millis},
    pages::scan,
    row::parse_stored_value,
};
use crate::{
    backup::{Backup, RestoreError, Restored},
    clock::StoreClock,
    engine_api::{
        Change, DeletedPrefix, EngineError, MAX_BATCH_READ_BYTES, MAX_COUNTER_BYTES, Range,
        ReadPoint, ReadResults, ReadSet, WriteSet, compute_prefix_end,
    },
};

/// The idle timeout is below `lock_timeout`, so a hung replica loses the lock before the others
/// time out. `synchronous_commit = off` is overridden, and a stricter setting is kept.
const LOCK: &str = "
    BEGIN ISOLATION LEVEL READ COMMITTED;
    SET LOCAL lock_timeout = '10s';
    SET LOCAL idle_in_transaction_session_timeout = '3s';
    SET LOCAL jit = off;
    SELECT set_config('synchronous_commit', 'on', true)
        WHERE current_setting('synchronous_commit') = 'off';
    SELECT FROM raincheck_head FOR UPDATE;";

/// Separate from [`LOCK`], since a statement that waited for the lock would see rows from before
/// the wait.
const READ: &str = "
    SELECT position, true, revision, expires_at,
        CASE WHEN length(value) <= $3 OR is_returned AND sum(length(value)) FILTER (WHERE is_returned)
            OVER (ORDER BY position) <= $5 THEN value ELSE '' END,
        length(value)
    FROM unnest($1, $4) WITH ORDINALITY AS requested (key, is_returned, position),
        LATERAL (SELECT * FROM raincheck_entries WHERE key = requested.key LIMIT 1) entry
    UNION ALL
    SELECT position, false, 0, 0, body, 0
    FROM unnest($2) WITH ORDINALITY AS requested (id, position),
        LATERAL (SELECT body FROM raincheck_records WHERE id = requested.id LIMIT 1) record";

// The parts of the single write statement. It is planned while the lock is held, so parts without
// rows are omitted.
const PUT: &str = "
    WITH put AS (
        INSERT INTO raincheck_entries
        SELECT * FROM unnest($1, $2, $3, $4) AS change (key, revision, expires_at, value)
        WHERE value IS NOT NULL
        ON CONFLICT (key) DO UPDATE
        SET revision = excluded.revision, expires_at = excluded.expires_at, value = excluded.value
    )";
const DELETE: &str = ", deleted AS (DELETE FROM raincheck_entries WHERE key = ANY($5))";
const RECORD: &str = ", recorded AS (
        INSERT INTO raincheck_records SELECT * FROM unnest($6, $7, $8)
        ON CONFLICT (id) DO UPDATE SET expires_at = excluded.expires_at, body = excluded.body
    )";
const RENEW: &str = ", renewed AS (
        UPDATE raincheck_entries entry SET expires_at = renewal.expires_at
        FROM unnest($14, $15) AS renewal (key, expires_at)
        WHERE entry.key = ANY($14) AND entry.key = renewal.key
    )";
const SAVE_VERSIONS: &str = ", saved AS (
        INSERT INTO raincheck_versions SELECT *, $10 FROM raincheck_entries WHERE key = ANY($1)
        ON CONFLICT (key, revision) DO UPDATE SET replaced_revision = excluded.replaced_revision
    )";
const ADVANCE: &str = concat!(
    ", logged AS (
        INSERT INTO raincheck_changes
        SELECT $10, $9, $12, log_bytes + $13 FROM raincheck_head WHERE $13 > 0
    )
    UPDATE raincheck_head SET revision = $10, log_bytes = log_bytes + $13,
        store_millis = greatest(store_millis, $11), wall_millis = ",
    wall_millis!()
);

/// A bulk delete. It saves no versions, so the snapshots of the listings in progress are gone.
const DELETE_RANGE: &str = "
    WITH deleted AS (DELETE FROM raincheck_entries WHERE key >= $1 AND key < $2)
    UPDATE raincheck_head SET versions_since = $3";

/// Begins a transaction that holds the write lock, and advances `clock` to the previous batch's
/// time.
pub(super) async fn lock(connection: &Connection, clock: &StoreClock) -> Result<Head, EngineError> {
    let head = Head::read(connection, LOCK).await?;
    clock.advance_to(head.checkpoint.store_millis);
    Ok(head)
}

pub(super) async fn read(
    connection: &Connection,
    clock: &StoreClock,
    head: ReadPoint,
    revision_floor: u64,
    read_set: &ReadSet<'_>,
) -> Result<ReadResults, EngineError> {
    let keys: Vec<_> = read_set.keys.iter().map(|key| key.as_bytes()).collect();
    let mut values = vec![None; keys.len()];
    let mut records = vec![None; read_set.records.len()];
    if !values.is_empty() || !records.is_empty() {
        let is_returned =
            read_set.keys.iter().map(|key| read_set.returned_keys.binary_search(key).is_ok());
        let rows = connection
            .query(
                READ,
                &[
                    (&keys, Type::BYTEA_ARRAY),
                    (&read_set.records, Type::BYTEA_ARRAY),
                    (&(MAX_COUNTER_BYTES as i32), Type::INT4),
                    (&is_returned.collect::<Vec<_>>(), Type::BOOL_ARRAY),
                    (&(MAX_BATCH_READ_BYTES as i32), Type::INT4),
                ],
            )
            .await?;
        for row in &rows {
            let index = row.try_get::<_, i64>(0)? as usize - 1;
            match row.try_get(1)? {
                true => values[index] = parse_stored_value(row)?,
                false => records[index] = Some(Bytes::copy_from_slice(row.try_get(4)?)),
            }
        }
    }
    let mut prefix_pages = Vec::new();
    for prefix in &read_set.prefixes {
        prefix_pages.push(scan(connection, clock, &Range::for_prefix_delete(prefix)).await?);
    }
    Ok(ReadResults {
        revision: head.revision,
        now_millis: head.now_millis,
        revision_floor,
        values,
        prefix_pages,
        records,
    })
}

/// Sets `is_outcome_unknown`, and clears it if the database reports that it has rolled back.
pub(super) async fn write_and_commit(
    connection: &Connection,
    head: &Head,
    clock: &StoreClock,
    changes: &WriteSet,
    is_outcome_unknown: &mut bool,
) -> Result<(), EngineError> {
    let now_millis = clock.now_millis();
    let saves_versions = now_millis < head.versions_until_millis;
    for DeletedPrefix { prefix, revision } in &changes.deleted_prefixes {
        let (start, end) = (prefix.as_bytes(), compute_prefix_end(prefix));
        let revision = *revision as i64;
        connection
            .execute(
                DELETE_RANGE,
                &[(&start, Type::BYTEA), (&end, Type::BYTEA), (&revision, Type::INT8)],
            )
            .await?;
    }
    *is_outcome_unknown = true;
    // The driver sends each statement when it is first polled, so these two are pipelined in order.
    // After a failed write, COMMIT rolls back and reports no error.
    let (written, committed) = join(
        write(connection, now_millis, saves_versions, changes),
        connection.run_script("COMMIT"),
    )
    .await;
    if let Err(error) = &written {
        *is_outcome_unknown =
            error.as_db_error().and_then(DbError::parsed_severity) != Some(Severity::Error);
    }
    Ok(written.and(committed.map(drop))?)
}

async fn write(
    connection: &Connection,
    now_millis: u64,
    saves_versions: bool,
    changes: &WriteSet,
) -> Result<(), tokio_postgres::Error> {
    fn collect_column<'a, T, C>(rows: &'a [T], get_cell: impl FnMut(&'a T) -> C) -> Vec<C> {
        rows.iter().map(get_cell).collect()
    }
    let WriteSet { revision, entries, renewals, records, events, .. } = changes;
    let log_bytes = if events.encoded.is_empty() { 0 } else { events.size_bytes() as i64 };
    let deleted = entries.iter().filter(|change| change.value.is_none());
    let deleted: Vec<_> = deleted.map(|change| change.key.as_bytes()).collect();
    let include_if_nonempty = |sql, rows: usize| if rows > 0 { sql } else { "" };
    let sql = [
        PUT,
        include_if_nonempty(DELETE, deleted.len()),
        include_if_nonempty(RECORD, records.len()),
        include_if_nonempty(RENEW, renewals.len()),
        if saves_versions { SAVE_VERSIONS } else { "" },
        ADVANCE,
    ]
    .concat();
    let record_expiry = |millis: u64| i64::try_from(millis).unwrap_or(i64::MAX);
    connection
        .execute(
            &sql,
            &[
                (&collect_column(entries, |change| change.key.as_bytes()), Type::BYTEA_ARRAY),
                (&collect_column(entries, |change| change.revision as i64), Type::INT8_ARRAY),
                (
                    &collect_column(entries, |change| change.expires_at_millis as i64),
                    Type::INT8_ARRAY,
                ),
                (
                    &collect_column(entries, |change: &Change| change.value.as_deref()),
                    Type::BYTEA_ARRAY,
                ),
                (&deleted, Type::BYTEA_ARRAY),
                (&collect_column(records, |record| &record.id[..]), Type::BYTEA_ARRAY),
                (
                    &collect_column(records, |record| record_expiry(record.expires_at_millis)),
                    Type::INT8_ARRAY,
                ),
                (&collect_column(records, |record| &record.body[..]), Type::BYTEA_ARRAY),
                (&(events.previous_revision as i64), Type::INT8),
                (&(*revision as i64), Type::INT8),
                (&(now_millis as i64), Type::INT8),
                (&&events.encoded[..], Type::BYTEA),
                (&log_bytes, Type::INT8),
                (&collect_column(renewals, |(key, _)| key.as_bytes()), Type::BYTEA_ARRAY),
                (&collect_column(renewals, |(_, millis)| *millis as i64), Type::INT8_ARRAY),
            ],
        )
        .await
        .map(drop)
}

/// Runs in one transaction and writes no change log, so running replicas see a gap in the revisions
/// and wake every waiter.
pub(super) async fn restore(
    connection: &Connection,
    clock: &StoreClock,
    source: impl Read,
) -> Result<Restored, RestoreError> {
    let run_script = async |sql: &str| connection.run_script(sql).await.map_err(EngineError::from);
    let head = lock(connection, clock).await?;
    run_script("SET LOCAL idle_in_transaction_session_timeout = '5min'").await?;
    let first_page = scan(connection, clock, &Range::full_range(String::new(), 1)).await?;
    if !first_page.entries.is_empty() {
        return Err(RestoreError::NotEmpty);
    }
    let mut backup = Backup::open(source, first_page.read_point, head.wall_millis)?;
    while let Some(changes) = backup.read()? {
        write(connection, clock.now_millis(), false, &changes).await.map_err(EngineError::from)?;
    }
    let restored = backup.finish()?;
    let revision = restored.revision;
    run_script(&format!(
        "UPDATE raincheck_head SET revision = {revision}, versions_since = {revision}; COMMIT"
    ))
    .await?;
    Ok(restored)
}
