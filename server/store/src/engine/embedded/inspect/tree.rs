//! Read-only validation of one keyspace's LSM tree: its `current` file, manifest and tables.
//!
//! fjall stores a checksum of each manifest and of each table, but never verifies either.

use std::{
    fs::{self, File},
    io::{self, BufReader, ErrorKind},
    path::{Path, PathBuf},
    sync::Arc,
};

use bytes::Buf;
use lsm_tree::{
    Cache, Checksum, DescriptorTable, SeqNo, Table, checksum::ChecksummedWriter,
    table::filter::standard_bloom::Builder as BloomBuilder,
};
use xxhash_rust::xxh3::xxh3_128;

use super::findings::{Findings, create_corruption_error};
use crate::engine::embedded::layout::{ENTRIES_ID, METADATA_KEYS};

const MAX_OPEN_TABLES: usize = 64;

#[derive(Clone, Copy)]
pub(crate) enum Depth {
    /// Reads everything but the tables' data blocks.
    StartUp,
    /// Reads every byte.
    Full,
}

pub(crate) struct Tree {
    /// In the order of lookups: newest first.
    pub(crate) tables: Vec<TableFile>,
    /// `false` if the manifest is unreadable, in which case `tables` lists the directory's files.
    pub(crate) has_manifest: bool,
}

pub(crate) struct TableFile {
    pub(crate) path: PathBuf,
    /// `None` if the table's metadata or index is unreadable.
    pub(crate) table: Option<Table>,
}

#[derive(Default)]
struct ManifestEntry {
    table_id: u64,
    level: u8,
    checksum: u128,
    global_seqno: SeqNo,
}

impl Tree {
    pub(super) fn inspect(
        database_path: &Path,
        keyspace_id: u64,
        depth: Depth,
        findings: &mut Findings,
    ) -> io::Result<Self> {
        let path = database_path.join(format!("keyspaces/{keyspace_id}"));
        let manifest = read_manifest(&path, findings)?;
        let mut tree = Self { tables: Vec::new(), has_manifest: manifest.is_some() };
        let tables_path = path.join("tables");
        let entries = match manifest {
            Some(entries) => entries,
            None => list_numbered_files(&tables_path, "")?
                .into_iter()
                .map(|table_id| ManifestEntry { table_id, ..ManifestEntry::default() })
                .collect(),
        };
        let cache = Arc::new(Cache::with_capacity_bytes(0));
        let descriptors = Arc::new(DescriptorTable::new(MAX_OPEN_TABLES));
        for entry in entries {
            let path = tables_path.join(entry.table_id.to_string());
            let table =
                findings.check_read(&path, open_table(&path, &entry, &cache, &descriptors))?;
            if let Some(table) = &table {
                let result = match depth {
                    Depth::Full if tree.has_manifest => verify_checksum(&path, entry.checksum),
                    _ if keyspace_id == ENTRIES_ID => read_metadata_keys(table),
                    _ => Ok(()),
                };
                findings.check_read(&path, result)?;
            }
            tree.tables.push(TableFile { path, table });
        }
        Ok(tree)
    }

    pub(super) fn iter_tables(&self) -> impl Iterator<Item = &Table> {
        self.tables.iter().filter_map(|file| file.table.as_ref())
    }
}

fn read_manifest(
    tree_path: &Path,
    findings: &mut Findings,
) -> io::Result<Option<Vec<ManifestEntry>>> {
    let current_path = tree_path.join("current");
    let current = fs::read(&current_path).and_then(|content| {
        let mut input = &content[..];
        let fields = input.try_get_u64_le().ok().zip(input.try_get_u128_le().ok());
        fields.ok_or_else(|| create_corruption_error("the file is truncated"))
    });
    let Some((version, checksum)) = findings.check_read(&current_path, current)? else {
        return Ok(None);
    };
    let path = tree_path.join(format!("v{version}"));
    let entries = fs::read(&path).and_then(|content| {
        if xxh3_128(&content) != checksum {
            return Err(create_corruption_error("its checksum differs from the one in `current`"));
        }
        parse_manifest(&content).ok_or_else(|| create_corruption_error("invalid list of tables"))
    });
    findings.check_read(&path, entries)
}

fn parse_manifest(content: &[u8]) -> Option<Vec<ManifestEntry>> {
    let archive = sfa::Reader::from_reader(&mut io::Cursor::new(content)).ok()?;
    let mut input = content.get(archive.toc().section(b"tables")?.pos() as usize..)?;
    let mut entries = Vec::new();
    for level in 0..input.try_get_u8().ok()? {
        for _run in 0..input.try_get_u8().ok()? {
            for _table in 0..input.try_get_u32_le().ok()? {
                let table_id = input.try_get_u64_le().ok()?;
                let _checksum_type = input.try_get_u8().ok()?;
                let checksum = input.try_get_u128_le().ok()?;
                let global_seqno = input.try_get_u64_le().ok()?;
                entries.push(ManifestEntry { table_id, level, checksum, global_seqno });
            }
        }
    }
    Some(entries)
}

/// Reads the blocks that fjall reads when it opens the table.
fn open_table(
    path: &Path,
    entry: &ManifestEntry,
    cache: &Arc<Cache>,
    descriptors: &Arc<DescriptorTable>,
) -> io::Result<Table> {
    let pin_filter = entry.level == 0;
    let pin_index = true;
    let table = Table::recover(
        path.into(),
        Checksum::from_raw(entry.checksum),
        entry.global_seqno,
        0,
        cache.clone(),
        Some(descriptors.clone()),
        pin_filter,
        pin_index,
    )
    .map_err(convert_table_error)?;
    if table.id() != entry.table_id {
        return Err(create_corruption_error(&format!("the file holds table {}", table.id())));
    }
    Ok(table)
}

/// Reads the blocks that the engine reads when it starts.
fn read_metadata_keys(table: &Table) -> io::Result<()> {
    for key in METADATA_KEYS {
        table.get(key, SeqNo::MAX, BloomBuilder::get_hash(key)).map_err(convert_table_error)?;
    }
    Ok(())
}

fn verify_checksum(path: &Path, expected: u128) -> io::Result<()> {
    let mut hasher = ChecksummedWriter::new(io::sink());
    io::copy(&mut BufReader::with_capacity(1 << 16, File::open(path)?), &mut hasher)?;
    if hasher.checksum().into_u128() != expected {
        return Err(create_corruption_error("its checksum differs from the one in the manifest"));
    }
    Ok(())
}

pub(super) fn convert_table_error(error: lsm_tree::Error) -> io::Error {
    match error {
        // A seek before the start of a short file fails with `InvalidInput`.
        lsm_tree::Error::Io(error)
            if !matches!(error.kind(), ErrorKind::UnexpectedEof | ErrorKind::InvalidInput) =>
        {
            error
        }
        _ => create_corruption_error("a block or the trailer is invalid"),
    }
}

/// Returns, in ascending order, the numbers that precede `suffix` in the file names in `path`.
pub(super) fn list_numbered_files(path: &Path, suffix: &str) -> io::Result<Vec<u64>> {
    let entries = match fs::read_dir(path) {
        Err(error) if error.kind() == ErrorKind::NotFound => return Ok(Vec::new()),
        entries => entries?,
    };
    let mut numbers = Vec::new();
    for entry in entries {
        let name = entry?.file_name();
        numbers
            .extend(name.to_str().and_then(|name| name.strip_suffix(suffix)?.parse::<u64>().ok()));
    }
    numbers.sort_unstable();
    Ok(numbers)
}
