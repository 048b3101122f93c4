//! Request header blocks, encoded ahead of time as real clients encode them.
//!
//! h2 and grpc-go both Huffman-code their strings and insert every field into the dynamic table,
//! including those that never recur, which evict the constant ones about every 30 calls.

use std::{collections::VecDeque, time::Duration};

use raincheck_wire::{frames::POST_HTTP, timeout};

/// The distinct blocks of all connections together. A block recurs only after this many calls.
pub(super) const BLOCK_COUNT: u32 = if cfg!(test) { 256 } else { 1 << 17 };

pub(super) const TABLE_BYTES: usize = 4096;
pub(super) const FIRST_DYNAMIC_INDEX: usize = 62;
pub(super) const ENTRY_OVERHEAD_BYTES: usize = 32;

const PATH: &[u8] = b"/raincheck.lab.v1.LabService/Echo";
const PATH_NAME_INDEX: usize = 4;

/// Each field's index in the static table or 0, name and value.
const CONSTANT_FIELDS: [(usize, &str, &[u8]); 4] = [
    (1, ":authority", b"localhost"),
    (31, "content-type", b"application/grpc"),
    (0, "te", b"trailers"),
    (58, "user-agent", b"raincheck-bench/0.1"),
];

/// One connection's blocks, which it must send in order. The sequence can repeat, because its first
/// block refers to no earlier table entry.
#[derive(Default)]
pub(super) struct HeaderBlocks {
    bytes: Vec<u8>,
    /// Block `i` is `offsets[i]..offsets[i + 1]`.
    offsets: Vec<usize>,
    next_index: usize,
}

impl HeaderBlocks {
    /// Every block has its own `x-request-id`, and its own `grpc-timeout` within 1% below
    /// `call_timeout`.
    pub(super) fn encode(
        connection_index: usize,
        connection_count: usize,
        call_timeout: Duration,
    ) -> Self {
        let mut encoder = Encoder::default();
        let mut offsets = vec![0];
        for index in (connection_index as u32..BLOCK_COUNT).step_by(connection_count) {
            encoder.output.extend(POST_HTTP);
            // grpc-go indexes `:path` and h2 does not, so the connections alternate.
            if connection_index % 2 == 1 {
                encoder.encode_field(PATH_NAME_INDEX, ":path", PATH);
            } else {
                encode_integer(&mut encoder.output, 0x00, 0x0f, PATH_NAME_INDEX);
                encode_string(&mut encoder.output, PATH);
            }
            for (name_index, name, value) in CONSTANT_FIELDS {
                encoder.encode_field(name_index, name, value);
            }
            // An odd multiplier permutes the indexes, so deadlines do not arrive in order.
            let rank = index.wrapping_mul(0x9e37_79b1) % BLOCK_COUNT;
            let remaining = call_timeout - call_timeout * rank / (100 * BLOCK_COUNT);
            encoder.encode_field(0, "grpc-timeout", timeout::encode(remaining).as_bytes());
            encoder.encode_field(0, "x-request-id", generate_uuid().as_bytes());
            offsets.push(encoder.output.len());
        }
        Self { bytes: encoder.output, offsets, next_index: 0 }
    }

    pub(super) fn next_block(&mut self) -> &[u8] {
        let index = self.next_index;
        self.next_index = if index + 2 == self.offsets.len() { 0 } else { index + 1 };
        &self.bytes[self.offsets[index]..self.offsets[index + 1]]
    }

    /// Restarts the sequence, for a new connection.
    pub(super) fn rewind(self) -> Self {
        Self { next_index: 0, ..self }
    }
}

fn generate_uuid() -> String {
    let mut uuid = format!("{:032x}", fastrand::u128(..));
    [20, 16, 12, 8].into_iter().for_each(|offset| uuid.insert(offset, '-'));
    uuid
}

#[derive(Default)]
struct Encoder {
    /// The newest entry is first.
    table: VecDeque<(&'static str, Vec<u8>)>,
    table_bytes: usize,
    output: Vec<u8>,
}

impl Encoder {
    fn encode_field(&mut self, static_name_index: usize, name: &'static str, value: &[u8]) {
        // Only constant fields recur, so the newest entry of a name is the only possible match.
        let position = self.table.iter().position(|entry| entry.0 == name);
        let name_index = match position {
            Some(position) if self.table[position].1 == value => {
                return encode_integer(
                    &mut self.output,
                    0x80,
                    0x7f,
                    FIRST_DYNAMIC_INDEX + position,
                );
            }
            Some(position) => FIRST_DYNAMIC_INDEX + position,
            None => static_name_index,
        };
        encode_integer(&mut self.output, 0x40, 0x3f, name_index);
        if name_index == 0 {
            encode_string(&mut self.output, name.as_bytes());
        }
        encode_string(&mut self.output, value);
        self.table.push_front((name, value.to_vec()));
        self.table_bytes += name.len() + value.len() + ENTRY_OVERHEAD_BYTES;
        while let Some((name, value)) = self.table.pop_back_if(|_| self.table_bytes > TABLE_BYTES) {
            self.table_bytes -= name.len() + value.len() + ENTRY_OVERHEAD_BYTES;
        }
    }
}

/// The table holds too few entries, and the strings are too short, to need a third byte.
fn encode_integer(output: &mut Vec<u8>, pattern: u8, mask: u8, value: usize) {
    let value = i8::try_from(value).expect("an index or length exceeds 127") as u8;
    output.push(pattern | value.min(mask));
    output.extend(value.checked_sub(mask));
}

fn encode_string(output: &mut Vec<u8>, text: &[u8]) {
    let encoded = encode_huffman(text);
    encode_integer(output, 0x80, 0x7f, encoded.len());
    output.extend(encoded);
}

pub(super) fn encode_huffman(text: &[u8]) -> Vec<u8> {
    // No code is longer than 30 bits.
    let mut encoded = vec![0; 4 * text.len()];
    let mut writer = octets::OctetsMut::with_slice(&mut encoded);
    writer.put_huffman_encoded::<false>(text).expect("the buffer fits the longest codes");
    let byte_count = writer.off();
    encoded.truncate(byte_count);
    encoded
}
