//! The changes of one batch, in the compact form that the watch history retains and engines store.
//!
//! An event is a flags byte, its revision (u64), the lengths of its key (u16) and value (u32), all
//! little-endian, and then that key and value. One buffer per batch costs a write no allocation.

use bytes::{Buf, Bytes};
use raincheck_proto::store::EventKind;

const STARTS_COMMIT_FLAG: u8 = 0x80;

/// The encoded size of an event without its key and value.
pub(crate) const EVENT_HEADER_BYTES: usize = 15;

/// One change in an [`EventLog`].
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct EventRef<'a> {
    pub(crate) kind: EventKind,
    /// Whether this is the first change of a transaction.
    pub(crate) starts_commit: bool,
    pub(crate) revision: u64,
    pub(crate) key: &'a [u8],
    pub(crate) value: &'a [u8],
}

impl<'a> EventRef<'a> {
    pub(crate) fn encode(&self, buffer: &mut Vec<u8>) {
        buffer.push(self.kind as u8 | if self.starts_commit { STARTS_COMMIT_FLAG } else { 0 });
        buffer.extend_from_slice(&self.revision.to_le_bytes());
        buffer.extend_from_slice(&(self.key.len() as u16).to_le_bytes());
        buffer.extend_from_slice(&(self.value.len() as u32).to_le_bytes());
        buffer.extend_from_slice(self.key);
        buffer.extend_from_slice(self.value);
    }

    /// Decodes the event at the start of `input`, and advances `input` past it.
    pub(crate) fn decode(input: &mut &'a [u8]) -> Option<Self> {
        let mut header = input.split_off(..EVENT_HEADER_BYTES)?;
        let flags = header.get_u8();
        Some(Self {
            kind: EventKind::try_from(i32::from(flags & !STARTS_COMMIT_FLAG)).ok()?,
            starts_commit: flags & STARTS_COMMIT_FLAG != 0,
            revision: header.get_u64_le(),
            key: input.split_off(..header.get_u16_le().into())?,
            value: input.split_off(..header.get_u32_le() as usize)?,
        })
    }
}

/// Every change of one batch, in order. Its revisions are consecutive.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct EventLog {
    /// The store's revision before the batch.
    pub previous_revision: u64,
    /// The store's revision after the batch.
    pub revision: u64,
    /// The encoded events, which are opaque to an engine.
    pub encoded: Bytes,
}

impl EventLog {
    pub(crate) fn iter(&self) -> impl Iterator<Item = EventRef<'_>> {
        let mut remaining = &self.encoded[..];
        std::iter::from_fn(move || EventRef::decode(&mut remaining))
    }

    /// Whether the store was at `revision` before or during this batch. That is false for a
    /// revision that the store jumped over.
    pub(crate) fn contains_revision(&self, revision: u64) -> bool {
        revision == self.previous_revision
            || self
                .iter()
                .next()
                .is_some_and(|first| (first.revision..=self.revision).contains(&revision))
    }

    /// The size that counts against [`MAX_HISTORY_BYTES`].
    pub(crate) fn size_bytes(&self) -> usize {
        const OVERHEAD_BYTES: usize = 256;
        self.encoded.len() + OVERHEAD_BYTES
    }
}

/// The size of the most recent batches from which a Watch can resume.
pub(crate) const MAX_HISTORY_BYTES: usize = 64 << 20;
