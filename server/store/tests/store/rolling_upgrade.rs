//! A replica of version 0.1.0 overlaps with the replica that migrates its PostgreSQL database.

use raincheck_proto::store::*;
use tokio_postgres::{Client, Error, types::Type};

use crate::{
    fixture::*,
    storage::Storage,
    upgrades::{LAST_REVISION, get_fixture_path},
};

/// The statements of version 0.1.0, with constants for the parameters of the last three.
const OLD_WRITE: &str = "
    WITH put AS (
        INSERT INTO raincheck_entries
        SELECT * FROM unnest($1, $2, $3, $4) AS change (key, revision, expires_at, value)
        WHERE value IS NOT NULL
        ON CONFLICT (key) DO UPDATE
        SET revision = excluded.revision, expires_at = excluded.expires_at, value = excluded.value
    ), logged AS (INSERT INTO raincheck_changes SELECT $6, $5, $1, $2 WHERE $6 > $5)
    UPDATE raincheck_head SET revision = $6 WHERE $6 > $5";
const OLD_POLL: &str = "
    SELECT head.revision, previous, keys, revisions
    FROM (SELECT revision FROM raincheck_head LIMIT 1) head
    LEFT JOIN raincheck_changes batch
        ON batch.revision > greatest(0, (SELECT revision - 65536 FROM raincheck_head LIMIT 1))
    ORDER BY batch.revision";
const OLD_TRIM: &str = "
    DELETE FROM raincheck_changes WHERE revision = ANY(ARRAY(
        SELECT revision FROM raincheck_changes
        WHERE revision <= (SELECT revision - 65536 FROM raincheck_head LIMIT 1)
        FOR UPDATE SKIP LOCKED))";
const OLD_BEGIN_EXPORT: &str =
    "BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY; SELECT FROM raincheck_head";

async fn create_old_database() -> Storage {
    let storage = Storage::postgres_database().await;
    let dump = std::fs::read_to_string(get_fixture_path("postgres.sql")).unwrap();
    storage.connect_sql().await.batch_execute(&dump).await.unwrap();
    storage
}

/// Commits a put as version 0.1.0 does, and returns its revision.
async fn put_as_old_replica(storage: &Storage, key: &str) -> Result<u64, Error> {
    let session = storage.connect_sql().await;
    session.batch_execute("BEGIN; SET LOCAL lock_timeout = '10s'").await?;
    let head = session.query_one("SELECT revision FROM raincheck_head FOR UPDATE", &[]).await?;
    let previous_revision: i64 = head.get(0);
    let revision = previous_revision + 1;
    session
        .execute_typed(
            OLD_WRITE,
            &[
                (&vec![key.as_bytes()], Type::BYTEA_ARRAY),
                (&vec![revision], Type::INT8_ARRAY),
                (&vec![0_i64], Type::INT8_ARRAY),
                (&vec![&b"old"[..]], Type::BYTEA_ARRAY),
                (&previous_revision, Type::INT8),
                (&revision, Type::INT8),
            ],
        )
        .await?;
    session.batch_execute("COMMIT").await?;
    Ok(revision as u64)
}

async fn wait_for_blocked_migration(session: &Client) {
    let sql = "SELECT FROM pg_locks WHERE relation = 'raincheck_head'::regclass AND NOT granted
        AND database = (SELECT oid FROM pg_database WHERE datname = current_database())";
    wait_until(async || !session.query(sql, &[]).await.unwrap().is_empty()).await;
}

#[tokio::test]
#[ignore = "needs PostgreSQL"]
async fn old_replica_keeps_serving_while_its_export_delays_the_migration() {
    let storage = create_old_database().await;
    let [exporter, trimmer] = [storage.connect_sql().await, storage.connect_sql().await];
    exporter.batch_execute(OLD_BEGIN_EXPORT).await.unwrap();
    let serve = async {
        wait_for_blocked_migration(&trimmer).await;
        // This locks the tables in the opposite order to the migration.
        trimmer.batch_execute(OLD_TRIM).await.unwrap();
        wait_for_blocked_migration(&trimmer).await;
        let revision = put_as_old_replica(&storage, "overlap").await.unwrap();
        exporter.batch_execute("COMMIT").await.unwrap();
        revision
    };
    let (replica, revision) = tokio::join!(storage.start(), serve);
    let entry = replica.store().get("overlap").await.unwrap().unwrap();
    assert_eq!((entry.revision, &entry.value[..]), (revision, &b"old"[..]));
    // A client that last heard from the old replica learns of this write.
    let wait = WaitRequest { prefix: true, known_revision: LAST_REVISION, ..Default::default() };
    assert!(replica.store().wait(wait).await.unwrap().changed);
}

#[tokio::test]
#[ignore = "needs PostgreSQL"]
async fn old_replica_changes_no_entry_and_no_history_after_the_migration() {
    let storage = create_old_database().await;
    let first_replica = storage.start().await;
    let first_revision = first_replica.store().put("first", "").await.unwrap();
    // The second replica's revisions continue from the clock, far enough for the old trim to apply.
    tokio::time::sleep(std::time::Duration::from_millis(100)).await;
    let second_revision = storage.start().await.store().put("second", "").await.unwrap();

    put_as_old_replica(&storage, "first").await.unwrap_err();
    let session = storage.connect_sql().await;
    session.batch_execute(OLD_TRIM).await.unwrap_err();
    // The failed poll makes the old replica refuse every call and report itself unready.
    session.batch_execute(OLD_POLL).await.unwrap_err();

    let last_replica = storage.start().await;
    let store = last_replica.store();
    let request = WatchRequest { after_revision: Some(LAST_REVISION), ..watch_request("") };
    let events = read_events(&mut store.watch(request).await.unwrap(), 2).await;
    let revisions: Vec<_> = events.iter().map(|event| event.revision).collect();
    assert_eq!(revisions, [first_revision, second_revision]);
    assert_eq!(store.get("first").await.unwrap().unwrap().revision, first_revision);
}
