//! Detects corrupt and missing files in a data directory, without changing it.
//!
//! This must precede fjall's recovery, which truncates a journal at the first unreadable byte and
//! deletes a keyspace that has no `current` file.

mod continuity;
mod findings;
pub(super) mod journal;
pub(super) mod tree;

use std::{
    collections::BTreeMap,
    fs, io,
    path::{Path, PathBuf},
};

use lsm_tree::{Slice, Table};

pub(super) use self::tree::Depth;
use self::{
    continuity::{ContinuityCheck, CorruptRegion},
    findings::{Findings, create_corruption_error},
    journal::{MAGIC_BYTES, parse_segments, read_journal},
    tree::{Tree, convert_table_error, list_numbered_files},
};
use super::{
    directory::{Directory, Format},
    error::OpenErrorKind,
    layout::ENTRIES_ID,
    watermark::{WATERMARK_FILE, Watermark},
};

/// The keyspace in which fjall lists the others.
const CATALOG_ID: u64 = 0;

#[derive(Default)]
pub(super) struct Inspection {
    pub(super) findings: Findings,
    pub(super) format: Option<Format>,
    pub(super) watermark: Option<Watermark>,
    /// By keyspace id, without the catalog.
    pub(super) trees: BTreeMap<u64, Tree>,
    /// The readable journals, oldest first.
    pub(super) journal_paths: Vec<PathBuf>,
    /// The remains of a batch that was never acknowledged.
    pub(super) torn_regions: Vec<CorruptRegion>,
}

impl Inspection {
    pub(super) fn run(directory: &Directory, depth: Depth) -> Result<Self, OpenErrorKind> {
        let mut inspection = Self { format: directory.read_format()?, ..Self::default() };
        if inspection.format.is_none() {
            let cause = "is missing or does not hold a version number";
            inspection.findings.add_corruption(&directory.format_path(), cause);
        }
        let path = directory.find_database()?.ok_or(OpenErrorKind::NoDatabase)?;
        inspection.check_version(&path)?;
        inspection.read_watermark(&path)?;
        for keyspace_id in inspection.list_keyspaces(&path)? {
            let tree = Tree::inspect(&path, keyspace_id, depth, &mut inspection.findings)?;
            inspection.trees.insert(keyspace_id, tree);
        }
        inspection.check_journals(&path)?;
        Ok(inspection)
    }

    pub(super) fn database_id(&self) -> Option<u64> {
        self.watermark.as_ref().map(|watermark| watermark.database_id)
    }

    fn check_version(&mut self, database_path: &Path) -> io::Result<()> {
        let path = database_path.join("version");
        let content = self.findings.check_read(&path, fs::read(&path))?;
        if content.is_some_and(|content| content != MAGIC_BYTES) {
            self.findings.add_corruption(&path, "is corrupt: it does not name fjall's format 3");
        }
        Ok(())
    }

    fn read_watermark(&mut self, database_path: &Path) -> io::Result<()> {
        let path = database_path.join(WATERMARK_FILE);
        // In format 1 the file is absent, or left incomplete by an interrupted migration.
        if self.format == Some(Format::V1) || self.format.is_none() && !path.try_exists()? {
            return Ok(());
        }
        let watermark = fs::read(&path).and_then(|content| {
            Watermark::from_file_content(&content)
                .ok_or_else(|| create_corruption_error("checksum mismatch"))
        });
        self.watermark = self.findings.check_read(&path, watermark)?;
        if self.watermark.is_none() {
            let loss =
                "the watermark, so writes missing from the journal's end would go undetected";
            self.findings.losses.push(loss.into());
        }
        Ok(())
    }

    /// Lists the keyspace ids in the catalog or, if that is corrupt, those that have a directory.
    fn list_keyspaces(&mut self, database_path: &Path) -> io::Result<Vec<u64>> {
        let corruption_count = self.findings.corruptions.len();
        let catalog = Tree::inspect(database_path, CATALOG_ID, Depth::Full, &mut self.findings)?;
        let mut keyspace_ids = match self.findings.corruptions.len() == corruption_count {
            true => read_catalog(&catalog).map_err(convert_table_error)?,
            false => list_numbered_files(&database_path.join("keyspaces"), "")?,
        };
        keyspace_ids.retain(|&id| id > ENTRIES_ID);
        keyspace_ids.insert(0, ENTRIES_ID);
        Ok(keyspace_ids)
    }

    fn check_journals(&mut self, database_path: &Path) -> io::Result<()> {
        let corruption_count = self.findings.corruptions.len();
        let journal_ids = list_numbered_files(database_path, ".jnl")?;
        let get_path = |journal_id| database_path.join(format!("{journal_id}.jnl"));
        if journal_ids.is_empty() {
            self.findings.add_corruption(database_path, "has no journal (*.jnl)");
        }
        for &[journal_id, next_id] in journal_ids.array_windows() {
            if next_id > journal_id + 1 {
                self.findings.add_corruption(&get_path(journal_id + 1), "is missing");
            }
        }

        let get_seqno = |tree: &Tree| tree.iter_tables().map(Table::get_highest_seqno).max();
        let table_seqnos = self.trees.iter().map(|(&id, tree)| (id, get_seqno(tree))).collect();
        let database_id = self.database_id();
        let mut check = ContinuityCheck::new(table_seqnos);
        for path in journal_ids.into_iter().map(get_path) {
            let Some(content) = self.findings.check_read(&path, read_journal(&path))? else {
                continue;
            };
            for segment in parse_segments(&content, database_id) {
                check.add_segment(&path, segment);
            }
            self.journal_paths.push(path);
        }
        if self.watermark.is_none() && self.findings.corruptions.len() > corruption_count {
            self.findings.losses.push("the writes that only a missing journal held".into());
        }
        let watermark_path = database_path.join(WATERMARK_FILE);
        let (findings, torn_regions) = check.finish(&watermark_path, self.watermark.as_ref());
        self.findings.corruptions.extend(findings.corruptions);
        self.findings.losses.extend(findings.losses);
        self.torn_regions = torn_regions;
        Ok(())
    }
}

/// Returns the ids for which the catalog holds a name, under the key `n` + id.
fn read_catalog(catalog: &Tree) -> lsm_tree::Result<Vec<u64>> {
    let mut exists_by_id = BTreeMap::new();
    for table in catalog.iter_tables() {
        for item in table.range(Slice::from("n")..Slice::from("o")) {
            let item = item?;
            if let Ok(id) = item.key.user_key[1..].try_into().map(u64::from_be_bytes) {
                exists_by_id.entry(id).or_insert(!item.is_tombstone());
            }
        }
    }
    Ok(exists_by_id.into_iter().filter_map(|(id, exists)| exists.then_some(id)).collect())
}
