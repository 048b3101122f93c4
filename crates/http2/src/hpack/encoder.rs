//! Encodes field blocks.

use bytes::BytesMut;

use super::{
    dynamic_table::{DEFAULT_TABLE_BYTES, DynamicTable, compute_field_size},
    primitives::{Prefix, encode_integer, encode_string},
    static_table::{FIRST_DYNAMIC_INDEX, PSEUDO_HEADER_COUNT, STATIC_TABLE},
};

/// A field to send. The caller ensures that it is valid in HTTP/2, and puts pseudo-headers first.
#[derive(Clone, Copy, Debug)]
pub struct OutgoingField<'a> {
    pub(crate) name: &'a [u8],
    pub(crate) value: &'a [u8],
    prefix: Prefix,
}

impl<'a> OutgoingField<'a> {
    /// A field that recurs with the same value. After its first use it takes one or two bytes.
    pub fn indexed(
        name: &'a (impl AsRef<[u8]> + ?Sized),
        value: &'a (impl AsRef<[u8]> + ?Sized),
    ) -> Self {
        Self { name: name.as_ref(), value: value.as_ref(), prefix: Prefix::INCREMENTAL_INDEXING }
    }

    /// A field whose value varies, which would only evict others from the table.
    pub fn literal(
        name: &'a (impl AsRef<[u8]> + ?Sized),
        value: &'a (impl AsRef<[u8]> + ?Sized),
    ) -> Self {
        Self { prefix: Prefix::WITHOUT_INDEXING, ..Self::indexed(name, value) }
    }

    /// A secret, which neither this endpoint nor a proxy may index.
    pub fn sensitive(
        name: &'a (impl AsRef<[u8]> + ?Sized),
        value: &'a (impl AsRef<[u8]> + ?Sized),
    ) -> Self {
        Self { prefix: Prefix::NEVER_INDEXED, ..Self::indexed(name, value) }
    }

    pub(crate) fn is_head_method(&self) -> bool {
        self.value == b"HEAD" && self.name == b":method"
    }

    /// What the field counts against SETTINGS_MAX_HEADER_LIST_SIZE.
    pub fn size(&self) -> usize {
        compute_field_size(self.name, self.value)
    }
}

/// Fields that are encoded once for many messages on one connection. See
/// [`Connection::preencode`](crate::Connection::preencode).
#[derive(Debug)]
pub struct EncodedBlock {
    pub(crate) bytes: BytesMut,
    pub(crate) table_version: u64,
    pub(crate) is_head_request: bool,
}

#[derive(Debug)]
pub(crate) struct Encoder {
    table: DynamicTable<()>,
    /// Counts the changes to `table`, each of which can change the meaning of an index.
    table_version: u64,
    /// The smallest table size since the last block, if the size has changed. The peer must be told
    /// of it, to evict the same entries.
    min_unannounced_size: Option<usize>,
}

impl Encoder {
    pub(crate) fn new() -> Self {
        Self { table: DynamicTable::new(), table_version: 0, min_unannounced_size: None }
    }

    /// Applies the peer's SETTINGS_HEADER_TABLE_SIZE.
    pub(crate) fn set_peer_table_size(&mut self, peer_size: u32) {
        let max_size = DEFAULT_TABLE_BYTES.min(peer_size as usize);
        if max_size != self.table.max_size() {
            self.table.set_max_size(max_size);
            self.table_version += 1;
            self.min_unannounced_size =
                Some(self.min_unannounced_size.unwrap_or(max_size).min(max_size));
        }
    }

    pub(crate) fn encode_block<'a>(
        &mut self,
        fields: impl IntoIterator<Item = OutgoingField<'a>>,
        output: &mut BytesMut,
    ) {
        if let Some(min_size) = self.min_unannounced_size.take() {
            encode_integer(output, Prefix::TABLE_SIZE_UPDATE, min_size);
            if min_size != self.table.max_size() {
                encode_integer(output, Prefix::TABLE_SIZE_UPDATE, self.table.max_size());
            }
        }
        for field in fields {
            if self.encode_field(field, output) {
                self.table.insert(field.name, field.value, ());
                self.table_version += 1;
            }
        }
    }

    /// Returns `None` if encoding `fields` would change the table.
    pub(crate) fn preencode<'a>(
        &self,
        fields: impl IntoIterator<Item = OutgoingField<'a>>,
    ) -> Option<EncodedBlock> {
        let table_version = self.table_version;
        let mut block =
            EncodedBlock { bytes: BytesMut::new(), table_version, is_head_request: false };
        for field in fields {
            block.is_head_request |= field.is_head_method();
            if self.encode_field(field, &mut block.bytes) {
                return None;
            }
        }
        self.min_unannounced_size.is_none().then_some(block)
    }

    pub(crate) fn is_current(&self, block: &EncodedBlock) -> bool {
        block.table_version == self.table_version
    }

    /// Returns whether the field must now be inserted into the table.
    fn encode_field(&self, field: OutgoingField<'_>, output: &mut BytesMut) -> bool {
        let OutgoingField { name, value, mut prefix } = field;
        if prefix == Prefix::INCREMENTAL_INDEXING {
            if let Some(index) = self.find_index(name, value) {
                encode_integer(output, Prefix::INDEXED, index);
                return false;
            }
            // A field that takes most of the table would evict everything else.
            if field.size() * 2 > self.table.max_size() {
                prefix = Prefix::WITHOUT_INDEXING;
            }
        }
        encode_integer(output, prefix, 0);
        encode_string(output, name);
        encode_string(output, value);
        prefix == Prefix::INCREMENTAL_INDEXING
    }

    /// The rest of the static table has almost no values, so it is not searched.
    fn find_index(&self, name: &[u8], value: &[u8]) -> Option<usize> {
        let pseudo_headers = &STATIC_TABLE[..PSEUDO_HEADER_COUNT];
        if name.starts_with(b":")
            && let Some(position) = pseudo_headers.iter().position(|entry| *entry == (name, value))
        {
            return Some(position + 1);
        }
        self.table.find_position(name, value).map(|position| position + FIRST_DYNAMIC_INDEX)
    }
}
