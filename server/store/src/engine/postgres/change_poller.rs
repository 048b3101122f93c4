//! Polls the database for other replicas' changes, and to detect outages.
//!
//! Polling, unlike LISTEN, works through PgBouncer and adds no lock to a commit.

use std::{sync::Arc, time::Duration};

use bytes::Bytes;
use parking_lot::Mutex;
use tokio::time::{Instant, sleep};
use tokio_postgres::types::Type;

use super::{
    connection::{Connection, with_timeout},
    continuity::Continuity,
    head::write_checkpoint,
    pool::Pool,
    row::{get_u64, parse_read_point},
};
use crate::{
    clock::StoreClock,
    engine_api::{ChangeFeed, EngineError, EventLog, MAX_HISTORY_BYTES, ReadPoint},
};

/// The polling interval while a Wait or Watch call is pending.
const POLL_INTERVAL: Duration = Duration::from_millis(20);

/// The polling interval while no such call is pending, and during an outage.
const PROBE_INTERVAL: Duration = Duration::from_millis(250);

/// An outage begins when a poll exceeds this timeout and then also fails on a new connection.
const PROBE_TIMEOUT: Duration = Duration::from_millis(2500);

const CHECKPOINT_INTERVAL: Duration = Duration::from_millis(500);

const TRIM_INTERVAL: Duration = Duration::from_secs(1);

/// Limits the result of one poll, unless a single batch is larger.
const MAX_POLL_BYTES: i64 = 4 << 20;

/// The maximum number of records, and of versions, that one statement deletes.
const MAX_TRIMMED_ROWS: i64 = 10_000;

const POLL: &str = "
    SELECT head.revision, pg_is_in_recovery(), store_millis, previous, last_revision, events
    FROM (SELECT revision, store_millis FROM raincheck_head LIMIT 1) head
    LEFT JOIN (
        SELECT *, first_value(log_bytes) OVER (ORDER BY last_revision) AS first_log_bytes FROM (
            SELECT * FROM raincheck_changes WHERE last_revision > $1
            ORDER BY last_revision LIMIT 4096
        ) batches
    ) batch ON log_bytes <= first_log_bytes + $2
    ORDER BY last_revision";

const READ_START_REVISION: &str = "
    SELECT coalesce(
        (SELECT previous FROM raincheck_changes ORDER BY last_revision LIMIT 1), revision)
    FROM raincheck_head";

/// `SKIP LOCKED` avoids waiting for a writer or for another replica. A listing needs the change log
/// after its revision, so no listing can read the versions from before the log's start.
const TRIM: &str = "
     WITH oldest AS (
         SELECT last_revision AS revision FROM raincheck_changes
         WHERE log_bytes > (SELECT log_bytes - $1 FROM raincheck_head LIMIT 1)
         ORDER BY last_revision LIMIT 1
     ), changes AS (
         DELETE FROM raincheck_changes WHERE last_revision = ANY(ARRAY(
             SELECT last_revision FROM raincheck_changes
             WHERE last_revision < (SELECT revision FROM oldest) FOR UPDATE SKIP LOCKED))
     ), versions AS (
         DELETE FROM raincheck_versions WHERE ctid = ANY(ARRAY(
             SELECT ctid FROM raincheck_versions WHERE replaced_revision <= (
                 SELECT CASE WHEN versions_until <= store_millis THEN revision
                     ELSE greatest(versions_since, (SELECT revision - 1 FROM oldest)) END
                 FROM raincheck_head LIMIT 1)
             ORDER BY replaced_revision LIMIT $2 FOR UPDATE SKIP LOCKED))
         RETURNING 1
     ), records AS (
         DELETE FROM raincheck_records WHERE id = ANY(ARRAY(
             SELECT id FROM raincheck_records WHERE expires_at <= $3
             ORDER BY expires_at LIMIT $2 FOR UPDATE SKIP LOCKED))
         RETURNING 1
     )
     SELECT greatest((SELECT count(*) FROM versions), (SELECT count(*) FROM records))";

/// PostgreSQL times out a lock holder that is idle between statements, but waits indefinitely for
/// the rest of a statement or for the client to read a result. This terminates such a session, and
/// only if it holds the lock on `raincheck_head`.
const TERMINATE_STALLED_LOCK_HOLDER: &str = "
    SELECT pg_terminate_backend(pid) FROM pg_stat_activity
    WHERE backend_xid = (SELECT xmax FROM raincheck_head LIMIT 1) AND usename = current_user
        AND state = 'active' AND wait_event IN ('ClientRead', 'ClientWrite')
        AND query_start < now() - interval '5s'";

pub(super) struct ChangePoller {
    pub(super) pool: Arc<Pool>,
    pub(super) feed: ChangeFeed,
    pub(super) clock: Arc<StoreClock>,
    pub(super) continuity: Arc<Mutex<Continuity>>,
}

/// The poller's dedicated connection.
struct Session {
    connection: Connection,
    next_checkpoint: Instant,
}

impl ChangePoller {
    pub(super) async fn run(self) {
        let mut session = None;
        loop {
            let was_connected = session.is_some();
            let mut poll_result = self.poll(&mut session).await;
            // One broken connection is not an outage, but the idle ones are probably broken too.
            if poll_result.is_err() && was_connected {
                self.continuity.lock().record_disconnect();
                self.pool.close_idle();
                poll_result = self.poll(&mut session).await;
            }
            if self.pool.set_outage(poll_result.clone().err()) {
                self.feed.set_available(poll_result.is_ok());
                match &poll_result {
                    Ok(_) => tracing::info!("the database has recovered"),
                    Err(error) => tracing::error!("{error}; calls are refused until it recovers"),
                }
            }
            if poll_result.as_ref().is_ok_and(|has_more| *has_more) {
                continue;
            }
            let next_probe = Instant::now() + PROBE_INTERVAL;
            sleep(POLL_INTERVAL).await;
            while Instant::now() < next_probe && !(poll_result.is_ok() && self.feed.has_waiters()) {
                sleep(POLL_INTERVAL).await;
            }
        }
    }

    /// Reuses the connection in `cached_session` if possible. On failure, leaves it `None`.
    /// Returns whether the change log has further batches.
    async fn poll(&self, cached_session: &mut Option<Session>) -> Result<bool, EngineError> {
        let now = Instant::now();
        let is_current = |session: &Session| {
            now < session.next_checkpoint || !self.pool.is_outdated(&session.connection)
        };
        let mut session = match cached_session.take().filter(is_current) {
            Some(session) => session,
            None => Session { connection: self.pool.connect().await?, next_checkpoint: now },
        };
        let probe = async {
            let has_more = self.fetch_changes(&session.connection).await?;
            if now >= session.next_checkpoint {
                write_checkpoint(&session.connection, self.clock.now_millis()).await?;
                session.next_checkpoint = now + CHECKPOINT_INTERVAL;
            }
            Ok(has_more)
        };
        let has_more = with_timeout(PROBE_TIMEOUT, probe).await?;
        *cached_session = Some(session);
        Ok(has_more)
    }

    async fn fetch_changes(&self, connection: &Connection) -> Result<bool, EngineError> {
        let feed = &self.feed;
        let known_revision = feed.revision();
        let rows = connection
            .query(POLL, &[(&(known_revision as i64), Type::INT8), (&MAX_POLL_BYTES, Type::INT8)])
            .await?;
        let mut head_revision = known_revision;
        let mut has_batches = false;
        for row in &rows {
            let ReadPoint { revision, now_millis } = parse_read_point(row, get_u64(row, 2)?)?;
            head_revision = revision;
            self.clock.advance_to(now_millis);
            let Some(previous_revision) =
                row.try_get::<_, Option<i64>>(3)?.map(|revision| revision as u64)
            else {
                break;
            };
            // After a rewind, another replica may have written on from a revision below the feed's.
            let revision = get_u64(row, 4)?;
            let feed_revision = feed.revision();
            if revision > feed_revision && previous_revision != feed_revision {
                feed.skip_to(previous_revision);
            }
            let encoded = Bytes::copy_from_slice(row.try_get(5)?);
            feed.publish_changes(EventLog { previous_revision, revision, encoded });
            has_batches = true;
        }
        self.continuity.lock().record_revision(head_revision);
        if head_revision < known_revision {
            tracing::error!(
                "the database was rewound from revision {known_revision} to {head_revision}: it \
                 lost writes, and revisions continue from the clock"
            );
        }
        let is_behind = head_revision > feed.revision();
        if head_revision < known_revision || is_behind && !has_batches {
            feed.skip_to(head_revision);
        }
        Ok(is_behind && has_batches)
    }
}

/// Returns the revision after which the change log starts.
pub(super) async fn read_start_revision(connection: &Connection) -> Result<u64, EngineError> {
    get_u64(&connection.query_one(READ_START_REVISION, &[]).await?, 0)
}

/// Periodically deletes old rows of the change log, old versions and expired idempotency records, and
/// terminates a stalled replica's session if it holds the write lock.
pub(super) async fn run_trim_loop(pool: Arc<Pool>, clock: Arc<StoreClock>) {
    loop {
        let trimmed = pool.with_connection(async |connection| {
            connection.run_script(TERMINATE_STALLED_LOCK_HOLDER).await?;
            let now_millis = clock.now_millis() as i64;
            let history_bytes = MAX_HISTORY_BYTES as i64;
            let row = connection
                .query_one(
                    TRIM,
                    &[
                        (&history_bytes, Type::INT8),
                        (&MAX_TRIMMED_ROWS, Type::INT8),
                        (&now_millis, Type::INT8),
                    ],
                )
                .await?;
            get_u64(&row, 0)
        });
        let trimmed = trimmed
            .await
            .inspect_err(|error| tracing::debug!("cannot delete old changes and records: {error}"));
        if trimmed.unwrap_or(0) < MAX_TRIMMED_ROWS as u64 {
            sleep(TRIM_INTERVAL).await;
        }
    }
}
