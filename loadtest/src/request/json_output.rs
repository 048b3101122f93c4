//! Converts a request back to JSON, for a dry run.

use anyhow::Result;
use prost::Message;
use prost_reflect::{DynamicMessage, ReflectMessage};
use serde_json::Value;

use super::json;

/// Marks an empty `Any` while its message is converted to JSON.
const EMPTY_ANY_PREFIX: &str = "raincheck.empty/";

/// Converts `message` to JSON. prost-reflect fails on an empty `Any`, so each gets a temporary type.
pub(crate) fn convert_to_json(message: DynamicMessage) -> Result<Value> {
    let url = format!("{EMPTY_ANY_PREFIX}{}", message.descriptor().full_name());
    let mut message = prost_reflect::Value::Message(message);
    mark_empty_any(&mut message, &url)?;
    let mut json = serde_json::to_value(message.as_message())?;
    correct_any(&mut json);
    Ok(json)
}

fn mark_empty_any(value: &mut prost_reflect::Value, marker_url: &str) -> Result<()> {
    use prost_reflect::Value::{Bytes, List, Map, Message, String};
    let mark = |value: &mut _| mark_empty_any(value, marker_url);
    match value {
        List(items) => items.iter_mut().try_for_each(mark),
        Map(entries) => entries.values_mut().try_for_each(mark),
        Message(any) if any.descriptor().full_name() == "google.protobuf.Any" => {
            let prost_types::Any { type_url, value } = any.transcode_to()?;
            let pool = any.descriptor().parent_pool().clone();
            if type_url.is_empty() {
                any.try_set_field_by_number(1, String(marker_url.into()))?;
            } else if let Some(descriptor) = pool.get_message_by_name(json::type_in_url(&type_url))
            {
                let mut packed = Message(DynamicMessage::decode(descriptor, &value[..])?);
                mark(&mut packed)?;
                let encoded = packed.as_message().map(DynamicMessage::encode_to_vec);
                any.try_set_field_by_number(2, Bytes(encoded.unwrap_or(value).into()))?;
            }
            Ok(())
        }
        Message(message) => message.fields_mut().try_for_each(|(_, value)| mark(value)),
        _ => Ok(()),
    }
}

fn correct_any(json: &mut Value) {
    let url = json["@type"].as_str().unwrap_or_default();
    let is_marked = url.starts_with(EMPTY_ANY_PREFIX);
    let is_empty_message = json::type_in_url(url) == "google.protobuf.Empty";
    match json {
        Value::Object(fields) if is_marked => fields.clear(),
        // prost-reflect adds a "value", which other implementations reject.
        Value::Object(fields) if is_empty_message => _ = fields.remove("value"),
        Value::Object(fields) => fields.values_mut().for_each(correct_any),
        Value::Array(items) => items.iter_mut().for_each(correct_any),
        _ => {}
    }
}
