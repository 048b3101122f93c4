//! Parses TOML, with errors that name the line but do not quote it, since it may contain a token.

use std::path::PathBuf;

use anyhow::{Result, anyhow};
use serde::de::DeserializeOwned;
use serde_json::Value;

#[derive(Clone)]
pub(crate) struct TomlFile {
    pub(crate) path: PathBuf,
    pub(crate) source: String,
}

impl TomlFile {
    pub(crate) fn parse<T: DeserializeOwned>(&self) -> Result<T> {
        toml::from_str(&self.source).map_err(|error| {
            let location = self.locate_offset(error.span().map_or(0, |span| span.start));
            anyhow!("{location}: {}", error.message())
        })
    }

    /// Names the file, and the line that contains the byte at `offset`.
    pub(crate) fn locate_offset(&self, offset: usize) -> String {
        let line = self.source.bytes().take(offset).filter(|byte| *byte == b'\n').count() + 1;
        format!("{}, line {line}", self.path.display())
    }
}

/// Converts TOML to JSON, with dates and non-finite numbers in protobuf's JSON notation.
pub(crate) fn convert_to_json(value: toml::Value) -> Value {
    match value {
        toml::Value::String(text) => text.into(),
        toml::Value::Integer(number) => number.into(),
        toml::Value::Float(number) if number.is_finite() => number.into(),
        toml::Value::Float(number) => number.to_string().replace("inf", "Infinity").into(),
        toml::Value::Boolean(flag) => flag.into(),
        toml::Value::Datetime(time) => time.to_string().into(),
        toml::Value::Array(items) => items.into_iter().map(convert_to_json).collect(),
        toml::Value::Table(table) => {
            table.into_iter().map(|(key, value)| (key, convert_to_json(value))).collect()
        }
    }
}
