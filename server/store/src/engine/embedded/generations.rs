//! Idempotency records in the embedded engine.
//!
//! Deleting records individually would double the writes and need an index by time, and purging
//! them by compaction would stall writes. Records are instead grouped into generations: keyspaces
//! named for the time by which all their records have expired, each dropped as a unit. A generation
//! spans one retention period, so a lookup reads about two.

use fjall::{AbstractTree, Database, Keyspace, SeqNo, Slice};

use super::keyspace::open_keyspace;

const NAME_PREFIX: &str = "records-";

/// Limits the number of generations for restored records that are about to expire.
const MIN_SPAN_MILLIS: u64 = 1000;

/// The end of a generation that holds no records, and only reserves the highest keyspace id.
const PLACEHOLDER_END_MILLIS: u64 = 0;

struct Generation {
    end_millis: u64,
    keyspace: Keyspace,
}

/// The existing generations, in order of keyspace id.
pub(super) struct Generations(Vec<Generation>);

impl Generations {
    pub(super) fn open(database: &Database) -> fjall::Result<Self> {
        let mut generations = Vec::new();
        for name in database.list_keyspace_names() {
            if let Some(Ok(end_millis)) = name.strip_prefix(NAME_PREFIX).map(str::parse) {
                generations.push(Generation::open(database, end_millis)?);
            }
        }
        generations.sort_by_key(|generation| generation.keyspace.id());
        Ok(Self(generations))
    }

    /// Returns the last record written under `id`. Another generation may hold an expired one.
    pub(super) fn get(&self, id: &[u8]) -> fjall::Result<Option<Slice>> {
        let mut latest = None;
        for keyspace in self.keyspaces() {
            let record = keyspace.tree.get_internal_entry(id, SeqNo::MAX)?;
            latest = latest.max(record.map(|record| (record.key.seqno, record.value)));
        }
        Ok(latest.map(|(_, body)| body))
    }

    pub(super) fn keyspaces(&self) -> impl Iterator<Item = &Keyspace> {
        self.0.iter().map(|generation| &generation.keyspace)
    }

    /// Returns the keyspace of a generation that ends within one retention period after
    /// `expires_at_millis`.
    pub(super) fn get_or_create_keyspace(
        &mut self,
        database: &Database,
        expires_at_millis: u64,
        now_millis: u64,
    ) -> fjall::Result<&Keyspace> {
        let span_millis = expires_at_millis.saturating_sub(now_millis).max(MIN_SPAN_MILLIS);
        let valid_ends = expires_at_millis..=expires_at_millis.saturating_add(span_millis);
        let existing_index =
            self.0.iter().position(|generation| valid_ends.contains(&generation.end_millis));
        let index = existing_index.unwrap_or(self.0.len());
        if existing_index.is_none() {
            self.0.push(Generation::open(database, *valid_ends.end())?);
            tracing::debug!(
                end_millis = valid_ends.end(),
                keyspace_id = self.0[index].keyspace.id(),
                "created an idempotency record generation"
            );
        }
        Ok(&self.0[index].keyspace)
    }

    /// Drops the expired generations, and returns their keyspace ids.
    ///
    /// After a restart, fjall allocates ids above the highest one in use. Watermarks identify
    /// keyspaces by id, so ids must not be reused: the keyspace with the highest id is dropped only
    /// after a placeholder has taken a higher one.
    pub(super) fn drop_expired(
        &mut self,
        database: &Database,
        now_millis: u64,
    ) -> fjall::Result<Vec<u64>> {
        let mut dropped_ids = self.drop_expired_except_last(database, now_millis)?;
        let expired_range = PLACEHOLDER_END_MILLIS + 1..=now_millis;
        if self.0.last().is_some_and(|last| expired_range.contains(&last.end_millis)) {
            self.0.push(Generation::open(database, PLACEHOLDER_END_MILLIS)?);
            dropped_ids.extend(self.drop_expired_except_last(database, now_millis)?);
        }
        Ok(dropped_ids)
    }

    fn drop_expired_except_last(
        &mut self,
        database: &Database,
        now_millis: u64,
    ) -> fjall::Result<Vec<u64>> {
        let last_index = self.0.len().saturating_sub(1);
        let mut dropped_ids = Vec::new();
        for expired in
            self.0.extract_if(..last_index, |generation| generation.end_millis <= now_millis)
        {
            dropped_ids.push(expired.keyspace.id());
            database.delete_keyspace(expired.keyspace.clone())?;
            tracing::debug!(
                end_millis = expired.end_millis,
                keyspace_id = expired.keyspace.id(),
                "dropped an idempotency record generation"
            );
            // Dropping the last handle deletes the files, which must not delay writes. If the
            // thread cannot be spawned, the closure is dropped and the deletion happens here.
            let _ =
                std::thread::Builder::new().name("rc-cleanup".into()).spawn(move || drop(expired));
        }
        Ok(dropped_ids)
    }
}

impl Generation {
    fn open(database: &Database, end_millis: u64) -> fjall::Result<Self> {
        let keyspace = open_keyspace(database, &format!("{NAME_PREFIX}{end_millis}"))?;
        Ok(Self { end_millis, keyspace })
    }
}

#[cfg(test)]
mod tests {
    use std::{thread::sleep, time::Duration};

    use super::*;

    const HOUR_MILLIS: u64 = 3_600_000;

    /// Retries, since the thread that unlinks a dropped keyspace holds fjall's lock.
    fn open_database(directory: &tempfile::TempDir) -> (Database, Generations) {
        let database = loop {
            match Database::builder(directory).open() {
                Err(fjall::Error::Locked) => sleep(Duration::from_millis(10)),
                result => break result.unwrap(),
            }
        };
        let generations = Generations::open(&database).unwrap();
        (database, generations)
    }

    #[test]
    fn long_retention_does_not_keep_later_records() {
        let directory = tempfile::tempdir().unwrap();
        let (database, mut generations) = open_database(&directory);
        for (id, expires_at_millis) in [("long", HOUR_MILLIS), ("short", 1000)] {
            let keyspace =
                generations.get_or_create_keyspace(&database, expires_at_millis, 0).unwrap();
            keyspace.insert(id, id).unwrap();
        }
        generations.drop_expired(&database, 1999).unwrap();
        assert!(generations.get(b"short").unwrap().is_some());
        generations.drop_expired(&database, 2000).unwrap();
        assert_eq!(generations.get(b"short").unwrap(), None);
        assert!(generations.get(b"long").unwrap().is_some());
    }

    #[test]
    fn lookup_returns_last_written_record_in_any_generation() {
        let directory = tempfile::tempdir().unwrap();
        let (database, mut generations) = open_database(&directory);
        for (now_millis, retention_millis) in [(0, 10_000), (10_000, 1000), (11_000, 8000)] {
            let keyspace = generations.get_or_create_keyspace(
                &database,
                now_millis + retention_millis,
                now_millis,
            );
            keyspace.unwrap().insert("id", now_millis.to_string()).unwrap();
            assert_eq!(generations.get(b"id").unwrap().unwrap(), now_millis.to_string());
        }
        assert_eq!(generations.keyspaces().count(), 2);
    }

    #[test]
    fn dropped_keyspace_id_is_not_reused_after_restart() {
        let directory = tempfile::tempdir().unwrap();
        let mut dropped_ids = Vec::new();
        for now_millis in [0, HOUR_MILLIS, 2 * HOUR_MILLIS] {
            let (database, mut generations) = open_database(&directory);
            // No journal names the keyspace, as if fjall had rotated and deleted the journal.
            let keyspace =
                generations.get_or_create_keyspace(&database, now_millis + 1000, now_millis);
            let keyspace_id = keyspace.unwrap().id();
            assert!(!dropped_ids.contains(&keyspace_id), "{keyspace_id} in {dropped_ids:?}");
            dropped_ids.extend(generations.drop_expired(&database, now_millis + 2000).unwrap());
            assert!(dropped_ids.contains(&keyspace_id));
            assert_eq!(generations.keyspaces().count(), 1);
        }
    }
}
