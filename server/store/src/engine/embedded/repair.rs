//! The offline commands `verify` and `repair`.

use std::{
    collections::BTreeMap,
    path::{Path, PathBuf},
};

use bytes::Bytes;

use super::{
    directory::Directory,
    engine::Embedded,
    error::{Corruption, OpenError, OpenErrorKind},
    inspect::{Depth, Inspection},
    layout::{
        CLOCK_KEY, DELETED_PREFIXES_KEY, PAST_UTF8, REVISION_KEY, decode, decode_checkpoint,
        decode_deleted_prefixes, encode_value_key, to_read_error,
    },
    loader::Loader,
    salvage::{Content, Salvage},
    view::is_deleted,
};
use crate::{
    clock::{Checkpoint, read_wall_millis},
    engine_api::{Change, StoredRecord},
    idempotency::{export_record, import_record},
};

/// The result of [`Embedded::repair`].
#[derive(Debug)]
pub struct RepairReport {
    /// The corruption that made the repair necessary.
    pub corruptions: Vec<Corruption>,
    /// Describes each part of the data that could not be recovered.
    pub losses: Vec<String>,
    /// The number of keys in the repaired store.
    pub key_count: u64,
    /// The new path of the unchanged original database.
    pub original_path: PathBuf,
}

impl Embedded {
    /// Reads every file of the data directory at `path`, which no store may be using, and returns
    /// the corruption that it finds. It changes no data.
    pub fn verify(path: impl AsRef<Path>) -> Result<Vec<Corruption>, OpenError> {
        let path = path.as_ref();
        Directory::lock_existing(path)
            .and_then(|directory| Inspection::run(&directory, Depth::Full))
            .map(|inspection| inspection.findings.corruptions)
            .map_err(|kind| OpenError::new(path, kind))
    }

    /// Replaces a corrupt database at `path` with a copy of its intact data, and keeps the original.
    /// Returns `None`, and changes nothing, if [`verify`](Self::verify) finds no corruption.
    pub fn repair(path: impl AsRef<Path>) -> Result<Option<RepairReport>, OpenError> {
        let path = path.as_ref();
        repair_directory(path).map_err(|kind| OpenError::new(path, kind))
    }
}

fn repair_directory(path: &Path) -> Result<Option<RepairReport>, OpenErrorKind> {
    let directory = Directory::lock_existing(path)?;
    directory.restore_database_path()?;
    let inspection = Inspection::run(&directory, Depth::Full)?;
    if inspection.findings.corruptions.is_empty() {
        return Ok(None);
    }
    directory.remove_temporary_databases()?;
    let salvage = Salvage::load(&inspection)?;
    let acknowledged_revision =
        inspection.watermark.as_ref().map_or(0, |watermark| watermark.revision);
    let (key_count, original_path) = directory
        .replace_and_keep_database(|draft| copy_data(&salvage, acknowledged_revision, draft))?;
    directory.write_format()?;
    let table_losses = salvage.into_losses();
    Ok(Some(RepairReport {
        corruptions: inspection.findings.corruptions,
        losses: [inspection.findings.losses, table_losses].concat(),
        key_count,
        original_path,
    }))
}

/// Writes a database at `draft` whose revision is at least `revision`. Returns its key count.
fn copy_data(salvage: &Salvage<'_>, mut revision: u64, draft: &Path) -> Result<u64, OpenErrorKind> {
    let mut loader = Loader::create(draft)?;
    let mut checkpoint = Checkpoint::default();
    let mut key_count = 0;
    let deleted_prefixes = salvage.read_entry(DELETED_PREFIXES_KEY);
    let deleted_prefixes =
        decode_deleted_prefixes(deleted_prefixes.as_deref().unwrap_or_default())?;
    // The entries whose values are separated, by the keys of those values.
    let mut incomplete_entries = BTreeMap::new();
    for item in salvage.read_items(Content::Entries) {
        match &*item.key.user_key {
            REVISION_KEY => revision = revision.max(decode(item.value)?.revision),
            CLOCK_KEY => {
                checkpoint = decode_checkpoint(&item.value)?;
                loader.add_metadata(CLOCK_KEY, &item.value);
            }
            // The loader rebuilds the expiry index.
            key if key > PAST_UTF8 => {}
            key => {
                let stored = decode(item.value)?;
                revision = revision.max(stored.revision);
                if is_deleted(&deleted_prefixes, key, &stored) {
                    continue;
                }
                let change = Change {
                    key: str::from_utf8(key).map_err(to_read_error)?.into(),
                    revision: stored.revision,
                    expires_at_millis: stored.expires_at_millis,
                    value: (!stored.is_value_omitted()).then_some(stored.value),
                };
                if change.value.is_some() {
                    loader.add_entry(&change)?;
                    key_count += 1;
                } else {
                    incomplete_entries.insert(encode_value_key(change.revision, key), change);
                }
            }
        }
    }

    let now_millis = checkpoint.extrapolate(read_wall_millis());
    for item in salvage.read_items(Content::Records) {
        if item.key.user_key.starts_with(PAST_UTF8) {
            if let Some(change) = incomplete_entries.remove(&*item.key.user_key) {
                loader
                    .add_entry(&Change { value: Some(Bytes::from_owner(item.value)), ..change })?;
                key_count += 1;
            }
            continue;
        }
        let id = Bytes::from_owner(item.key.user_key);
        let stored = StoredRecord { id, body: Bytes::from_owner(item.value) };
        if let Some(record) = export_record(stored, now_millis).map_err(to_read_error)? {
            let expires_at_millis = now_millis + record.ttl_remaining_millis;
            let record = import_record(record, expires_at_millis).map_err(to_read_error)?;
            loader.add_record(&record, now_millis)?;
        }
    }
    for change in incomplete_entries.values() {
        salvage
            .add_loss(format!("the key {:?}, whose value is in no table or journal", change.key));
    }
    loader.finish(revision)?;
    Ok(key_count)
}
