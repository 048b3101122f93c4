//! Protobuf's JSON mapping, with errors that name the field and the likely fix.

use anyhow::{Context, Result, anyhow, bail};
use base64::Engine;
use prost::Message;
use prost_reflect::{DynamicMessage, Kind, MessageDescriptor, ReflectMessage};
use serde_json::Value;
use serde_path_to_error::{Deserializer, Path, Segment, Track};

use super::metadata::BASE64;
use crate::text;

/// A field or an extension.
pub(super) struct Field {
    pub(super) name: String,
    pub(super) number: u32,
    pub(super) kind: Kind,
    pub(super) is_list: bool,
    pub(super) is_group: bool,
    pub(super) oneof: Option<String>,
}

impl Field {
    /// Looks up a key of a JSON object.
    pub(super) fn find(message: &MessageDescriptor, key: &str) -> Result<Self> {
        macro_rules! describe {
            ($field:ident, $oneof:expr) => {
                Ok(Self {
                    name: $field.name().into(),
                    number: $field.number(),
                    kind: $field.kind(),
                    is_list: $field.is_list(),
                    is_group: $field.is_group(),
                    oneof: $oneof,
                })
            };
        }
        if let Some(field) =
            message.get_field_by_json_name(key).or_else(|| message.get_field_by_name(key))
        {
            describe!(field, field.containing_oneof().map(|oneof| oneof.name().into()))
        } else if let Some(extension) = message.get_extension_by_json_name(key) {
            describe!(extension, None)
        } else {
            let hint = text::suggest_correction(
                key,
                message.fields().map(|field| field.name().to_owned()),
            );
            bail!("{} has no field {:?}; {hint}", message.full_name(), text::truncate_text(key, 60))
        }
    }

    /// `null` leaves a field unset, unless its type can represent null.
    pub(super) fn is_set_by(&self, value: &Value) -> bool {
        !value.is_null()
            || match &self.kind {
                Kind::Message(message) => message.full_name() == "google.protobuf.Value",
                Kind::Enum(names) => names.full_name() == "google.protobuf.NullValue",
                _ => false,
            }
    }
}

/// The types whose JSON is not simply an object of their fields.
pub(super) enum WellKnown {
    Any,
    Wrapper,
    Other,
}

impl WellKnown {
    pub(super) fn from_message(message: &MessageDescriptor) -> Option<Self> {
        match message.full_name().strip_prefix("google.protobuf.")? {
            "Any" => Some(Self::Any),
            "Timestamp" | "Duration" | "FieldMask" | "Struct" | "Value" | "ListValue" => {
                Some(Self::Other)
            }
            name => {
                (name.ends_with("Value") && message.fields().len() == 1).then_some(Self::Wrapper)
            }
        }
    }
}

/// The message name in an `Any`'s type URL.
pub(super) fn type_in_url(url: &str) -> &str {
    url.rsplit('/').next().unwrap_or(url)
}

pub(super) fn decode_base64(text: &str) -> Result<Vec<u8>> {
    BASE64.decode(text).ok().context("invalid base64; bytes are written in base64")
}

/// Detects a leap second and more than nine decimals, both of which prost-reflect truncates.
pub(super) fn is_invalid_timestamp(text: &str) -> bool {
    match text.as_bytes().get("2027-01-31T12:00".len()..) {
        Some([b':', b'6', b'0', ..]) => true,
        Some([b':', _, _, b'.', decimals @ ..]) => {
            decimals.iter().take_while(|byte| byte.is_ascii_digit()).count() > 9
        }
        _ => false,
    }
}

pub(super) fn encode(message: &MessageDescriptor, value: &Value) -> Result<Vec<u8>> {
    if let Some(text) = value.as_str().filter(|text| is_invalid_timestamp(text))
        && message.full_name() == "google.protobuf.Timestamp"
    {
        bail!("a timestamp has seconds from 00 to 59 and at most nine decimals, got {text:?}");
    }
    let mut track = Track::new();
    match DynamicMessage::deserialize(message.clone(), Deserializer::new(value, &mut track)) {
        Ok(decoded) => Ok(decoded.encode_to_vec()),
        Err(error) => Err(describe_error(message, &track.path(), &error.to_string())),
    }
}

fn describe_error(message: &MessageDescriptor, path: &Path, error: &str) -> anyhow::Error {
    let unknown =
        error.strip_prefix("unrecognized field name '").and_then(|rest| rest.strip_suffix('\''));
    let excerpt = text::truncate_text(error, 200);
    let cause = match (get_kind_at(message, path), unknown) {
        (Some(Kind::Message(parent)), Some(key)) if WellKnown::from_message(&parent).is_none() => {
            Field::find(&parent, key).err().unwrap_or_else(|| anyhow!(excerpt))
        }
        (Some(Kind::Message(time)), _) if time.full_name() == "google.protobuf.Timestamp" => {
            anyhow!("{excerpt}; write it like 2027-01-31T12:00:00Z or 2027-01-31T12:00:00+01:00")
        }
        (Some(Kind::Bytes), _) => anyhow!("{excerpt}; bytes are written in base64"),
        (Some(Kind::Enum(names)), _) => {
            let names = names.values().map(|value| value.name().to_owned());
            anyhow!(
                "{excerpt}; {}",
                text::suggest_correction(error.split('\'').nth(1).unwrap_or(""), names)
            )
        }
        (Some(kind), _) if kind.as_message().is_none() => {
            anyhow!("{excerpt}; its type is {kind:?}")
        }
        _ => anyhow!(excerpt),
    };
    if path.iter().len() == 0 { cause } else { cause.context(format!("field {path}")) }
}

fn get_kind_at(message: &MessageDescriptor, path: &Path) -> Option<Kind> {
    path.iter().try_fold(Kind::Message(message.clone()), |kind, segment| match (kind, segment) {
        (Kind::Message(map), Segment::Map { .. }) if map.is_map_entry() => {
            Some(map.map_entry_value_field().kind())
        }
        (Kind::Message(message), Segment::Map { key }) => {
            Some(Field::find(&message, key).ok()?.kind)
        }
        (kind, Segment::Seq { .. }) => Some(kind),
        _ => None,
    })
}

/// Rejects an encoded message that lacks a required field, as a server would.
pub(super) fn check_required(message: &MessageDescriptor, encoded: &[u8]) -> Result<()> {
    fn check(value: &prost_reflect::Value) -> Result<()> {
        match value {
            prost_reflect::Value::List(items) => items.iter().try_for_each(check),
            prost_reflect::Value::Map(entries) => entries.values().try_for_each(check),
            prost_reflect::Value::Message(message) => {
                let descriptor = message.descriptor();
                let mut required = descriptor.fields().filter(|field| field.is_required());
                if let Some(field) = required.find(|field| !message.has_field(field)) {
                    bail!("the required field {} is missing", field.full_name());
                }
                let extensions = message.extensions().map(|(_, value)| value);
                message.fields().map(|(_, value)| value).chain(extensions).try_for_each(check)
            }
            _ => Ok(()),
        }
    }
    check(&prost_reflect::Value::Message(DynamicMessage::decode(message.clone(), encoded)?))
}
