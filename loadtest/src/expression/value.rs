//! A single CEL value that, unlike the interpreter's, needs no allocation.

use cel::common::{
    types::{CelBool, CelBytes, CelDouble, CelInt, CelString, CelUInt},
    value::Val,
};

use super::message::MessageValue;

#[derive(Clone, Debug)]
pub(crate) enum Value<'a> {
    Bool(CelBool),
    Int(CelInt),
    UInt(CelUInt),
    Double(CelDouble),
    String(CelString<'a>),
    Bytes(CelBytes<'a>),
    Message(MessageValue),
}

impl<'a> Value<'a> {
    /// Copies `value`. Returns `None` for a list, a map or null.
    pub(super) fn from_val(value: &dyn Val) -> Option<Value<'static>> {
        let text = || Some(value.downcast_ref::<CelString>()?.clone().into_static());
        let bytes = || Some(value.downcast_ref::<CelBytes>()?.clone().into_static());
        (value.downcast_ref().copied().map(Value::Bool))
            .or_else(|| value.downcast_ref().copied().map(Value::Int))
            .or_else(|| value.downcast_ref().copied().map(Value::UInt))
            .or_else(|| value.downcast_ref().copied().map(Value::Double))
            .or_else(|| value.downcast_ref().cloned().map(Value::Message))
            .or_else(|| text().map(Value::String))
            .or_else(|| bytes().map(Value::Bytes))
    }

    pub(super) fn as_val(&self) -> &(dyn Val + 'a) {
        match self {
            Self::Bool(value) => value,
            Self::Int(value) => value,
            Self::UInt(value) => value,
            Self::Double(value) => value,
            Self::String(value) => value,
            Self::Bytes(value) => value,
            Self::Message(value) => value,
        }
    }

    /// Returns the same value without copying its text or bytes.
    pub(super) fn to_borrowed(&self) -> Value<'_> {
        match self {
            Self::String(text) => Value::String(text.inner().into()),
            Self::Bytes(bytes) => Value::Bytes(bytes.inner().into()),
            other => other.clone(),
        }
    }

    pub(super) fn into_static(self) -> Value<'static> {
        match self {
            Self::Bool(value) => Value::Bool(value),
            Self::Int(value) => Value::Int(value),
            Self::UInt(value) => Value::UInt(value),
            Self::Double(value) => Value::Double(value),
            Self::String(text) => Value::String(text.into_static()),
            Self::Bytes(bytes) => Value::Bytes(bytes.into_static()),
            Self::Message(value) => Value::Message(value),
        }
    }

    /// Appends the value as text. Bytes are appended unchanged, and a message in its wire format.
    pub(crate) fn write_to(&self, out: &mut Vec<u8>) {
        match self {
            Self::Bool(value) => out.extend(value.inner().to_string().bytes()),
            Self::Int(value) => out.extend(itoa::Buffer::new().format(*value.inner()).bytes()),
            Self::UInt(value) => out.extend(itoa::Buffer::new().format(*value.inner()).bytes()),
            Self::Double(value) => out.extend(value.inner().to_string().bytes()),
            Self::String(text) => out.extend_from_slice(text.inner().as_bytes()),
            Self::Bytes(bytes) => out.extend_from_slice(bytes.inner()),
            Self::Message(message) => out.extend(message.encode()),
        }
    }
}
