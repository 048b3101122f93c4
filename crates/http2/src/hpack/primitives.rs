//! Integers and string literals (RFC 7541, section 5), and the prefixes of section 6.

use std::borrow::Cow;

use bytes::{BufMut, BytesMut};

use crate::error::ConnectionError;

/// The bit pattern that starts a representation, and the mask of the integer in the same byte.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Prefix {
    pattern: u8,
    mask: u8,
}

impl Prefix {
    pub(super) const INDEXED: Self = Self { pattern: 0x80, mask: 0x7f };
    pub(super) const INCREMENTAL_INDEXING: Self = Self { pattern: 0x40, mask: 0x3f };
    pub(super) const TABLE_SIZE_UPDATE: Self = Self { pattern: 0x20, mask: 0x1f };
    pub(super) const NEVER_INDEXED: Self = Self { pattern: 0x10, mask: 0x0f };
    pub(super) const WITHOUT_INDEXING: Self = Self { pattern: 0x00, mask: 0x0f };
    const RAW_STRING: Self = Self { pattern: 0x00, mask: 0x7f };

    pub(super) fn from_first_byte(byte: u8) -> Self {
        match byte {
            0x80.. => Self::INDEXED,
            0x40.. => Self::INCREMENTAL_INDEXING,
            0x20.. => Self::TABLE_SIZE_UPDATE,
            0x10.. => Self::NEVER_INDEXED,
            _ => Self::WITHOUT_INDEXING,
        }
    }
}

const HUFFMAN_FLAG: u8 = 0x80;

const CONTINUATION_FLAG: u8 = 0x80;

fn truncated_error() -> ConnectionError {
    ConnectionError::compression("a field block ends inside a field")
}

pub(super) fn decode_integer(input: &mut &[u8], prefix: Prefix) -> Result<usize, ConnectionError> {
    let mut value = u64::from(input.split_off_first().ok_or_else(truncated_error)? & prefix.mask);
    if value < prefix.mask.into() {
        return Ok(value as usize);
    }
    for shift in [0, 7, 14, 21, 28] {
        let byte = *input.split_off_first().ok_or_else(truncated_error)?;
        value += u64::from(byte & !CONTINUATION_FLAG) << shift;
        if byte & CONTINUATION_FLAG == 0 && value <= u32::MAX.into() {
            return Ok(value as usize);
        } else if byte & CONTINUATION_FLAG == 0 {
            break;
        }
    }
    Err(ConnectionError::compression("an HPACK integer exceeds 32 bits"))
}

pub(super) fn decode_string<'a>(input: &mut &'a [u8]) -> Result<Cow<'a, [u8]>, ConnectionError> {
    let is_huffman = input.first().is_some_and(|byte| byte & HUFFMAN_FLAG != 0);
    let byte_count = decode_integer(input, Prefix::RAW_STRING)?;
    let bytes = input.split_off(..byte_count).ok_or_else(truncated_error)?;
    if !is_huffman {
        return Ok(bytes.into());
    }
    let decoded = octets::Octets::with_slice(bytes).get_huffman_decoded();
    decoded.map(Cow::from).map_err(|_| ConnectionError::compression("a Huffman code is invalid"))
}

pub(super) fn encode_integer(output: &mut BytesMut, prefix: Prefix, value: usize) {
    let Some(mut rest) = value.checked_sub(prefix.mask.into()) else {
        return output.put_u8(prefix.pattern | value as u8);
    };
    output.put_u8(prefix.pattern | prefix.mask);
    while rest >= CONTINUATION_FLAG.into() {
        output.put_u8(rest as u8 | CONTINUATION_FLAG);
        rest >>= 7;
    }
    output.put_u8(rest as u8);
}

/// Huffman coding is not used: constant fields are indexed anyway, and it costs CPU at both ends.
pub(super) fn encode_string(output: &mut BytesMut, bytes: &[u8]) {
    encode_integer(output, Prefix::RAW_STRING, bytes.len());
    output.put_slice(bytes);
}
