//! A read-only parser of fjall's journal. fjall's own is private, and truncates the file.

use std::{borrow::Cow, fs::File, io, iter, os::unix::fs::FileExt, path::Path};

use bytes::Buf;
use lsm_tree::ValueType;
use xxhash_rust::xxh3::xxh3_64;

use crate::engine::embedded::{
    layout::{ENTRIES_ID, REVISION_KEY, decode},
    watermark::Watermark,
};

const START_TAG: u8 = 1;
const ITEM_TAG: u8 = 2;
const END_TAG: u8 = 3;

/// Ends each batch, and is the content of fjall's `version` file.
pub(super) const MAGIC_BYTES: &[u8] = b"FJL\x03";

pub(crate) enum Segment<'a> {
    Intact(Batch<'a>),
    /// Starts at `offset`, and extends to the next intact batch or the end of the journal.
    Corrupt {
        offset: usize,
    },
}

pub(crate) struct Batch<'a> {
    /// fjall's checksum does not cover this field.
    pub(crate) seqno: u64,
    pub(crate) items: Vec<Item<'a>>,
    /// The store's revision after this batch, if the batch stores it.
    pub(super) revision: Option<u64>,
    /// The watermark before this batch.
    pub(crate) previous: Option<Watermark>,
}

pub(crate) struct Item<'a> {
    pub(crate) keyspace_id: u64,
    pub(crate) key: &'a [u8],
    pub(crate) value_type: ValueType,
    stored_value: &'a [u8],
    /// Set if `stored_value` is compressed with LZ4.
    decompressed_bytes: Option<usize>,
}

impl<'a> Item<'a> {
    pub(crate) fn decompress_value(&self) -> io::Result<Cow<'a, [u8]>> {
        let Some(length) = self.decompressed_bytes else { return Ok(self.stored_value.into()) };
        lz4_flex::block::decompress(self.stored_value, length)
            .map(Cow::Owned)
            .map_err(io::Error::other)
    }
}

/// Reads the journal at `path`, without the zeros that fjall preallocates at its end.
pub(crate) fn read_journal(path: &Path) -> io::Result<Vec<u8>> {
    static ZEROS: [u8; 1 << 16] = [0; _];
    let file = File::open(path)?;
    let mut length = file.metadata()?.len() as usize;
    let mut buffer = vec![0; ZEROS.len()];
    while length > 0 {
        let chunk = &mut buffer[..length.min(ZEROS.len())];
        length -= chunk.len();
        file.read_exact_at(chunk, length as u64)?;
        if *chunk != ZEROS[..chunk.len()] {
            length += chunk.iter().rposition(|&byte| byte != 0).map_or(0, |index| index + 1);
            break;
        }
    }
    let mut content = vec![0; length];
    file.read_exact_at(&mut content, 0)?;
    Ok(content)
}

/// Splits `content` into segments. After corruption, parsing resumes at the next intact batch that
/// carries `database_id`, or at any intact batch if that is `None`.
pub(crate) fn parse_segments(
    content: &[u8],
    database_id: Option<u64>,
) -> impl Iterator<Item = Segment<'_>> {
    let is_own_batch = move |(batch, _): (Batch<'_>, &[u8])| {
        database_id.is_none() || batch.previous.map(|previous| previous.database_id) == database_id
    };
    let mut remaining = content;
    iter::from_fn(move || {
        if remaining.is_empty() {
            return None;
        }
        if let Some((batch, rest)) = parse_batch(remaining) {
            remaining = rest;
            return Some(Segment::Intact(batch));
        }
        let offset = content.len() - remaining.len();
        let next_index = (1..remaining.len()).find(|&index| {
            remaining[index] == START_TAG
                && parse_batch(&remaining[index..]).is_some_and(is_own_batch)
        });
        remaining = &remaining[next_index.unwrap_or(remaining.len())..];
        Some(Segment::Corrupt { offset })
    })
}

/// Returns the intact batch at the start of `input`, and the bytes after it.
fn parse_batch(mut input: &[u8]) -> Option<(Batch<'_>, &[u8])> {
    input = input.strip_prefix(&[START_TAG])?;
    let item_count = input.try_get_u32_le().ok()?;
    let seqno = input.try_get_u64_le().ok()?;
    let body = input;
    let items: Vec<_> = (0..item_count).map(|_| parse_item(&mut input)).collect::<Option<_>>()?;
    let body = &body[..body.len() - input.len()];
    input = input.strip_prefix(&[END_TAG])?;
    let checksum = input.try_get_u64_le().ok()?;
    input = input.strip_prefix(MAGIC_BYTES)?;
    if checksum != xxh3_64(body) {
        return None;
    }

    let mut batch = Batch { seqno, items, revision: None, previous: None };
    let is_revision = |item: &&Item<'_>| item.keyspace_id == ENTRIES_ID && item.key == REVISION_KEY;
    if let Some(item) = batch.items.iter().rfind(is_revision) {
        let stored = decode((*item.decompress_value().ok()?).into()).ok()?;
        batch.revision = Some(stored.revision);
        batch.previous = Watermark::from_batch_value(&stored.value);
    }
    Some((batch, input))
}

fn parse_item<'a>(input: &mut &'a [u8]) -> Option<Item<'a>> {
    *input = input.strip_prefix(&[ITEM_TAG])?;
    let value_type = input.try_get_u8().ok()?.try_into().ok()?;
    let is_compressed = input.try_get_u8().ok()? != 0;
    let keyspace_id = input.try_get_u64_le().ok()?;
    let key_bytes = usize::from(input.try_get_u16_le().ok()?);
    let value_bytes = input.try_get_u32_le().ok()? as usize;
    let stored_bytes = input.try_get_u32_le().ok()? as usize;
    Some(Item {
        keyspace_id,
        key: input.split_off(..key_bytes)?,
        value_type,
        stored_value: input.split_off(..stored_bytes)?,
        decompressed_bytes: is_compressed.then_some(value_bytes),
    })
}
