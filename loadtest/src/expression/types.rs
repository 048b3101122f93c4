//! The static types of expressions, as far as the schema determines them.

use std::fmt;

use prost_reflect::{EnumDescriptor, FieldDescriptor, Kind, MessageDescriptor};

#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Type {
    /// Known only when the expression is evaluated.
    Dynamic,
    Bool,
    Number,
    String,
    Bytes,
    Enum(EnumDescriptor),
    Message(MessageDescriptor),
    List(Box<Self>),
    /// Holds the type of the values.
    Map(Box<Self>),
}

impl Type {
    pub(super) fn from_field(field: &FieldDescriptor) -> Self {
        match field.kind() {
            Kind::Message(entry) if field.is_map() => {
                Self::Map(Self::from_field(&entry.map_entry_value_field()).into())
            }
            kind if field.is_list() => Self::List(Self::from_kind(kind).into()),
            kind => Self::from_kind(kind),
        }
    }

    pub(super) fn from_kind(kind: Kind) -> Self {
        match kind {
            Kind::Bool => Self::Bool,
            Kind::String => Self::String,
            Kind::Bytes => Self::Bytes,
            Kind::Enum(names) => Self::Enum(names),
            Kind::Message(message) if is_unwrapped(&message) => match message.name() {
                "Struct" => Self::Map(Self::Dynamic.into()),
                "ListValue" => Self::List(Self::Dynamic.into()),
                _ => Self::Dynamic,
            },
            Kind::Message(message) => Self::Message(message),
            _ => Self::Number,
        }
    }

    /// Whether a value of this type can equal one of `other`.
    pub(super) fn is_comparable_to(&self, other: &Self) -> bool {
        match (self, other) {
            (Self::Dynamic, _) | (_, Self::Dynamic) => true,
            (Self::Number | Self::Enum(_), Self::Number | Self::Enum(_)) => true,
            (Self::List(left), Self::List(right)) | (Self::Map(left), Self::Map(right)) => {
                left.is_comparable_to(right)
            }
            _ => self == other,
        }
    }
}

/// Whether CEL replaces `message` with its content, as it does for wrappers and JSON values.
pub(super) fn is_unwrapped(message: &MessageDescriptor) -> bool {
    let name = message.full_name().strip_prefix("google.protobuf.").unwrap_or_default();
    matches!(name, "Struct" | "Value") || (name.ends_with("Value") && message.fields().len() == 1)
}

/// Looks up a field by its name in the schema or in JSON.
pub(super) fn find_field(message: &MessageDescriptor, name: &str) -> Option<FieldDescriptor> {
    message.get_field_by_name(name).or_else(|| message.get_field_by_json_name(name))
}

/// The numbers of the fields in `field`'s oneof, including its own.
pub(super) fn list_oneof_numbers(field: &FieldDescriptor) -> Vec<u32> {
    match field.containing_oneof() {
        Some(oneof) => oneof.fields().map(|field| field.number()).collect(),
        None => vec![field.number()],
    }
}

impl fmt::Display for Type {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(match self {
            Self::Dynamic => "dyn",
            Self::Bool => "bool",
            Self::Number => "number",
            Self::String => "string",
            Self::Bytes => "bytes",
            Self::Enum(names) => names.full_name(),
            Self::Message(message) => message.full_name(),
            Self::List(_) => "list",
            Self::Map(_) => "map",
        })
    }
}
