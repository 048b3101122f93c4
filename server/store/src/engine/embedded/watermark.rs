//! The independent record of what the store has acknowledged.
//!
//! fjall treats any unreadable byte as the end of its journal, so it cannot detect missing batches.
//! Each batch therefore carries the watermark that preceded it, and the `watermark` file holds the
//! one that follows the last batch.

use std::{collections::BTreeMap, fs::File, io, os::unix::fs::FileExt, path::Path};

use prost::Message;
use xxhash_rust::xxh3::xxh3_64;

pub(super) const WATERMARK_FILE: &str = "watermark";

/// A disk writes one sector atomically, so a power failure leaves the old or the new watermark.
const SECTOR_BYTES: usize = 512;

/// The state of a database between two batches.
#[derive(Clone, PartialEq, Message)]
pub(crate) struct Watermark {
    /// Random. It distinguishes this database's batches from stored values that resemble a batch.
    #[prost(fixed64, tag = "1")]
    pub(super) database_id: u64,
    #[prost(uint64, tag = "2")]
    pub(super) batch_count: u64,
    #[prost(uint64, tag = "3")]
    pub(super) revision: u64,
    /// fjall's sequence number of the last batch that wrote to each keyspace, by keyspace id.
    #[prost(btree_map = "uint64, uint64", tag = "4")]
    pub(super) seqnos: BTreeMap<u64, u64>,
}

impl Watermark {
    /// Decodes the watermark that a batch carries. A batch of format 1 carries none.
    pub(super) fn from_batch_value(value: &[u8]) -> Option<Self> {
        Self::decode(value).ok().filter(|_| !value.is_empty())
    }

    /// Decodes the content of a watermark file, unless it is corrupt.
    pub(super) fn from_file_content(content: &[u8]) -> Option<Self> {
        let (checksum, body) = content.split_first_chunk()?;
        let is_intact = u64::from_le_bytes(*checksum) == xxh3_64(body);
        is_intact.then(|| Self::decode_length_delimited(body).ok())?
    }
}

pub(super) struct WatermarkFile {
    file: File,
    buffer: Vec<u8>,
}

impl WatermarkFile {
    /// Opens or creates the file in `database_path`, and makes `watermark` its durable content.
    pub(super) fn open(database_path: &Path, watermark: &Watermark) -> io::Result<Self> {
        let path = database_path.join(WATERMARK_FILE);
        let file = File::options().write(true).create(true).truncate(false).open(path)?;
        let mut opened = Self { file, buffer: Vec::new() };
        opened.write(watermark)?;
        opened.file.set_len(opened.buffer.len() as u64)?;
        opened.sync()?;
        File::open(database_path)?.sync_all()?;
        Ok(opened)
    }

    pub(super) fn sync(&self) -> io::Result<()> {
        self.file.sync_all()
    }

    /// Overwrites the file without a sync. A stale watermark on disk is still a lower bound.
    pub(super) fn write(&mut self, watermark: &Watermark) -> io::Result<()> {
        let file_bytes = self.buffer.len().max(SECTOR_BYTES);
        self.buffer.clear();
        self.buffer.extend_from_slice(&[0; size_of::<u64>()]);
        watermark.encode_length_delimited(&mut self.buffer)?;
        self.buffer.resize(self.buffer.len().max(file_bytes), 0);
        let (checksum, body) = self.buffer.split_at_mut(size_of::<u64>());
        checksum.copy_from_slice(&xxh3_64(body).to_le_bytes());
        self.file.write_all_at(&self.buffer, 0)
    }
}
