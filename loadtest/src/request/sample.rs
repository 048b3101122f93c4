//! Generates a sample request from a message's schema.

use prost_reflect::{DynamicMessage, FieldDescriptor, Kind, MessageDescriptor, Value};

/// Limits on nesting depth and total field count. Required fields are exempt.
const MAX_DEPTH: usize = 3;
const MAX_FIELDS: usize = 200;

/// The depth limit for required fields, since a message can require itself.
const MAX_REQUIRED_DEPTH: usize = 16;

/// Sets each commonly used field to a small value. Skips deprecated fields, proto3 `optional`
/// fields, maps, and all but the first field of a oneof.
pub(super) fn generate(message: &MessageDescriptor) -> DynamicMessage {
    generate_message(message, 0, &mut 0)
}

fn generate_message(
    descriptor: &MessageDescriptor,
    depth: usize,
    field_count: &mut usize,
) -> DynamicMessage {
    let mut message = DynamicMessage::new(descriptor.clone());
    for field in descriptor.fields() {
        let should_set = if field.is_required() {
            depth < MAX_REQUIRED_DEPTH && *field_count < MAX_FIELDS * 100
        } else {
            depth < MAX_DEPTH && *field_count < MAX_FIELDS && is_commonly_set(&field)
        };
        if should_set {
            *field_count += 1;
            let value = generate_value(&field, depth, field_count);
            message
                .set_field(&field, if field.is_list() { Value::List(vec![value]) } else { value });
        }
    }
    message
}

fn is_commonly_set(field: &FieldDescriptor) -> bool {
    let proto = field.field_descriptor_proto();
    let first_of_oneof = field.containing_oneof().and_then(|oneof| oneof.fields().next());
    let needs_semantic_value = field.kind().as_message().is_some_and(|message| {
        let name = message.full_name().strip_prefix("google.protobuf.");
        matches!(name, Some("Any" | "FieldMask" | "Value" | "ListValue"))
    });
    !(needs_semantic_value
        || field.is_map()
        || proto.proto3_optional()
        || proto.options.as_ref().is_some_and(|options| options.deprecated())
        || first_of_oneof.is_some_and(|first| first != *field))
}

fn generate_value(field: &FieldDescriptor, depth: usize, field_count: &mut usize) -> Value {
    match field.kind() {
        Kind::Double => Value::F64(1.0),
        Kind::Float => Value::F32(1.0),
        Kind::Int32 | Kind::Sint32 | Kind::Sfixed32 => Value::I32(1),
        Kind::Int64 | Kind::Sint64 | Kind::Sfixed64 => Value::I64(1),
        Kind::Uint32 | Kind::Fixed32 => Value::U32(1),
        Kind::Uint64 | Kind::Fixed64 => Value::U64(1),
        Kind::String => Value::String(field.name().into()),
        Kind::Bytes => Value::Bytes(field.name().to_owned().into()),
        Kind::Message(message) => {
            Value::Message(generate_message(&message, depth + 1, field_count))
        }
        // A non-default flag or mode often makes other fields invalid.
        kind @ (Kind::Bool | Kind::Enum(_)) => kind.default_value(),
    }
}
