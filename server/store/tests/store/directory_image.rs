//! A data directory's files in memory, and a sample directory with every kind of file.

use std::{
    collections::BTreeMap,
    fs,
    path::{Path, PathBuf},
    sync::LazyLock,
    time::SystemTime,
};

use bytes::Bytes;
use prost::encoding::uint64;
use raincheck_store::engine::{
    Change, Embedded, Engine, EngineError, NewRecord, Range, ReadSet, WriteSet,
};
use tempfile::TempDir;

pub(crate) const SEALED_JOURNAL: &str = "fjall/1.jnl";
pub(crate) const ACTIVE_JOURNAL: &str = "fjall/2.jnl";
pub(crate) const WATERMARK: &str = "fjall/watermark";

/// The sample's batches have the revisions 1 to `BATCH_COUNT`.
pub(crate) const BATCH_COUNT: u64 = 40;

/// File contents by relative path.
#[derive(Clone, Default, PartialEq)]
pub(crate) struct Image(pub(crate) BTreeMap<PathBuf, Vec<u8>>);

impl Image {
    pub(crate) fn read(root: &Path) -> Self {
        let mut image = Self::default();
        let mut directories = vec![root.to_owned()];
        while let Some(directory) = directories.pop() {
            for path in fs::read_dir(directory).unwrap().map(|entry| entry.unwrap().path()) {
                if path.is_dir() {
                    directories.push(path);
                } else {
                    image
                        .0
                        .insert(path.strip_prefix(root).unwrap().into(), fs::read(path).unwrap());
                }
            }
        }
        image
    }

    pub(crate) fn write_directory(&self) -> TempDir {
        let directory = tempfile::tempdir().unwrap();
        for (path, content) in &self.0 {
            let path = directory.path().join(path);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, content).unwrap();
        }
        directory
    }

    pub(crate) fn get_file(&mut self, path: impl AsRef<Path>) -> &mut Vec<u8> {
        self.0.get_mut(path.as_ref()).unwrap()
    }

    /// Returns the offset at which each batch of the journal at `path` ends.
    pub(crate) fn find_batch_ends(&self, path: &str) -> Vec<usize> {
        let windows = self.0[Path::new(path)].windows(4).enumerate();
        windows.filter(|(_, window)| window == b"FJL\x03").map(|(index, _)| index + 4).collect()
    }
}

/// Batches 1 to 10 are only in tables. 11 to 20 are in the sealed journal, and their entries, but
/// not their records, are also in a table. The rest are only in the active journal.
pub(crate) static SAMPLE: LazyLock<Image> = LazyLock::new(|| {
    let directory = tempfile::tempdir().unwrap();
    let path = directory.path();
    let write_batches = |count| {
        let engine = Embedded::open(path).unwrap();
        (0..count).for_each(|_| write_batch(&engine, None));
    };
    write_batches(10);
    flush_keyspaces(path, "");
    // fjall rotates a journal only at 64 MB, so the sample's journals are rotated here.
    fs::remove_file(path.join("fjall/0.jnl")).unwrap();
    fs::write(path.join(SEALED_JOURNAL), "").unwrap();
    write_batches(10);
    flush_keyspaces(path, "entries");
    write_batches(BATCH_COUNT - 20);
    let mut image = Image::read(path);
    let sealed_bytes = image.find_batch_ends(SEALED_JOURNAL)[9];
    let active_journal = image.get_file(SEALED_JOURNAL).split_off(sealed_bytes);
    image.0.insert(ACTIVE_JOURNAL.into(), active_journal);
    image
});

fn flush_keyspaces(path: &Path, name_prefix: &str) {
    let builder = fjall::Database::builder(path.join("fjall"));
    let database = builder.worker_threads_unchecked(0).open().unwrap();
    for name in database.list_keyspace_names() {
        if name.starts_with(name_prefix) {
            database.keyspace(&name, Default::default).unwrap().flush(true).unwrap();
        }
    }
}

/// Some values are long enough for the journal to compress them, and some to be separated.
fn create_value(revision: u64) -> Bytes {
    let length = match revision % 4 {
        0 => 4096,
        3 => 5000,
        _ => 20,
    };
    vec![revision as u8; length].into()
}

/// Writes one key and one record, both named for the next revision, and overwrites `last`.
pub(crate) fn write_batch(engine: &Embedded, value: Option<Bytes>) {
    let result = engine.transact(&ReadSet::default(), &mut |found| {
        let revision = found.revision + 1;
        let value = Some(value.clone().unwrap_or_else(|| create_value(revision)));
        let create_change =
            |key| Change { key, revision, value: value.clone(), expires_at_millis: 0 };
        let expires_at_millis =
            SystemTime::UNIX_EPOCH.elapsed().unwrap().as_millis() as u64 + 3_600_000;
        // The field of the store's record that holds its expiry time.
        let mut body = Vec::new();
        uint64::encode(3, &expires_at_millis, &mut body);
        WriteSet {
            revision,
            entries: [revision.to_string(), "last".into()].map(create_change).into(),
            records: vec![NewRecord { id: revision.to_string().into(), body, expires_at_millis }],
            ..WriteSet::default()
        }
    });
    result.unwrap();
}

/// Returns the revisions of the sample's batches whose key or record is absent. Checks that no
/// value is wrong, and that a scan agrees with the lookups.
pub(crate) async fn find_missing_batches(engine: &Embedded) -> Result<Vec<u64>, EngineError> {
    let range = Range {
        prefix: String::new(),
        after: String::new(),
        keys_only: false,
        max_entries: usize::MAX,
        max_bytes: usize::MAX,
    };
    let scanned = engine.scan(&range).await.map(|page| BTreeMap::from_iter(page.entries));
    let mut missing_revisions = Vec::new();
    let mut last_revision = 0;
    for revision in 1..=BATCH_COUNT {
        let key = revision.to_string();
        let stored = engine.get(&key).await?.stored;
        if let Ok(scanned) = &scanned {
            assert_eq!(scanned.get(&key), stored.as_ref());
        }
        if let Some(stored) = &stored {
            assert_eq!((stored.revision, &stored.value), (revision, &create_value(revision)));
            last_revision = revision;
        }
        let mut has_record = false;
        let query = ReadSet { records: vec![key.as_bytes()], ..ReadSet::default() };
        engine.transact(&query, &mut |found| {
            has_record = found.records[0].is_some();
            WriteSet { revision: found.revision, ..WriteSet::default() }
        })?;
        if stored.is_none() || !has_record {
            missing_revisions.push(revision);
        }
    }
    assert_eq!(scanned?["last"].revision, last_revision);
    Ok(missing_revisions)
}
