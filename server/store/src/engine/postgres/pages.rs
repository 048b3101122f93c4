//! Range reads, of the current entries or of an earlier revision.
//!
//! A listing holds no transaction, so any replica can serve its next page. While listings are in
//! progress, batches instead copy the entries that they replace to `raincheck_versions`.

use tokio_postgres::{Row, types::Type};

use super::{
    connection::Connection,
    row::{decode_key, get_u64, parse_read_point, parse_stored_value},
};
use crate::{
    clock::StoreClock,
    engine_api::{
        ENTRY_OVERHEAD_BYTES, EngineError, Page, Range, SNAPSHOT_IDLE_TIMEOUT, SnapshotId,
        compute_prefix_end,
    },
};

const IDLE_TIMEOUT_MILLIS: u64 = SNAPSHOT_IDLE_TIMEOUT.as_millis() as u64;

/// Reads a page of `$entries`, whose expired keys `$head` defines. The first entry that exceeds the
/// page limit is returned without its value, to set `has_more`.
macro_rules! scan_query {
    ($head:literal, $entries:literal) => {
        concat!(
            "SELECT head.revision, pg_is_in_recovery(), page.revision, page.expires_at,
                CASE WHEN $3 OR bytes > $5 THEN '' ELSE value END, length(value), key, bytes > $5,
                settled_millis, versions_until
            FROM (",
            $head,
            " LIMIT 1) head
            LEFT JOIN (
                SELECT *, sum(size) OVER (ORDER BY key ROWS UNBOUNDED PRECEDING) AS bytes FROM (
                    SELECT *, $6 + length(key) + CASE WHEN $3 THEN 0 ELSE length(value) END AS size
                    FROM (",
            $entries,
            ") candidates ORDER BY key LIMIT $4 + 1
                ) entries
            ) page ON bytes - size <= $5
            ORDER BY key"
        )
    };
}

const SCAN: &str = scan_query!(
    "SELECT revision, store_millis AS settled_millis, versions_until FROM raincheck_head",
    "SELECT * FROM raincheck_entries WHERE key >= $1 AND key < $2 AND (expires_at = 0
         OR expires_at > (SELECT store_millis FROM raincheck_head LIMIT 1))"
);

/// Returns no row unless the saved versions are complete after revision `$7`, and the change log
/// confirms that the store was at that revision. It was not if the database has been rewound.
const SCAN_AT: &str = scan_query!(
    "SELECT $7 AS revision, $8 AS settled_millis, versions_until FROM raincheck_head
     WHERE versions_since <= $7 AND versions_until > store_millis AND $7 = coalesce(
         (SELECT previous FROM raincheck_changes WHERE last_revision > $7
          ORDER BY last_revision LIMIT 1),
         revision)",
    "(SELECT key, revision, expires_at, value FROM raincheck_entries
      WHERE key >= $1 AND key < $2 AND revision <= $7 AND (expires_at = 0 OR expires_at > $8)
      ORDER BY key LIMIT $4 + 1)
     UNION ALL
     (SELECT key, revision, expires_at, value FROM raincheck_versions
      WHERE key >= $1 AND key < $2 AND revision <= $7 AND (expires_at = 0 OR expires_at > $8)
          AND replaced_revision > $7
      ORDER BY key LIMIT $4 + 1)"
);

/// Waits for the row lock, so every later batch sees the new time. If batches may already have
/// stopped saving versions, those are complete only from the current revision.
fn format_retain_script(until_millis: u64) -> String {
    format!(
        "BEGIN ISOLATION LEVEL READ COMMITTED;
         UPDATE raincheck_head SET versions_until = greatest(versions_until, {until_millis}),
             versions_since =
                 CASE WHEN versions_until > store_millis THEN versions_since ELSE revision END;
         COMMIT"
    )
}

/// Reads the first page of `range` at the current revision, and does not retain that revision.
pub(super) async fn scan(
    connection: &Connection,
    clock: &StoreClock,
    range: &Range,
) -> Result<Page, EngineError> {
    parse_page(&query_page(connection, range, None).await?, range, clock)
}

/// Reads the first page of `range` at `snapshot`, or else at the current revision. If there are more
/// pages, retains that revision. Returns `None` if `snapshot` is gone.
pub(super) async fn scan_and_retain(
    connection: &Connection,
    clock: &StoreClock,
    range: &Range,
    snapshot: Option<SnapshotId>,
) -> Result<Option<Page>, EngineError> {
    let rows = query_page(connection, range, snapshot).await?;
    let Some(first_row) = rows.first() else { return Ok(None) };
    let page = parse_page(&rows, range, clock)?;
    let required_until_millis = page.read_point.now_millis + IDLE_TIMEOUT_MILLIS;
    if !page.has_more || get_u64(first_row, 9)? >= required_until_millis {
        return Ok(Some(page));
    }
    // The margin lets many pages share one update.
    connection
        .run_script(&format_retain_script(required_until_millis + IDLE_TIMEOUT_MILLIS))
        .await?;
    match snapshot {
        Some(_) => Ok(Some(page)),
        // A batch may have run between the page and the update.
        None => scan(connection, clock, range).await.map(Some),
    }
}

async fn query_page(
    connection: &Connection,
    range: &Range,
    snapshot: Option<SnapshotId>,
) -> Result<Vec<Row>, EngineError> {
    let SnapshotId { revision, settled_millis } = snapshot.unwrap_or_default();
    let rows = connection
        .query(
            if snapshot.is_some() { SCAN_AT } else { SCAN },
            &[
                (&range.compute_start(), Type::BYTEA),
                (&compute_prefix_end(&range.prefix), Type::BYTEA),
                (&range.keys_only, Type::BOOL),
                (&(range.max_entries as i32), Type::INT4),
                (&(range.max_bytes as i32), Type::INT4),
                (&(ENTRY_OVERHEAD_BYTES as i32), Type::INT4),
                (&(revision as i64), Type::INT8),
                (&(settled_millis as i64), Type::INT8),
            ],
        )
        .await?;
    Ok(rows)
}

fn parse_page(rows: &[Row], range: &Range, clock: &StoreClock) -> Result<Page, EngineError> {
    let mut page = Page::default();
    let now_millis = clock.now_millis();
    for row in rows {
        page.read_point = parse_read_point(row, now_millis)?;
        page.settled_millis = get_u64(row, 8)?;
        let Some(stored) = parse_stored_value(row)? else { break };
        page.has_more = page.entries.len() == range.max_entries || row.try_get(7)?;
        if !page.has_more {
            page.entries.push((decode_key(row.try_get(6)?)?, stored));
        }
    }
    Ok(page)
}
