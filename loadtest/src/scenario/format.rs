//! The keys of a scenario file.

use std::{collections::BTreeMap, num::NonZeroU64, path::PathBuf};

use serde::Deserialize;
use toml::Spanned;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Scenario {
    pub(super) calls: Vec<Spanned<CallEntry>>,
}

/// The scenario in a config file, whose other keys are flags.
#[derive(Deserialize)]
pub(super) struct EmbeddedScenario {
    pub(super) calls: Vec<Spanned<CallEntry>>,
}

/// An entry of the mix, or one of its steps.
#[derive(Default, Deserialize, PartialEq)]
#[serde(default, deny_unknown_fields, rename_all = "kebab-case")]
pub(super) struct CallEntry {
    pub(super) call: Option<String>,
    pub(super) name: Option<String>,
    pub(super) weight: Option<f64>,
    pub(super) data: Option<toml::Value>,
    pub(super) data_file: Option<PathBuf>,
    pub(super) metadata: Option<toml::Table>,
    pub(super) stream_call_count: Option<NonZeroU64>,
    pub(super) stream_interval: Option<String>,
    pub(super) stream_call_duration: Option<String>,
    pub(super) binary_file: Option<PathBuf>,
    pub(super) csv: Option<PathBuf>,
    pub(super) expect_status: Option<StringList>,
    pub(super) check: Option<StringList>,
    pub(super) capture: BTreeMap<String, String>,
    pub(super) steps: Vec<Spanned<CallEntry>>,
}

#[derive(Deserialize, PartialEq)]
#[serde(untagged, expecting = "expected a string or an array of strings")]
pub(super) enum StringList {
    One(String),
    Many(Vec<String>),
}

impl StringList {
    pub(super) fn into_vec(self) -> Vec<String> {
        match self {
            Self::One(item) => vec![item],
            Self::Many(items) => items,
        }
    }
}
