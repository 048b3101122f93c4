//! A thread that frees the disk space of deleted and overwritten data.
//!
//! fjall compacts only when a level is full, and deletes obsolete files only when a memtable is.
//! Neither happens in an idle store, and a delete hardly fills either.

use std::{
    io,
    sync::{Arc, mpsc},
    thread::{self, JoinHandle},
    time::{Duration, Instant},
};

use fjall::{Database, Keyspace, SeqNo};
use lsm_tree::{
    AbstractTree,
    compaction::{Leveled, PullDown},
};

use super::{disk_space::check_free_bytes, publisher::Publisher};

const INTERVAL: Duration = Duration::from_secs(1);

/// Less dead data than this is not worth a compaction.
const MIN_DEAD_BYTES: u64 = 4 << 20;

/// After a compaction, the thread pauses for this multiple of its duration.
const PAUSE_FACTOR: u32 = 4;

/// A store that makes fewer changes in one interval counts as idle.
const MAX_IDLE_CHANGES: u64 = 500;

const LAST_LEVEL: u8 = 6;

/// fjall slows writes down from this many runs in level 0, and halts them at 30.
const MAX_LEVEL_0_RUNS: usize = 20;

/// Dropping it waits for a compaction in progress, and stops the thread.
pub(super) struct Reclaimer(Option<(mpsc::Sender<()>, JoinHandle<()>)>);

impl Reclaimer {
    pub(super) fn start(database: Database, publisher: Arc<Publisher>) -> io::Result<Self> {
        let (stop_sender, stop_receiver) = mpsc::channel();
        let worker = Worker {
            database,
            publisher,
            stop_receiver,
            last_revision: 0,
            reclaimed_entry_bytes: 0,
        };
        let thread = thread::Builder::new().name("rc-reclaimer".into()).spawn(|| worker.run())?;
        Ok(Self(Some((stop_sender, thread))))
    }
}

impl Drop for Reclaimer {
    fn drop(&mut self) {
        if let Some((stop_sender, thread)) = self.0.take() {
            drop(stop_sender);
            let _ = thread.join();
        }
    }
}

struct Worker {
    database: Database,
    publisher: Arc<Publisher>,
    stop_receiver: mpsc::Receiver<()>,
    last_revision: u64,
    /// The snapshot's `deleted_entry_bytes` at the last compaction of the entries.
    reclaimed_entry_bytes: u64,
}

impl Worker {
    fn run(mut self) {
        let mut next_compaction_at = Instant::now();
        while self.sleep(INTERVAL) {
            let started_at = Instant::now();
            let mut result = self.delete_obsolete_files();
            if result.is_ok() && started_at >= next_compaction_at {
                result = self.compact_keyspaces();
                next_compaction_at = Instant::now() + started_at.elapsed() * PAUSE_FACTOR;
            }
            if let Err(error) = result {
                tracing::warn!("cannot reclaim disk space: {error}");
                next_compaction_at = Instant::now() + Duration::from_secs(60);
            }
        }
    }

    /// Returns `false` if the thread must stop.
    fn sleep(&self, duration: Duration) -> bool {
        self.stop_receiver.recv_timeout(duration) == Err(mpsc::RecvTimeoutError::Timeout)
    }

    /// Returns a sequence number below which nothing reads, unless a read of an older snapshot is
    /// in progress. fjall's own is only updated when a memtable is full.
    fn find_safe_seqno(&self) -> Option<SeqNo> {
        let read_snapshot = self.publisher.current_snapshot();
        let is_only_snapshot = self.database.supervisor.snapshot_tracker.open_snapshots() == 1;
        is_only_snapshot.then(|| read_snapshot.snapshot.seqno())
    }

    fn delete_obsolete_files(&self) -> fjall::Result<()> {
        // Nothing is obsolete below 0, which still lets level 0 be drained during a long read.
        let seqno = self.find_safe_seqno().unwrap_or(0);
        let keyspaces: Vec<_> = match self.database.supervisor.keyspaces.read() {
            Ok(keyspaces) => keyspaces.values().cloned().collect(),
            Err(_) => return Err(fjall::Error::Poisoned),
        };
        for keyspace in keyspaces {
            keyspace.tree.get_version_history_lock().maintenance(keyspace.path(), seqno)?;
            // Level 0 grows while the last levels are rewritten. fjall compacts only after a flush,
            // so once it has halted writes, nothing else would end that.
            if keyspace.tree.l0_run_count() >= MAX_LEVEL_0_RUNS {
                drain_level_0(&keyspace, seqno)?;
            }
        }
        Ok(())
    }

    fn compact_keyspaces(&mut self) -> fjall::Result<()> {
        let (entries, values, revision, usage) = {
            let snapshot = self.publisher.current_snapshot();
            (
                snapshot.entries.clone(),
                snapshot.values.clone(),
                snapshot.revision,
                snapshot.space_usage,
            )
        };
        let is_idle =
            revision - std::mem::replace(&mut self.last_revision, revision) < MAX_IDLE_CHANGES;
        if let Some(values) = values {
            self.compact_if_needed(
                &values,
                values.disk_space().saturating_sub(usage.separated_bytes),
            )?;
        }
        let deleted_bytes = usage.deleted_entry_bytes - self.reclaimed_entry_bytes;
        let dead_bytes = TableStats::read(&entries).estimate_dead_bytes(is_idle).max(deleted_bytes);
        if self.compact_if_needed(&entries, dead_bytes)? {
            self.reclaimed_entry_bytes = usage.deleted_entry_bytes;
        }
        Ok(())
    }

    /// Merges all of `keyspace` into its last level if a third of it is dead, and returns whether
    /// it did. Unlike fjall's major compaction, these steps do not block its flushes.
    fn compact_if_needed(&self, keyspace: &Keyspace, dead_bytes: u64) -> fjall::Result<bool> {
        let total_bytes = keyspace.disk_space();
        if dead_bytes.min(total_bytes) < MIN_DEAD_BYTES.max(total_bytes / 3)
            || check_free_bytes(keyspace.path(), total_bytes.saturating_sub(dead_bytes / 2))
                .is_err()
        {
            return Ok(false);
        }
        keyspace.rotate_memtable()?;
        while keyspace.sealed_memtable_count() > 0 {
            if !self.sleep(Duration::from_millis(10)) {
                return Ok(false);
            }
        }
        let Some(seqno) = self.find_safe_seqno() else { return Ok(false) };
        let tree = &keyspace.tree;
        drain_level_0(keyspace, seqno)?;
        let count_tables = |level: u8| tree.level_table_count(level.into()).unwrap_or(0);
        for level in 1..LAST_LEVEL {
            // Rewriting the last level evicts tombstones that were moved there without a merge.
            if count_tables(level) > 0 || level + 1 == LAST_LEVEL && count_tables(LAST_LEVEL) > 0 {
                tree.compact(Arc::new(PullDown(level, level + 1)), seqno)?;
            }
        }
        tracing::debug!(keyspace = %keyspace.name(), total_bytes, remaining_bytes = keyspace.disk_space(), "compacted a keyspace");
        // A step does nothing while one of fjall's workers is compacting the same tables.
        Ok(keyspace.disk_space() < total_bytes || tree.table_count() == count_tables(LAST_LEVEL))
    }
}

fn drain_level_0(keyspace: &Keyspace, seqno: SeqNo) -> fjall::Result<()> {
    // With these ratios, only the first level below level 0 can take precedence over it.
    let strategy = Leveled::default().with_l0_threshold(1).with_level_ratio_policy(vec![1e6]);
    for _ in 0..keyspace.tree.table_count() {
        if keyspace.l0_table_count() > 0 {
            keyspace.tree.compact(Arc::new(strategy.clone()), seqno)?;
        }
    }
    Ok(())
}

/// The totals of a keyspace's tables.
#[derive(Debug, Default)]
struct TableStats {
    size_bytes: u64,
    item_count: u64,
    tombstone_count: u64,
    memtable_item_count: u64,
    /// The totals of the last level.
    last_level_bytes: u64,
    last_level_item_count: u64,
}

impl TableStats {
    fn read(keyspace: &Keyspace) -> Self {
        let memtable_item_count = keyspace.tree.active_memtable().len() as u64;
        let mut stats = Self { memtable_item_count, ..Self::default() };
        for (level, index) in keyspace.tree.current_version().iter_levels().zip(0..) {
            for table in level.iter().flat_map(|run| run.iter()) {
                let (size_bytes, item_count) =
                    (table.metadata.file_size, table.metadata.item_count);
                stats.size_bytes += size_bytes;
                stats.item_count += item_count;
                stats.tombstone_count += table.tombstone_count();
                if index == LAST_LEVEL {
                    stats.last_level_bytes += size_bytes;
                    stats.last_level_item_count += item_count;
                }
            }
        }
        stats
    }

    /// Assumes that each tombstone deletes an average item. Puts do not read the old entry, so
    /// overwrites are unknown: an idle store assumes that every item above the last level is one.
    fn estimate_dead_bytes(&self, is_idle: bool) -> u64 {
        let (upper_bytes, upper_item_count) = match is_idle {
            true => (
                self.size_bytes - self.last_level_bytes,
                self.item_count - self.last_level_item_count + self.memtable_item_count,
            ),
            false => (0, 0),
        };
        let dead_item_count = upper_item_count.max(2 * self.tombstone_count).min(self.item_count);
        upper_bytes.max(dead_item_count * (self.size_bytes / self.item_count.max(1)))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::engine::{Change, Embedded, Engine, ReadSet, WriteSet};

    /// fjall halts writes at 30 runs.
    const RUN_COUNT: u64 = 32;

    #[test]
    fn writes_continue_when_fjall_does_not_compact_level_0_during_a_long_read() {
        let directory = tempfile::tempdir().unwrap();
        let engine = Embedded::open(&directory).unwrap();
        let entries = engine.writer.lock().storage.entries.clone();
        let long_read = engine.publisher.current_snapshot();
        let (done_sender, done_receiver) = mpsc::channel();
        thread::spawn(move || {
            for revision in 1..=RUN_COUNT {
                let value = Some(revision.to_string().into());
                let change = Change { key: "a".into(), revision, value, expires_at_millis: 0 };
                let mut decide =
                    |_| WriteSet { revision, entries: vec![change.clone()], ..WriteSet::default() };
                engine.transact(&ReadSet::default(), &mut decide).unwrap();
                // Unlike fjall's own flush, this schedules no compaction.
                entries.tree.flush_active_memtable(0).unwrap();
            }
            done_sender.send(engine).unwrap();
        });
        let engine = done_receiver.recv_timeout(Duration::from_secs(60)).expect("writes halted");
        let stored = engine.publisher.current_snapshot().get("a").unwrap().unwrap();
        assert_eq!(stored.value, RUN_COUNT.to_string());
        assert_eq!(long_read.get("a").unwrap(), None);
    }
}
