//! Validates and normalizes files for prost-reflect, which panics on some malformed ones.

use std::collections::HashSet;

use anyhow::{Result, ensure};
use prost_reflect::{Cardinality, DescriptorPool, FieldDescriptor, Kind, MessageDescriptor};
use prost_types::{
    DescriptorProto, FieldDescriptorProto, FileDescriptorProto, field_descriptor_proto::Label,
};

pub(super) fn build(mut files: Vec<FileDescriptorProto>) -> Result<DescriptorPool> {
    for file in &mut files {
        file.syntax.take_if(|syntax| syntax.is_empty());
        ensure!(
            matches!(file.syntax.as_deref(), None | Some("proto2" | "proto3")),
            "{} has the unknown syntax {:?}",
            file.name(),
            file.syntax()
        );
        for_each_field(&mut file.extension, &mut file.message_type, drop_escaped_default);
        if file.syntax() == "proto3" && file.message_type.iter().any(has_json_name_conflict) {
            file.syntax = None;
            for_each_field(&mut file.extension, &mut file.message_type, keep_packed);
        }
    }
    let mut pool = DescriptorPool::new();
    pool.add_file_descriptor_protos(files)?;
    pool.all_messages().try_for_each(|message| check_map_entry(&message))?;
    Ok(pool)
}

fn for_each_field(
    fields: &mut [FieldDescriptorProto],
    messages: &mut [DescriptorProto],
    change: fn(&mut FieldDescriptorProto),
) {
    fields.iter_mut().for_each(change);
    for message in messages {
        for_each_field(&mut message.field, &mut [], change);
        for_each_field(&mut message.extension, &mut message.nested_type, change);
    }
}

/// An invalid escape in a default value makes prost-reflect panic.
fn drop_escaped_default(field: &mut FieldDescriptorProto) {
    field.default_value.take_if(|value| value.contains('\\'));
}

/// Detects names such as `id` and `_id`, which protoc allows but prost-reflect allows only in
/// proto2.
fn has_json_name_conflict(message: &DescriptorProto) -> bool {
    let names = message.field.iter().map(|field| field.name().replace('_', "").to_lowercase());
    names.collect::<HashSet<_>>().len() < message.field.len()
        || message.nested_type.iter().any(has_json_name_conflict)
}

/// Makes proto3's default of packed encoding explicit.
fn keep_packed(field: &mut FieldDescriptorProto) {
    if field.label() == Label::Repeated {
        field.options.get_or_insert_default().packed.get_or_insert(true);
    }
}

/// prost-reflect accepts any message as a map entry, and panics when a malformed one is used.
fn check_map_entry(message: &MessageDescriptor) -> Result<()> {
    let single = |number| {
        message.get_field(number).filter(|field| field.cardinality() != Cardinality::Repeated)
    };
    let is_key = |key: FieldDescriptor| {
        !matches!(
            key.kind(),
            Kind::Double | Kind::Float | Kind::Bytes | Kind::Enum(_) | Kind::Message(_)
        )
    };
    ensure!(
        !message.is_map_entry() || (single(1).is_some_and(is_key) && single(2).is_some()),
        "the map {} lacks a valid key or value",
        message.full_name()
    );
    Ok(())
}
