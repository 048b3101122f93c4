//! Storage for received field blocks.
//!
//! The owner supplies it, so that connections can share one, and can keep a whole batch of requests
//! in it until it has decided which of them need a header map.

use crate::field_class::{FieldClass, Pseudo};

/// The field blocks that were received since the last [`clear`](Self::clear).
#[derive(Debug, Default)]
pub struct FieldBuffer {
    bytes: Vec<u8>,
    /// Later bytes belong to a field that is being decoded.
    committed_bytes: usize,
    entries: Vec<Entry>,
}

#[derive(Clone, Copy, Debug)]
struct Entry {
    name_start: usize,
    name_bytes: u32,
    value_bytes: u32,
    class: FieldClass,
    is_sensitive: bool,
}

/// Locates a block in its [`FieldBuffer`]. The default is an empty block.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct BlockId {
    start: usize,
    end: usize,
}

/// A received field, whose name and value are valid in HTTP/2.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Field<'a> {
    /// In lowercase.
    pub name: &'a [u8],
    /// It has no control character other than a tab.
    pub value: &'a [u8],
    /// Whether the peer forbade indexing it, which a proxy must pass on.
    pub is_sensitive: bool,
}

/// A header or trailer section.
#[derive(Clone, Copy, Debug)]
pub struct FieldBlock<'a> {
    bytes: &'a [u8],
    entries: &'a [Entry],
}

impl FieldBuffer {
    /// Returns a block of an event.
    ///
    /// # Panics
    ///
    /// It may panic if the buffer was cleared after that event.
    pub fn get(&self, block: BlockId) -> FieldBlock<'_> {
        FieldBlock { bytes: &self.bytes, entries: &self.entries[block.start..block.end] }
    }

    /// The memory in use. A few received bytes can add up to `max_header_list_bytes` to it.
    pub fn byte_count(&self) -> usize {
        self.bytes.len() + self.entries.len() * size_of::<Entry>()
    }

    /// Invalidates every [`BlockId`], and keeps the allocations.
    pub fn clear(&mut self) {
        self.bytes.clear();
        self.committed_bytes = 0;
        self.entries.clear();
    }

    /// Appends a copy of `block`, which is in another buffer.
    pub fn copy_block(&mut self, block: FieldBlock<'_>) -> BlockId {
        let mut copy = self.start_block();
        for (class, field) in block.classified_fields() {
            self.bytes.extend_from_slice(field.name);
            self.bytes.extend_from_slice(field.value);
            self.commit(&mut copy, field.name.len(), class, field.is_sensitive);
        }
        copy
    }

    pub(crate) fn start_block(&mut self) -> BlockId {
        // A connection error can leave part of a field.
        self.discard_pending();
        BlockId { start: self.entries.len(), end: self.entries.len() }
    }

    /// The buffer to which the next field's name and value are appended.
    pub(crate) fn pending_bytes(&mut self) -> &mut Vec<u8> {
        &mut self.bytes
    }

    /// Makes the pending bytes a field of `block`, which must be the last one.
    #[inline]
    pub(crate) fn commit(
        &mut self,
        block: &mut BlockId,
        name_bytes: usize,
        class: FieldClass,
        is_sensitive: bool,
    ) {
        let name_start = std::mem::replace(&mut self.committed_bytes, self.bytes.len());
        let value_bytes = (self.committed_bytes - name_start - name_bytes) as u32;
        self.entries.push(Entry {
            name_start,
            name_bytes: name_bytes as u32,
            value_bytes,
            class,
            is_sensitive,
        });
        block.end += 1;
    }

    pub(crate) fn discard_pending(&mut self) {
        self.bytes.truncate(self.committed_bytes);
    }

    /// Removes `block`, which must be the last one, when no event refers to it.
    pub(crate) fn discard(&mut self, block: BlockId) {
        if let Some(first) = self.entries.get(block.start) {
            self.committed_bytes = first.name_start;
            self.discard_pending();
            self.entries.truncate(block.start);
        }
    }
}

impl<'a> FieldBlock<'a> {
    /// A request's `:method`.
    #[inline]
    pub fn method(self) -> Option<Field<'a>> {
        self.find_pseudo(Pseudo::Method)
    }

    /// A request's `:scheme`, which only CONNECT lacks.
    #[inline]
    pub fn scheme(self) -> Option<Field<'a>> {
        self.find_pseudo(Pseudo::Scheme)
    }

    /// A request's `:authority`. Its syntax is not checked, since gRPC clients put the path of a
    /// Unix socket there.
    #[inline]
    pub fn authority(self) -> Option<Field<'a>> {
        self.find_pseudo(Pseudo::Authority)
    }

    /// A request's `:path`, which only CONNECT lacks.
    #[inline]
    pub fn path(self) -> Option<Field<'a>> {
        self.find_pseudo(Pseudo::Path)
    }

    /// The fields other than pseudo-headers, in order. Cookie crumbs stay separate fields.
    #[inline]
    pub fn fields(self) -> impl Iterator<Item = Field<'a>> {
        let is_regular = |(class, _): &_| !matches!(class, FieldClass::Pseudo(_));
        self.classified_fields().filter(is_regular).map(|(_, field)| field)
    }

    #[inline]
    pub(crate) fn classified_fields(self) -> impl Iterator<Item = (FieldClass, Field<'a>)> {
        self.entries.iter().map(move |entry| (entry.class, self.to_field(entry)))
    }

    #[inline]
    fn find_pseudo(self, pseudo: Pseudo) -> Option<Field<'a>> {
        let mut entries = self.entries.iter().take(Pseudo::COUNT);
        let entry = entries.find(|entry| entry.class == FieldClass::Pseudo(pseudo))?;
        Some(self.to_field(entry))
    }

    #[inline]
    fn to_field(self, entry: &Entry) -> Field<'a> {
        let (name, rest) = self.bytes[entry.name_start..].split_at(entry.name_bytes as usize);
        Field { name, value: &rest[..entry.value_bytes as usize], is_sensitive: entry.is_sensitive }
    }
}
