//! Packs the keys and values of a batch's entries into a few shared allocations.
//!
//! With two allocations per entry, a memtable's keys are scattered, and dropping it leaves the
//! allocator's free lists in random order. Each later allocation is then a cache miss.

use byteview::ByteView;
use fjall::{Keyspace, OwnedWriteBatch};

/// A value that has been read retains its entire chunk.
const CHUNK_BYTES: usize = 32 << 10;

#[derive(Default)]
pub(super) struct Packer {
    /// Apart from the values, since a search of the memtable reads only keys.
    keys: Vec<u8>,
    values: Vec<u8>,
    /// The end of each entry in `keys` and in `values`.
    ends: Vec<(usize, usize)>,
}

impl Packer {
    /// Adds an entry whose value is the concatenation of `value_parts`.
    pub(super) fn push_entry(&mut self, key: &[u8], value_parts: [&[u8]; 2]) {
        if self.is_empty() {
            self.values.reserve(CHUNK_BYTES);
        }
        self.keys.extend_from_slice(key);
        value_parts.into_iter().for_each(|part| self.values.extend_from_slice(part));
        self.ends.push((self.keys.len(), self.values.len()));
    }

    pub(super) fn is_empty(&self) -> bool {
        self.ends.is_empty()
    }

    pub(super) fn is_full(&self) -> bool {
        self.keys.len() + self.values.len() >= CHUNK_BYTES
    }

    /// Moves the entries to `items`.
    pub(super) fn drain_into(&mut self, items: &mut OwnedWriteBatch, keyspace: &Keyspace) {
        let (keys, values) = (ByteView::new(&self.keys), ByteView::new(&self.values));
        let (mut key_start, mut value_start) = (0, 0);
        for (key_end, value_end) in self.ends.drain(..) {
            items.insert(
                keyspace,
                keys.slice(key_start..key_end),
                values.slice(value_start..value_end),
            );
            (key_start, value_start) = (key_end, value_end);
        }
        self.keys.clear();
        self.values.clear();
    }
}
