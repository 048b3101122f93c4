//! The dynamic table (RFC 7541, section 4).
//!
//! Entries share one buffer, so a peer that indexes a new value in every request causes no
//! allocation.

use std::collections::VecDeque;

/// The initial maximum size of a table, and the largest that this endpoint uses.
pub(super) const DEFAULT_TABLE_BYTES: usize = 4096;

const FIELD_OVERHEAD_BYTES: usize = 32;

/// The size that RFC 7541 and SETTINGS_MAX_HEADER_LIST_SIZE attribute to a field.
pub(super) fn compute_field_size(name: &[u8], value: &[u8]) -> usize {
    name.len() + value.len() + FIELD_OVERHEAD_BYTES
}

#[derive(Clone, Copy, Debug)]
pub(super) struct TableField<'a, T> {
    /// The name and then the value.
    pub(super) bytes: &'a [u8],
    pub(super) name_bytes: usize,
    pub(super) metadata: T,
}

impl<'a, T> TableField<'a, T> {
    pub(super) fn name(&self) -> &'a [u8] {
        &self.bytes[..self.name_bytes]
    }

    pub(super) fn value(&self) -> &'a [u8] {
        &self.bytes[self.name_bytes..]
    }
}

#[derive(Debug)]
struct Entry<T> {
    start: u16,
    name_bytes: u16,
    value_bytes: u16,
    metadata: T,
}

#[derive(Debug)]
pub(super) struct DynamicTable<T> {
    /// Newest first.
    entries: VecDeque<Entry<T>>,
    /// Oldest first. Bytes of evicted entries remain at the start until the next compaction.
    bytes: Vec<u8>,
    size: usize,
    max_size: usize,
}

impl<T: Copy> DynamicTable<T> {
    pub(super) fn new() -> Self {
        Self { entries: VecDeque::new(), bytes: Vec::new(), size: 0, max_size: DEFAULT_TABLE_BYTES }
    }

    pub(super) fn max_size(&self) -> usize {
        self.max_size
    }

    /// The newest entry has the position 0.
    pub(super) fn get(&self, position: usize) -> Option<TableField<'_, T>> {
        self.entries.get(position).map(|entry| self.to_field(entry))
    }

    pub(super) fn find_position(&self, name: &[u8], value: &[u8]) -> Option<usize> {
        self.entries.iter().position(|entry| {
            usize::from(entry.name_bytes) == name.len()
                && usize::from(entry.value_bytes) == value.len()
                && self.to_field(entry).value() == value
                && self.to_field(entry).name() == name
        })
    }

    /// `max_size` must not exceed [`DEFAULT_TABLE_BYTES`].
    pub(super) fn set_max_size(&mut self, max_size: usize) {
        self.max_size = max_size;
        self.evict_to(max_size);
    }

    /// A field that is larger than the table empties it.
    pub(super) fn insert(&mut self, name: &[u8], value: &[u8], metadata: T) {
        let field_size = compute_field_size(name, value);
        self.evict_to(self.max_size.saturating_sub(field_size));
        if field_size > self.max_size {
            return;
        }
        self.compact();
        self.entries.push_front(Entry {
            start: self.bytes.len() as u16,
            name_bytes: name.len() as u16,
            value_bytes: value.len() as u16,
            metadata,
        });
        self.bytes.extend_from_slice(name);
        self.bytes.extend_from_slice(value);
        self.size += field_size;
    }

    fn evict_to(&mut self, size: usize) {
        while self.size > size
            && let Some(oldest) = self.entries.pop_back()
        {
            self.size -= usize::from(oldest.name_bytes + oldest.value_bytes) + FIELD_OVERHEAD_BYTES;
        }
    }

    /// Removes evicted bytes once they outnumber the others, which bounds `bytes` by twice the
    /// table's size at an amortized constant cost.
    fn compact(&mut self) {
        let evicted_bytes =
            self.entries.back().map_or(self.bytes.len(), |oldest| oldest.start.into());
        if evicted_bytes * 2 > self.bytes.len() {
            self.bytes.drain(..evicted_bytes);
            self.entries.iter_mut().for_each(|entry| entry.start -= evicted_bytes as u16);
        }
    }

    fn to_field(&self, entry: &Entry<T>) -> TableField<'_, T> {
        let bytes =
            &self.bytes[entry.start.into()..][..usize::from(entry.name_bytes + entry.value_bytes)];
        TableField { bytes, name_bytes: entry.name_bytes.into(), metadata: entry.metadata }
    }
}
