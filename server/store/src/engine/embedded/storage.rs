//! An open fjall database with the state that writing to it needs.

use std::path::Path;

use fjall::{Database, Keyspace};

use super::{
    batch::BatchWriter, error::OpenErrorKind, generations::Generations, keyspace::open_keyspace,
};

/// Limits how much of the journal a restart must replay.
const JOURNAL_BYTES: u64 = 128 << 20;

/// fjall panics on a smaller descriptor table.
const MIN_CACHED_FILES: usize = 10;

pub(super) struct Storage {
    pub(super) batches: BatchWriter,
    pub(super) generations: Generations,
    pub(super) entries: Keyspace,
    pub(super) database: Database,
}

impl Storage {
    /// Opens or creates the database at `path`.
    pub(super) fn open(path: &Path) -> Result<Self, OpenErrorKind> {
        // The other half is for journals, flushes, compactions, logs and the admin port.
        let cached_files = (raincheck::reserved_file_descriptors() / 2).max(MIN_CACHED_FILES);
        let database = Database::builder(path)
            .max_journaling_size(JOURNAL_BYTES)
            .max_cached_files(Some(cached_files))
            .open()?;
        let entries = open_keyspace(&database, "entries")?;
        let generations = Generations::open(&database)?;
        let batches = BatchWriter::open(path, &database, &entries)?;
        Ok(Self { batches, generations, entries, database })
    }
}
