//! Finds `grpc-status: 0` in response header blocks, without decoding any string.

use std::collections::VecDeque;

use super::header_blocks::{
    ENTRY_OVERHEAD_BYTES, FIRST_DYNAMIC_INDEX, TABLE_BYTES, encode_huffman,
};

/// Indexes count from the newest entry, so entries that the server has evicted can stay.
const MAX_ENTRY_COUNT: usize = TABLE_BYTES / ENTRY_OVERHEAD_BYTES;

#[derive(Clone, Copy, Default)]
struct Field {
    is_status: bool,
    is_zero: bool,
}

pub(super) struct StatusDecoder {
    /// The dynamic table, with the newest entry first.
    table: VecDeque<Field>,
    /// Each is plain, then Huffman-coded.
    status_name: [Vec<u8>; 2],
    zero: [Vec<u8>; 2],
}

impl StatusDecoder {
    pub(super) fn new() -> Self {
        let encode = |text: &[u8]| [text.to_vec(), encode_huffman(text)];
        Self { table: VecDeque::new(), status_name: encode(b"grpc-status"), zero: encode(b"0") }
    }

    /// Returns whether `block` has `grpc-status: 0`, or `None` if it is malformed. It must be given
    /// every block of the connection, in order.
    pub(super) fn decode_is_ok(&mut self, mut block: &[u8]) -> Option<bool> {
        let input = &mut block;
        let mut is_ok = false;
        while let Some(first_byte) = input.first() {
            let field = match first_byte {
                0x80.. => self.get_entry(decode_integer(input, 0x7f)?)?,
                0x40.. => {
                    let field = self.decode_literal(input, 0x3f)?;
                    self.table.push_front(field);
                    self.table.truncate(MAX_ENTRY_COUNT);
                    field
                }
                0x20.. => decode_integer(input, 0x1f).map(|_table_size| Field::default())?,
                _ => self.decode_literal(input, 0x0f)?,
            };
            is_ok |= field.is_status && field.is_zero;
        }
        Some(is_ok)
    }

    fn get_entry(&self, index: usize) -> Option<Field> {
        let position = index.checked_sub(FIRST_DYNAMIC_INDEX);
        position.map_or(Some(Field::default()), |position| self.table.get(position).copied())
    }

    fn decode_literal(&self, input: &mut &[u8], mask: u8) -> Option<Field> {
        let is_status = match decode_integer(input, mask)? {
            0 => match_string(input, &self.status_name)?,
            name_index => self.get_entry(name_index)?.is_status,
        };
        Some(Field { is_status, is_zero: match_string(input, &self.zero)? })
    }
}

fn match_string(input: &mut &[u8], expected: &[Vec<u8>; 2]) -> Option<bool> {
    let is_huffman = input.first()? & 0x80 != 0;
    let byte_count = decode_integer(input, 0x7f)?;
    Some(input.split_off(..byte_count)? == expected[usize::from(is_huffman)])
}

fn decode_integer(input: &mut &[u8], mask: u8) -> Option<usize> {
    let mut value = usize::from(input.split_off_first()? & mask);
    if value < mask.into() {
        return Some(value);
    }
    for shift in [0, 7, 14, 21] {
        let byte = input.split_off_first()?;
        value += usize::from(byte & 0x7f) << shift;
        if byte & 0x80 == 0 {
            return Some(value);
        }
    }
    None
}
