//! Loads a backup into a new database, which replaces the empty one only once it is complete.

use std::{io::Read, path::Path};

use super::{engine::Embedded, error::OpenErrorKind, loader::Loader};
use crate::{
    backup::{Backup, RestoreError, Restored},
    clock::read_wall_millis,
    engine_api::{EngineError, Range, ReadPoint},
};

impl Embedded {
    /// Loads `backup` into this store, which must hold no keys. On failure the store is unchanged.
    pub fn restore(self, backup: impl Read) -> Result<Restored, RestoreError> {
        let (first_page, ..) = self.read_page(&Range::full_range(String::new(), 1))?;
        if !first_page.entries.is_empty() {
            return Err(RestoreError::NotEmpty);
        }
        let directory = self.into_directory();
        // The new database has no checkpoint, so its clock starts as the wall clock.
        let now_millis = read_wall_millis();
        let backup =
            Backup::open(backup, ReadPoint { now_millis, ..first_page.read_point }, now_millis)?;
        directory.replace_database(|draft| load_backup(draft, backup, now_millis))
    }
}

fn load_backup(
    draft: &Path,
    mut backup: Backup<impl Read>,
    now_millis: u64,
) -> Result<Restored, RestoreError> {
    let mut loader = Loader::create(draft)?;
    while let Some(changes) = backup.read()? {
        changes.entries.iter().try_for_each(|change| loader.add_entry(change))?;
        changes.records.iter().try_for_each(|record| loader.add_record(record, now_millis))?;
    }
    let restored = backup.finish()?;
    loader.finish(restored.revision)?;
    Ok(restored)
}

impl From<OpenErrorKind> for RestoreError {
    fn from(kind: OpenErrorKind) -> Self {
        EngineError::Write(kind.to_string()).into()
    }
}
