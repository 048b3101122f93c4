//! Reads single fields from protobuf's wire format, without decoding the rest of the message.
//!
//! Each function returns `None` for input that needs a full decoder, to report an error or to merge
//! repeated occurrences of a field.

use prost::encoding::{self, DecodeContext, WireType};
use prost_reflect::{FieldDescriptor, Kind};

use super::{types::list_oneof_numbers, value::Value};

/// One occurrence of a field.
#[derive(Clone, Copy)]
pub(super) struct RawField<'a> {
    number: u32,
    wire_type: WireType,
    /// The value of a varint or a fixed-width field.
    bits: u64,
    /// The content of a length-delimited field.
    content: &'a [u8],
}

impl<'a> RawField<'a> {
    fn read(input: &mut &'a [u8]) -> Option<Self> {
        let (number, wire_type) = encoding::decode_key(input).ok()?;
        let mut field = Self { number, wire_type, bits: 0, content: &[] };
        match wire_type {
            WireType::Varint => field.bits = encoding::decode_varint(input).ok()?,
            WireType::SixtyFourBit => {
                field.bits = u64::from_le_bytes(*input.split_off(..8)?.as_array()?);
            }
            WireType::ThirtyTwoBit => {
                field.bits = u32::from_le_bytes(*input.split_off(..4)?.as_array()?).into();
            }
            WireType::LengthDelimited => {
                let length = usize::try_from(encoding::decode_varint(input).ok()?).ok()?;
                field.content = input.split_off(..length)?;
            }
            WireType::StartGroup | WireType::EndGroup => {
                encoding::skip_field(wire_type, number, input, DecodeContext::default()).ok()?;
            }
        }
        Some(field)
    }

    pub(super) fn decode_scalar(self, kind: &Kind) -> Option<Value<'a>> {
        let Self { bits, content, .. } = self;
        let signed = |number: i64| Value::Int(number.into());
        let unzigzag = |bits: u64| signed((bits >> 1) as i64 ^ -((bits & 1) as i64));
        Some(match kind {
            Kind::Bool => Value::Bool((bits != 0).into()),
            Kind::Int32 | Kind::Sfixed32 | Kind::Enum(_) => signed((bits as i32).into()),
            Kind::Int64 | Kind::Sfixed64 => signed(bits as i64),
            Kind::Sint32 => unzigzag((bits as u32).into()),
            Kind::Sint64 => unzigzag(bits),
            Kind::Uint32 | Kind::Fixed32 => Value::UInt(u64::from(bits as u32).into()),
            Kind::Uint64 | Kind::Fixed64 => Value::UInt(bits.into()),
            Kind::Float => Value::Double(f64::from(f32::from_bits(bits as u32)).into()),
            Kind::Double => Value::Double(f64::from_bits(bits).into()),
            Kind::String => Value::String(str::from_utf8(content).ok()?.into()),
            Kind::Bytes => Value::Bytes(content.into()),
            Kind::Message(_) => return None,
        })
    }
}

/// Selects a field of a message, or one element of a list or map.
pub(super) struct Selector {
    number: u32,
    wire_type: WireType,
    pub(super) element_index: Option<usize>,
    /// Selects the entry of a map whose key field has this text.
    pub(super) map_key: Option<(Box<Self>, String)>,
    /// The other fields of its oneof, each of which clears it.
    alternatives: Vec<u32>,
}

impl Selector {
    /// Returns `None` for a group, and for a list that may be packed.
    pub(super) fn new(field: &FieldDescriptor) -> Option<Self> {
        let number = field.number();
        let wire_type = field.kind().wire_type();
        let may_be_packed = field.is_list() && wire_type != WireType::LengthDelimited;
        let mut alternatives = list_oneof_numbers(field);
        alternatives.retain(|other| *other != number);
        let selector = Self { number, wire_type, element_index: None, map_key: None, alternatives };
        (!may_be_packed && !field.is_group()).then_some(selector)
    }

    /// Returns the number of the field's occurrences, and the selected one.
    pub(super) fn scan<'a>(&self, mut message: &'a [u8]) -> Option<(usize, Option<RawField<'a>>)> {
        let mut count = 0;
        let mut selected = None;
        while !message.is_empty() {
            let field = RawField::read(&mut message)?;
            if field.number == self.number {
                if field.wire_type != self.wire_type {
                    return None;
                }
                let is_selected = match &self.map_key {
                    Some((key_field, key)) => {
                        key_field.find_content(field.content)? == key.as_bytes()
                    }
                    None => self.element_index.is_none_or(|index| index == count),
                };
                if is_selected {
                    selected = Some(field);
                }
                count += 1;
            } else if count > 0 && self.alternatives.contains(&field.number) {
                return None;
            }
        }
        (!self.selects_element() || selected.is_some()).then_some((count, selected))
    }

    fn selects_element(&self) -> bool {
        self.element_index.is_some() || self.map_key.is_some()
    }

    /// Returns the content of the selected length-delimited field, which is empty if it is unset.
    pub(super) fn find_content<'a>(&self, message: &'a [u8]) -> Option<&'a [u8]> {
        let (count, field) = self.scan(message)?;
        let content = field.map_or(&[][..], |field| field.content);
        (count <= 1 || self.selects_element()).then_some(content)
    }
}

/// Copies the fields of `message` that have one of `numbers`.
pub(super) fn filter_fields(mut message: &[u8], numbers: &[u32]) -> Option<Vec<u8>> {
    let mut filtered = Vec::new();
    while !message.is_empty() {
        let start = message;
        if numbers.contains(&RawField::read(&mut message)?.number) {
            filtered.extend_from_slice(&start[..start.len() - message.len()]);
        }
    }
    Some(filtered)
}
