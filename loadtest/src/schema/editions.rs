//! Rewrites a file that uses editions as the proto2 file with the same wire format, because
//! prost-reflect does not support editions.
//!
//! Three features affect the encoding of a request. Each is set on a file or on a field, and has
//! the same default in every edition so far.

use prost::{
    DecodeError, Message,
    encoding::{self, DecodeContext},
};
use prost_types::{
    DescriptorProto, FieldDescriptorProto, FileDescriptorProto,
    field_descriptor_proto::{Label, Type},
};

const LEGACY_REQUIRED: i32 = 3;
const EXPANDED: i32 = 2;
const DELIMITED: i32 = 2;

// The parts of descriptor.proto that `prost_types` drops.
#[derive(Message)]
struct File {
    #[prost(message, repeated, tag = "4")]
    messages: Vec<Nested>,
    #[prost(message, repeated, tag = "7")]
    extensions: Vec<Field>,
    #[prost(message, required, tag = "8")]
    options: FileOptions,
}

#[derive(Message)]
struct FileOptions {
    #[prost(message, required, tag = "50")]
    features: Features,
}

#[derive(Message)]
struct Nested {
    #[prost(message, repeated, tag = "2")]
    fields: Vec<Field>,
    #[prost(message, repeated, tag = "3")]
    messages: Vec<Nested>,
    #[prost(message, repeated, tag = "6")]
    extensions: Vec<Field>,
}

#[derive(Message)]
struct Field {
    #[prost(message, required, tag = "8")]
    options: FieldOptions,
}

#[derive(Message)]
struct FieldOptions {
    #[prost(message, required, tag = "21")]
    features: Features,
}

#[derive(Clone, Copy, Message)]
struct Features {
    #[prost(int32, optional, tag = "1")]
    presence: Option<i32>,
    #[prost(int32, optional, tag = "3")]
    repeated_encoding: Option<i32>,
    #[prost(int32, optional, tag = "5")]
    message_encoding: Option<i32>,
}

/// Skips `source_code_info`, whose comments need not be UTF-8.
fn decode_without_comments(mut encoded: &[u8]) -> Result<FileDescriptorProto, DecodeError> {
    const SOURCE_CODE_INFO: u32 = 9;
    let mut file = FileDescriptorProto::default();
    while !encoded.is_empty() {
        let (number, wire_type) = encoding::decode_key(&mut encoded)?;
        let context = DecodeContext::default();
        match number {
            SOURCE_CODE_INFO => encoding::skip_field(wire_type, number, &mut encoded, context)?,
            _ => file.merge_field(number, wire_type, &mut encoded, context)?,
        }
    }
    Ok(file)
}

/// Decodes a `FileDescriptorProto` of any syntax.
pub(super) fn decode(encoded: &[u8]) -> Result<FileDescriptorProto, DecodeError> {
    let mut file = decode_without_comments(encoded)?;
    if file.syntax() == "editions" {
        let features = File::decode(encoded)?;
        let defaults = features.options.features;
        file.syntax = None;
        lower_messages(&mut file.message_type, &features.messages, defaults);
        lower_fields(&mut file.extension, &features.extensions, defaults, &[]);
    }
    Ok(file)
}

fn lower_messages(messages: &mut [DescriptorProto], features: &[Nested], defaults: Features) {
    let is_map_entry = |message: &DescriptorProto| {
        message.options.as_ref().is_some_and(|options| options.map_entry())
    };
    for (message, features) in
        messages.iter_mut().zip(features).filter(|(message, _)| !is_map_entry(message))
    {
        let maps = message.nested_type.iter().filter(|nested| is_map_entry(nested));
        let maps: Vec<_> = maps.map(|map| format!(".{}.{}", message.name(), map.name())).collect();
        lower_fields(&mut message.field, &features.fields, defaults, &maps);
        lower_fields(&mut message.extension, &features.extensions, defaults, &[]);
        lower_messages(&mut message.nested_type, &features.messages, defaults);
    }
}

fn lower_fields(
    fields: &mut [FieldDescriptorProto],
    features: &[Field],
    defaults: Features,
    maps: &[String],
) {
    for (field, own) in fields.iter_mut().zip(features) {
        let own = own.options.features;
        if own.presence == Some(LEGACY_REQUIRED) {
            field.set_label(Label::Required);
        }
        if field.label() == Label::Repeated {
            let is_packed = own.repeated_encoding.or(defaults.repeated_encoding) != Some(EXPANDED);
            field.options.get_or_insert_default().packed = Some(is_packed);
        }
        let is_delimited = own.message_encoding.or(defaults.message_encoding) == Some(DELIMITED);
        let is_map = maps.iter().any(|map| field.type_name().ends_with(map));
        if is_delimited && !is_map && field.r#type() == Type::Message {
            field.set_type(Type::Group);
        }
    }
}
