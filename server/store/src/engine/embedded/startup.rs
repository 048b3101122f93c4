//! Prepares a data directory for fjall: creates, validates, recovers and migrates it.

use std::{collections::VecDeque, fs::File, path::Path};

use super::{
    batch::Batch,
    directory::{Directory, Format},
    error::OpenErrorKind,
    history::recover_history,
    inspect::{Depth, Inspection},
    storage::Storage,
};
use crate::engine_api::EventLog;

/// Opens the data directory at `path`. If it is corrupt, fails without changing it. Also returns the
/// batches that lead to its revision.
pub(super) fn open_directory(
    path: &Path,
) -> Result<(Directory, Storage, VecDeque<EventLog>), OpenErrorKind> {
    let directory = Directory::create_and_lock(path)?;
    let is_created = directory.initialize(|draft| Storage::open(draft).map(drop))?;
    let (format, mut history) =
        if is_created { (Format::V2, VecDeque::new()) } else { validate_and_recover(&directory)? };
    // Recovery syncs the journal, so what a killed process wrote is durable before it is read.
    let mut storage = Storage::open(&directory.database_path())?;
    if format == Format::V1 {
        migrate_format(&directory, &mut storage)?;
    }
    tracing::info!(
        path = %directory.path().display(),
        created = is_created,
        "opened the data directory"
    );
    if history.back().is_some_and(|last| last.revision != storage.batches.revision()) {
        history.clear();
    }
    Ok((directory, storage, history))
}

fn validate_and_recover(
    directory: &Directory,
) -> Result<(Format, VecDeque<EventLog>), OpenErrorKind> {
    let inspection = Inspection::run(directory, Depth::StartUp)?;
    if let Some(corruption) = inspection.findings.corruptions.into_iter().next() {
        return Err(OpenErrorKind::Corrupt(corruption));
    }
    for region in inspection.torn_regions {
        let journal = File::options().write(true).open(&region.path)?;
        journal.set_len(region.offset as u64)?;
        journal.sync_all()?;
        tracing::warn!(
            journal = %region.path.display(),
            offset = region.offset,
            "discarded an incomplete batch at the end of the journal"
        );
    }
    let history = recover_history(&inspection.journal_paths)?;
    directory.restore_database_path()?;
    directory.remove_temporary_databases()?;
    // fjall requires its lock file, which holds no data.
    File::create(directory.database_path().join("lock"))?;
    Ok((inspection.format.expect("an unreadable FORMAT file is reported as corruption"), history))
}

/// `FORMAT` changes last, so after a crash the migration runs again.
fn migrate_format(directory: &Directory, storage: &mut Storage) -> Result<(), OpenErrorKind> {
    storage.batches.commit(Batch::new(&storage.database), storage.batches.revision())?;
    // No watermark can detect the loss of a format 1 batch, so none may remain only in a journal.
    for name in storage.database.list_keyspace_names() {
        storage.database.keyspace(&name, Default::default)?.flush(true)?;
    }
    directory.write_format()?;
    tracing::info!("migrated the data directory from format 1 to format 2");
    Ok(())
}
