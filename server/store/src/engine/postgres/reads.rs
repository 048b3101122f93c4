//! Read queries. Each is a single statement, and so sees one snapshot.

use std::{sync::Arc, time::Duration};

use bytes::Bytes;
use tokio::sync::{Semaphore, mpsc, oneshot};
use tokio_postgres::{Row, types::Type};

use super::{
    connection::Connection,
    pages::scan,
    pool::{Pool, run_detached},
    row::{decode_key, get_u64, parse_read_point, parse_stored_value},
};
use crate::{
    clock::StoreClock,
    engine_api::{
        EngineError, ExpiredKeys, Lookup, MAX_EXPIRED_KEYS, Page, RECORD_PAGE_BYTES, Range,
        Snapshot, StoredRecord, compute_prefix_end,
    },
};

/// Limits the size of a result, since each value may be 1 MiB.
const MAX_LOOKUPS_PER_QUERY: usize = 64;

const GET: &str = "
     SELECT head.revision, pg_is_in_recovery(), entry.revision, entry.expires_at, entry.value,
         length(entry.value)
     FROM (SELECT revision FROM raincheck_head LIMIT 1) head
     CROSS JOIN unnest($1) WITH ORDINALITY AS requested (key, position)
     LEFT JOIN LATERAL (SELECT * FROM raincheck_entries WHERE key = requested.key LIMIT 1) entry
         ON true
     ORDER BY position";

const SCAN_RECORDS: &str = "
    SELECT id, body FROM (
        SELECT *, sum(size) OVER (ORDER BY id ROWS UNBOUNDED PRECEDING) AS bytes FROM (
            SELECT id, body, length(id) + length(body) AS size
            FROM raincheck_records WHERE id > $1 ORDER BY id LIMIT 10000
        ) records
    ) page WHERE bytes <= $2 OR bytes = size ORDER BY id";

const COUNT: &str = "SELECT count(*) FROM raincheck_entries WHERE key >= $1 AND key < $2";

/// The most recently expired keys, followed by the next key to expire.
const FIND_EXPIRED: &str = "
    (SELECT key, 0::bigint AS delay FROM raincheck_entries
     WHERE expires_at > 0 AND expires_at <= $2 ORDER BY expires_at DESC LIMIT $1)
    UNION ALL
    (SELECT key, expires_at - $2 FROM raincheck_entries
     WHERE expires_at > 0 AND expires_at > $2 AND expires_at <= $2 + 1000
     ORDER BY expires_at LIMIT 1)";

/// The timeout limits how long a hung replica can delay the database's vacuum.
const BEGIN_SNAPSHOT: &str = "
    BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY;
    SET LOCAL idle_in_transaction_session_timeout = '5min';
    SELECT FROM raincheck_head";

pub(super) type GetJob = (Vec<u8>, oneshot::Sender<Result<Lookup, EngineError>>);

/// Serves queued Get lookups, combining those that wait for a connection into one query.
pub(super) async fn serve_gets(
    pool: Arc<Pool>,
    clock: Arc<StoreClock>,
    read_permits: Arc<Semaphore>,
    mut gets: mpsc::Receiver<GetJob>,
) {
    while let Some(first) = gets.recv().await
        && let Ok(permit) = read_permits.clone().acquire_owned().await
    {
        let queued = std::iter::once(first).chain(std::iter::from_fn(|| gets.try_recv().ok()));
        let active = queued.filter(|(_, sender)| !sender.is_closed());
        let (keys, senders): (Vec<_>, Vec<_>) = active.take(MAX_LOOKUPS_PER_QUERY).unzip();
        let pool = pool.clone();
        let clock = clock.clone();
        tokio::spawn(async move {
            let rows = pool.with_connection(async |connection| {
                Ok(connection.query(GET, &[(&keys, Type::BYTEA_ARRAY)]).await?)
            });
            let rows = rows.await;
            drop(permit);
            let now_millis = clock.now_millis();
            let lookup = |row| {
                Ok(Lookup {
                    read_point: parse_read_point(row, now_millis)?,
                    stored: parse_stored_value(row)?,
                })
            };
            raincheck::batch(|| match &rows {
                Ok(rows) => senders
                    .into_iter()
                    .zip(rows)
                    .for_each(|(sender, row)| _ = sender.send(lookup(row))),
                Err(error) => {
                    senders.into_iter().for_each(|sender| _ = sender.send(Err(error.clone())))
                }
            });
        });
    }
}

async fn scan_records(
    connection: &Connection,
    after_id: &[u8],
) -> Result<Vec<StoredRecord>, EngineError> {
    let page_bytes = RECORD_PAGE_BYTES as i32;
    let rows = connection
        .query(SCAN_RECORDS, &[(&after_id, Type::BYTEA), (&page_bytes, Type::INT4)])
        .await?;
    let read_record = |row: &Row| {
        let id = Bytes::copy_from_slice(row.try_get(0)?);
        Ok(StoredRecord { id, body: Bytes::copy_from_slice(row.try_get(1)?) })
    };
    rows.iter().map(read_record).collect()
}

pub(super) async fn count(connection: &Connection, prefix: &str) -> Result<u64, EngineError> {
    let start = prefix.as_bytes();
    let end = compute_prefix_end(prefix);
    get_u64(&connection.query_one(COUNT, &[(&start, Type::BYTEA), (&end, Type::BYTEA)]).await?, 0)
}

pub(super) async fn find_expired_keys(
    connection: &Connection,
    now_millis: u64,
) -> Result<ExpiredKeys, EngineError> {
    let mut expired = ExpiredKeys::default();
    for row in connection
        .query(
            FIND_EXPIRED,
            &[(&(MAX_EXPIRED_KEYS as i32), Type::INT4), (&(now_millis as i64), Type::INT8)],
        )
        .await?
    {
        match get_u64(&row, 1)? {
            0 => expired.keys.push(decode_key(row.try_get(0)?)?),
            delay_millis => expired.next_expiry_delay = Some(Duration::from_millis(delay_millis)),
        }
    }
    if expired.keys.len() == MAX_EXPIRED_KEYS {
        expired.next_expiry_delay = Some(Duration::ZERO);
    }
    Ok(expired)
}

/// A read-only transaction on a dedicated connection. Dropping it ends the transaction.
pub(super) struct SnapshotTransaction {
    pool: Arc<Pool>,
    connection: Arc<Connection>,
    clock: Arc<StoreClock>,
    remaining_range: Range,
    last_record_id: Bytes,
}

impl SnapshotTransaction {
    pub(super) async fn begin(
        pool: Arc<Pool>,
        clock: Arc<StoreClock>,
        range: Range,
    ) -> Result<Self, EngineError> {
        let connection = pool.acquire_connection().await?;
        connection.run_script(BEGIN_SNAPSHOT).await?;
        Ok(Self {
            pool,
            connection: Arc::new(connection),
            clock,
            remaining_range: range,
            last_record_id: Bytes::new(),
        })
    }
}

#[tonic::async_trait]
impl Snapshot for SnapshotTransaction {
    async fn next_page(&mut self) -> Result<Page, EngineError> {
        let connection = self.connection.clone();
        let range = self.remaining_range.clone();
        let clock = self.clock.clone();
        let page = run_detached(&self.pool, async move { scan(&connection, &clock, &range).await })
            .await?;
        if let Some((last, _)) = page.entries.last() {
            self.remaining_range.after.clone_from(last);
        }
        Ok(page)
    }

    async fn next_records(&mut self) -> Result<Vec<StoredRecord>, EngineError> {
        let connection = self.connection.clone();
        let after_id = self.last_record_id.clone();
        let scan = async move { scan_records(&connection, &after_id).await };
        let records = run_detached(&self.pool, scan).await?;
        if let Some(last) = records.last() {
            self.last_record_id = last.id.clone();
        }
        Ok(records)
    }

    /// Each commit leaves a dead row in `raincheck_head`, which later statements must skip until it
    /// is vacuumed.
    fn blocks_garbage_collection(&self) -> bool {
        true
    }
}
