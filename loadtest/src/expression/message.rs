//! Decoded protobuf messages as CEL values.

use std::{any::Any, collections::HashMap, sync::Arc};

use cel::{
    ExecutionError,
    common::{
        traits::{Container, Indexer},
        types::{
            CelBool, CelBytes, CelDouble, CelInt, CelList, CelMap, CelMapKey, CelNull, CelString,
            CelUInt, Type,
        },
        value::{CowVal, StaticVal, Val},
    },
};
use prost::Message;
use prost_reflect::{DynamicMessage, FieldDescriptor, MapKey, ReflectMessage, Value};

use super::types::{find_field, is_unwrapped};

static MESSAGE_TYPE: Type = Type::new_struct_type("message");

/// A message whose fields are converted when they are selected, since a type can be recursive.
#[derive(Clone, Debug)]
pub(crate) struct MessageValue(Arc<DynamicMessage>);

impl MessageValue {
    pub(super) fn encode(&self) -> Vec<u8> {
        self.0.encode_to_vec()
    }

    fn find_field(&self, name: &dyn Val) -> Result<FieldDescriptor, ExecutionError> {
        let name = name.downcast_ref::<CelString>().map_or("", CelString::inner);
        find_field(&self.0.descriptor(), name)
            .ok_or_else(|| ExecutionError::NoSuchKey(name.to_owned().into()))
    }

    fn convert_field(&self, name: &dyn Val) -> Result<Box<dyn Val>, ExecutionError> {
        let field = self.find_field(name)?;
        Ok(match self.0.get_field(&field).into_owned() {
            Value::Message(inner) if !self.0.has_field(&field) && is_nullable(&inner) => {
                Box::new(CelNull)
            }
            value => convert_value(value),
        })
    }
}

fn is_nullable(message: &DynamicMessage) -> bool {
    let descriptor = message.descriptor();
    is_unwrapped(&descriptor) && !matches!(descriptor.name(), "Struct" | "ListValue")
}

/// Converts a protobuf value as the CEL specification does. An enum is its number.
pub(super) fn convert_value(value: Value) -> Box<dyn Val> {
    match value {
        Value::Bool(flag) => Box::new(CelBool::from(flag)),
        Value::I32(number) | Value::EnumNumber(number) => Box::new(CelInt::from(i64::from(number))),
        Value::I64(number) => Box::new(CelInt::from(number)),
        Value::U32(number) => Box::new(CelUInt::from(u64::from(number))),
        Value::U64(number) => Box::new(CelUInt::from(number)),
        Value::F32(number) => Box::new(CelDouble::from(f64::from(number))),
        Value::F64(number) => Box::new(CelDouble::from(number)),
        Value::String(text) => Box::new(CelString::from(text)),
        Value::Bytes(bytes) => Box::new(CelBytes::from(Vec::from(bytes))),
        Value::List(items) => {
            Box::new(CelList::from(Vec::from_iter(items.into_iter().map(convert_value))))
        }
        Value::Map(entries) => {
            let entries =
                entries.into_iter().map(|(key, value)| (convert_key(key), convert_value(value)));
            Box::new(CelMap::from(HashMap::from_iter(entries)))
        }
        Value::Message(message) if is_unwrapped(&message.descriptor()) => unwrap_message(&message),
        Value::Message(message) => Box::new(MessageValue(message.into())),
    }
}

fn unwrap_message(message: &DynamicMessage) -> Box<dyn Val> {
    let content = match message.descriptor().name() {
        // Field 1 is `null_value`.
        "Value" => {
            message.fields().find(|(field, _)| field.number() != 1).map(|(_, it)| it.clone())
        }
        _ => message.get_field_by_number(1).map(|value| value.into_owned()),
    };
    content.map_or_else(|| Box::new(CelNull) as _, convert_value)
}

fn convert_key(key: MapKey) -> CelMapKey<'static> {
    match key {
        MapKey::Bool(flag) => flag.into(),
        MapKey::I32(number) => i64::from(number).into(),
        MapKey::I64(number) => number.into(),
        MapKey::U32(number) => u64::from(number).into(),
        MapKey::U64(number) => number.into(),
        MapKey::String(text) => text.into(),
    }
}

impl Val for MessageValue {
    fn get_type(&self) -> &Type {
        &MESSAGE_TYPE
    }

    fn cel_type() -> &'static Type {
        &MESSAGE_TYPE
    }

    fn as_container(&self) -> Option<&dyn Container> {
        Some(self)
    }

    fn as_indexer<'b, 'v>(&'b self) -> Option<&'b (dyn Indexer + 'v)>
    where
        Self: 'v,
    {
        Some(self)
    }

    fn equals(&self, other: &dyn Val) -> bool {
        other.downcast_ref::<Self>().is_some_and(|other| {
            self.0.descriptor() == other.0.descriptor() && self.0.fields().eq(other.0.fields())
        })
    }

    fn clone_as_boxed<'v>(&self) -> Box<dyn Val + 'v>
    where
        Self: 'v,
    {
        Box::new(self.clone())
    }

    fn as_any(&self) -> Option<&dyn Any> {
        Some(self)
    }
}

impl StaticVal for MessageValue {}

/// Tests for presence. The analyzer rewrites `has(message.field)` to `"field" in message`.
impl Container for MessageValue {
    fn contains(&self, name: &dyn Val) -> Result<bool, ExecutionError> {
        Ok(self.0.has_field(&self.find_field(name)?))
    }
}

impl Indexer for MessageValue {
    fn get<'b, 'v>(&'b self, name: &dyn Val) -> Result<CowVal<'b, 'v>, ExecutionError>
    where
        Self: 'v,
    {
        Ok(CowVal::Owned(self.convert_field(name)?))
    }

    fn steal<'v>(self: Box<Self>, name: &dyn Val) -> Result<Box<dyn Val + 'v>, ExecutionError>
    where
        Self: 'v,
    {
        self.convert_field(name)
    }
}
