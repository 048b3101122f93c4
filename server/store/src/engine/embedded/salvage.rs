//! Reads the intact data of a corrupt database.

use std::{cell::RefCell, fs::File, io, iter, path::Path};

use lsm_tree::{
    CompressionType, InternalValue, Memtable, SeqNo, Slice,
    coding::Decode,
    merge::Merger,
    table::{Scanner, block::Header},
};

use super::{
    inspect::{
        Inspection,
        journal::{Segment, parse_segments, read_journal},
        tree::TableFile,
    },
    layout::{ENTRIES_ID, PAST_UTF8},
};

type Items<'a> = Box<dyn Iterator<Item = InternalValue> + 'a>;

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Content {
    Entries,
    /// The separated values, and the idempotency records of all generations.
    Records,
}

impl Content {
    fn of_keyspace(keyspace_id: u64) -> Self {
        if keyspace_id == ENTRIES_ID { Self::Entries } else { Self::Records }
    }

    fn noun(self) -> &'static str {
        match self {
            Self::Entries => "keys",
            Self::Records => "idempotency records or large values",
        }
    }
}

pub(super) struct Salvage<'a> {
    inspection: &'a Inspection,
    journal_entries: Memtable,
    journal_records: Memtable,
    losses: RefCell<Vec<String>>,
}

impl<'a> Salvage<'a> {
    /// Loads every intact batch of the journals, including those that follow corruption.
    pub(super) fn load(inspection: &'a Inspection) -> io::Result<Self> {
        let salvage = Self {
            inspection,
            journal_entries: Memtable::new(0),
            journal_records: Memtable::new(0),
            losses: RefCell::default(),
        };
        for path in &inspection.journal_paths {
            for segment in parse_segments(&read_journal(path)?, inspection.database_id()) {
                let Segment::Intact(batch) = segment else { continue };
                // The batch's own sequence number has no checksum. The watermark's has one, and
                // sorts the same.
                let seqno = batch.previous.map_or(batch.seqno, |previous| {
                    previous.seqnos.get(&ENTRIES_ID).map_or(0, |seqno| seqno + 1)
                });
                for item in batch.items {
                    let value = item.decompress_value()?;
                    let version =
                        InternalValue::from_components(item.key, &*value, seqno, item.value_type);
                    salvage.get_memtable(Content::of_keyspace(item.keyspace_id)).insert(version);
                }
            }
        }
        Ok(salvage)
    }

    /// Yields the newest readable version of each key, unless that is a tombstone.
    pub(super) fn read_items(&self, content: Content) -> impl Iterator<Item = InternalValue> {
        let mut sources: Vec<Items<'_>> = vec![Box::new(self.get_memtable(content).iter())];
        for (&keyspace_id, tree) in &self.inspection.trees {
            if Content::of_keyspace(keyspace_id) != content {
                continue;
            }
            if !tree.has_manifest {
                self.losses.borrow_mut().push(format!(
                    "the list of tables of keyspace {keyspace_id}, so every table file was read; \
                     if one was missing or obsolete, {} may be absent or outdated",
                    content.noun()
                ));
            }
            sources.extend(tree.tables.iter().map(|file| self.read_table(file, content)));
        }
        let mut last_key = None;
        Merger::new(sources.into_iter().map(|source| source.map(Ok)).collect())
            .flatten()
            .filter(move |item| {
                last_key.replace(item.key.user_key.clone()).as_ref() != Some(&item.key.user_key)
            })
            .filter(|item| !item.is_tombstone())
    }

    /// Returns the newest readable value of `key` in the entries.
    pub(super) fn read_entry(&self, key: &[u8]) -> Option<Slice> {
        let tables =
            self.inspection.trees.get(&ENTRIES_ID).into_iter().flat_map(|tree| &tree.tables);
        let versions = tables.filter_map(|file| match &file.table {
            Some(table) => table.range(Slice::from(key)..=key.into()).next()?.ok(),
            None => scan_data_blocks(&file.path).flatten().find(|item| item.key.user_key == key),
        });
        let newest = versions
            .chain(self.journal_entries.get(key, SeqNo::MAX))
            .max_by_key(|item| item.key.seqno);
        newest.map(|item| item.value)
    }

    pub(super) fn add_loss(&self, loss: String) {
        self.losses.borrow_mut().push(loss);
    }

    /// Describes the parts of tables that `read_items` could not read.
    pub(super) fn into_losses(self) -> Vec<String> {
        self.losses.into_inner()
    }

    fn get_memtable(&self, content: Content) -> &Memtable {
        match content {
            Content::Entries => &self.journal_entries,
            Content::Records => &self.journal_records,
        }
    }

    /// Yields the items of the table's intact blocks, and records each gap as a loss.
    fn read_table<'b>(&'b self, file: &'b TableFile, content: Content) -> Items<'b> {
        let mut results: Box<dyn Iterator<Item = _>> = match &file.table {
            Some(table) => Box::new(table.iter()),
            None => scan_data_blocks(&file.path),
        };
        let mut last_key = None;
        Box::new(iter::from_fn(move || {
            let mut has_gap = false;
            let item = results.find_map(|result| result.inspect_err(|_| has_gap = true).ok());
            let next_key = item.as_ref().map(|item| item.key.user_key.clone());
            if has_gap {
                let format_bound = |preposition, key: Option<&[u8]>| match key {
                    Some(key) if content == Content::Entries && key < PAST_UTF8 => {
                        format!(" {preposition} {:?}", String::from_utf8_lossy(key))
                    }
                    _ => String::new(),
                };
                self.losses.borrow_mut().push(format!(
                    "the {}{}{} in {}, except those that a journal holds",
                    content.noun(),
                    format_bound("from", last_key.as_deref()),
                    format_bound("up to", next_key.as_deref()),
                    file.path.display(),
                ));
            }
            last_key = next_key;
            item
        }))
    }
}

/// Reads a table without its index, up to the first block that is not an intact data block.
fn scan_data_blocks(path: &Path) -> Box<dyn Iterator<Item = lsm_tree::Result<InternalValue>>> {
    let open_scanner = || {
        let header = Header::decode_from(&mut File::open(path)?)?;
        let is_compressed = header.data_length != header.uncompressed_length;
        let compression = if is_compressed { CompressionType::Lz4 } else { CompressionType::None };
        Scanner::new(path, usize::MAX, compression, 0)
    };
    let items = open_scanner().into_iter().flatten().map_while(Result::ok).map(Ok);
    // Without the table's metadata, there is no way to verify that the last data block was read.
    Box::new(items.chain([Err(lsm_tree::Error::Unrecoverable)]))
}
