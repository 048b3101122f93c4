//! A TOML file that mixes methods, and sequences of them, by weight.

mod format;
mod reader;
mod toml_file;

pub(crate) use reader::{CallDefaults, ScenarioReader};
pub(crate) use toml_file::{TomlFile, convert_to_json};
