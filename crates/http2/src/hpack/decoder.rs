//! Decodes field blocks.

use std::sync::LazyLock;

use super::{
    dynamic_table::{DEFAULT_TABLE_BYTES, DynamicTable, TableField, compute_field_size},
    primitives::{Prefix, decode_integer, decode_string},
    static_table::{FIRST_DYNAMIC_INDEX, STATIC_TABLE},
};
use crate::{
    error::{ConnectionError, ErrorCode},
    field_buffer::{BlockId, FieldBuffer},
    field_class::FieldClass,
};

/// The static table in the layout of the dynamic one.
static STATIC_FIELDS: LazyLock<[(Vec<u8>, usize, FieldClass); STATIC_TABLE.len()]> =
    LazyLock::new(|| {
        STATIC_TABLE.map(|(name, value)| {
            ([name, value].concat(), name.len(), FieldClass::classify(name, value))
        })
    });

/// The static table's index of the name `:path`.
const PATH_INDEX: usize = 4;
const MAX_REMEMBERED_PATH_BYTES: usize = 256;

#[derive(Clone, Copy, Debug)]
pub(crate) struct DecodeLimits {
    /// Beyond this size a block is only applied to the table, and its fields are not stored.
    pub(crate) max_list_bytes: usize,
    /// Limits the work on literals, each of which can copy a long name from the table.
    pub(crate) max_literal_bytes: usize,
}

#[derive(Debug)]
pub(crate) struct Decoder {
    table: DynamicTable<FieldClass>,
    /// The last literal `:path`, encoded and decoded. h2, and so tonic, never indexes that field.
    last_path: [Vec<u8>; 2],
}

impl Decoder {
    pub(crate) fn new() -> Self {
        Self { table: DynamicTable::new(), last_path: Default::default() }
    }

    /// Appends the fields of `input` to `fields`. Returns `None` if they exceed `max_list_bytes`.
    pub(crate) fn decode_block(
        &mut self,
        mut input: &[u8],
        limits: DecodeLimits,
        fields: &mut FieldBuffer,
    ) -> Result<Option<BlockId>, ConnectionError> {
        let mut block = fields.start_block();
        let mut list_bytes = 0_usize;
        let mut literal_bytes = 0;
        self.apply_size_updates(&mut input)?;
        while let Some(&first_byte) = input.first() {
            let prefix = Prefix::from_first_byte(first_byte);
            let index = decode_integer(&mut input, prefix)?;
            if prefix == Prefix::INDEXED {
                let field = get_field(&self.table, index)?;
                list_bytes =
                    list_bytes.saturating_add(compute_field_size(field.name(), field.value()));
                if list_bytes <= limits.max_list_bytes {
                    fields.pending_bytes().extend_from_slice(field.bytes);
                    fields.commit(&mut block, field.name_bytes, field.metadata, false);
                }
                continue;
            }
            let field = self.decode_literal(&mut input, prefix, index, fields.pending_bytes())?;
            literal_bytes += field.bytes.len();
            list_bytes = list_bytes.saturating_add(compute_field_size(field.name(), field.value()));
            let TableField { name_bytes, metadata: class, .. } = field;
            match list_bytes <= limits.max_list_bytes {
                true => {
                    fields.commit(&mut block, name_bytes, class, prefix == Prefix::NEVER_INDEXED)
                }
                false => fields.discard_pending(),
            }
            if literal_bytes > limits.max_literal_bytes {
                let reason = "a field block decodes to too many bytes";
                return Err(ConnectionError::new(ErrorCode::ENHANCE_YOUR_CALM, reason));
            }
        }
        if list_bytes > limits.max_list_bytes {
            fields.discard(block);
            return Ok(None);
        }
        Ok(Some(block))
    }

    fn apply_size_updates(&mut self, input: &mut &[u8]) -> Result<(), ConnectionError> {
        while input.first().copied().map(Prefix::from_first_byte) == Some(Prefix::TABLE_SIZE_UPDATE)
        {
            let max_size = decode_integer(input, Prefix::TABLE_SIZE_UPDATE)?;
            if max_size > DEFAULT_TABLE_BYTES {
                let reason = "a table size update exceeds SETTINGS_HEADER_TABLE_SIZE";
                return Err(ConnectionError::compression(reason));
            }
            self.table.set_max_size(max_size);
        }
        Ok(())
    }

    /// Appends the field's name and value to `output`.
    fn decode_literal<'a>(
        &mut self,
        input: &mut &[u8],
        prefix: Prefix,
        name_index: usize,
        output: &'a mut Vec<u8>,
    ) -> Result<TableField<'a, FieldClass>, ConnectionError> {
        if prefix == Prefix::TABLE_SIZE_UPDATE {
            return Err(ConnectionError::compression("a table size update follows a field"));
        }
        let start = output.len();
        let mut known_class = None;
        if name_index == 0 {
            output.extend_from_slice(&decode_string(input)?);
        } else {
            let known = get_field(&self.table, name_index)?;
            output.extend_from_slice(known.name());
            known_class = Some(known.metadata);
        }
        let name_bytes = output.len() - start;
        match name_index {
            PATH_INDEX => self.decode_path(input, output)?,
            _ => output.extend_from_slice(&decode_string(input)?),
        }
        let bytes = &output[start..];
        let (name, value) = bytes.split_at(name_bytes);
        let class = match known_class {
            Some(class) => class.classify_other_value(name, value),
            None => FieldClass::classify(name, value),
        };
        if prefix == Prefix::INCREMENTAL_INDEXING {
            self.table.insert(name, value, class);
        }
        Ok(TableField { bytes, name_bytes, metadata: class })
    }

    fn decode_path(
        &mut self,
        input: &mut &[u8],
        output: &mut Vec<u8>,
    ) -> Result<(), ConnectionError> {
        let [last_encoded, last_decoded] = &mut self.last_path;
        // An encoded string starts with its length, so a matching prefix is the whole string.
        if let Some(rest) =
            input.strip_prefix(&last_encoded[..]).filter(|_| !last_encoded.is_empty())
        {
            *input = rest;
            output.extend_from_slice(last_decoded);
            return Ok(());
        }
        let encoded = *input;
        let decoded = decode_string(input)?;
        output.extend_from_slice(&decoded);
        if decoded.len() <= MAX_REMEMBERED_PATH_BYTES {
            encoded[..encoded.len() - input.len()].clone_into(last_encoded);
            decoded[..].clone_into(last_decoded);
        }
        Ok(())
    }
}

#[inline(always)]
fn get_field(
    table: &DynamicTable<FieldClass>,
    index: usize,
) -> Result<TableField<'_, FieldClass>, ConnectionError> {
    let field = match index {
        0 => None,
        1..FIRST_DYNAMIC_INDEX => {
            let (bytes, name_bytes, class) = &STATIC_FIELDS[index - 1];
            Some(TableField { bytes, name_bytes: *name_bytes, metadata: *class })
        }
        _ => table.get(index - FIRST_DYNAMIC_INDEX),
    };
    field.ok_or(ConnectionError::compression("an HPACK index is outside the tables"))
}
