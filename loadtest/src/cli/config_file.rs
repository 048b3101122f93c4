//! `--config FILE`: a TOML or JSON file whose keys are the long flags, as in ghz.
//!
//! The keys become arguments, so a flag has one definition and one validation.

use std::{
    collections::BTreeMap,
    error::Error,
    ffi::OsString,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, anyhow, bail, ensure};
use clap::{Arg, ArgAction, Command, error::ErrorKind, parser::ValueSource};
use raincheck_wire::connect::Target;
use serde_json::Value;
use toml::Spanned;

use super::arguments::{NormalizedArguments, is_switch, list_long_names, normalize_arguments};
use crate::{
    scenario::{TomlFile, convert_to_json},
    text,
};

const INPUT_PATH_FLAGS: [&str; 12] = [
    "scenario",
    "proto",
    "import_path",
    "protoset",
    "data_file",
    "binary_file",
    "csv",
    "metadata_file",
    "token_file",
    "cacert",
    "cert",
    "key",
];

/// The flags that set the rate, and those that set the concurrency. One on the command line replaces
/// the others of its list in the file.
const LOAD_ALTERNATIVES: [[&str; 3]; 2] = [
    ["rate", "stages", "load_schedule"],
    ["concurrency", "concurrency_stages", "concurrency_schedule"],
];

/// The flags that define the load. Dropping one for a flag in `LOAD_BOUNDS` would leave the default
/// load, an unlimited closed loop.
const LOAD_PROFILES: [&str; 3] = ["stages", "concurrency_stages", "find_capacity"];
const LOAD_BOUNDS: [&str; 4] = ["duration", "max_duration", "total", "skip_first"];

/// The flags whose values on the command line are added to those of the file.
const CUMULATIVE_FLAGS: [&str; 2] = ["check", "threshold"];

/// The command line with the settings of its config file.
pub(super) struct ExpandedArguments {
    pub(super) arguments: Vec<OsString>,
    /// The config file, if it has `[[calls]]`.
    pub(super) embedded_scenario: Option<TomlFile>,
}

struct Setting {
    key: String,
    value: Value,
    location: String,
}

/// Adds the settings of `--config` that `arguments` do not override.
pub(super) fn expand_arguments(
    mut command: Command,
    arguments: impl IntoIterator<Item = OsString>,
) -> Result<ExpandedArguments> {
    command.build();
    let NormalizedArguments { mut arguments, unset_flags } =
        normalize_arguments(&command, arguments);
    // The final parse reports the errors.
    let matches = command.clone().ignore_errors(true).try_get_matches_from(&arguments).ok();
    let Some((matches, path)) =
        matches.as_ref().and_then(|it| Some((it, it.get_one::<PathBuf>("config")?)))
    else {
        return Ok(ExpandedArguments { arguments, embedded_scenario: None });
    };
    let is_given = |flag: &&Arg| {
        matches.value_source(flag.get_id().as_str()) == Some(ValueSource::CommandLine)
    };
    let given_flags: Vec<_> = command.get_arguments().filter(is_given).collect();

    let (settings, embedded_scenario) = read_settings(path)?;
    let mut file_arguments = Vec::new();
    let mut keys_by_flag = BTreeMap::new();
    for Setting { key, value, location } in &settings {
        let flag = find_key(&command, key).with_context(|| location.clone())?;
        if let Some(other_key) = keys_by_flag.insert(flag.get_id(), key) {
            bail!("{location}: {key} repeats {other_key}");
        }
        ensure!(
            embedded_scenario.is_none() || !matches!(key.as_str(), "call" | "scenario"),
            "{location}: {key} and [[calls]] are mutually exclusive"
        );
        let converted = convert_setting(&command, flag, key, value, path);
        let converted = converted.with_context(|| format!("{location}: {key}"))?;
        let is_overridden = given_flags.iter().any(|given| overrides(&command, given, flag));
        if is_overridden || unset_flags.contains(&flag) || converted.is_empty() {
            continue;
        }
        if let Some(given) = given_flags.iter().find(|given| has_conflict(&command, given, flag)) {
            let name = given.get_long().unwrap_or_default();
            bail!("{location}: {key} conflicts with --{name} on the command line; remove one");
        }
        file_arguments.extend(converted);
    }
    arguments.splice(1..1, file_arguments);
    Ok(ExpandedArguments { arguments, embedded_scenario })
}

fn read_settings(path: &Path) -> Result<(Vec<Setting>, Option<TomlFile>)> {
    let name = path.display().to_string();
    let extension = path.extension().unwrap_or_default().to_ascii_lowercase();
    ensure!(
        extension != "yaml" && extension != "yml",
        "{name} is YAML; convert it to TOML or JSON"
    );
    let source = text::read(path)?;
    if extension == "json" || source.trim_start().starts_with('{') {
        let object: serde_json::Map<_, _> = serde_json::from_str(&source)
            .map_err(|error| anyhow!("{name} is not a valid JSON object: {error}"))?;
        ensure!(!object.contains_key("calls"), "{name}: calls needs TOML; in JSON, set scenario");
        let to_setting = |(key, value)| Setting { key, value, location: name.clone() };
        return Ok((object.into_iter().map(to_setting).collect(), None));
    }
    let file = TomlFile { path: path.into(), source };
    let mut table: BTreeMap<Spanned<String>, toml::Value> = file.parse()?;
    let has_calls = table.extract_if(.., |key, _| key.get_ref() == "calls").count() > 0;
    let to_setting = |(key, value): (Spanned<String>, _)| Setting {
        location: file.locate_offset(key.span().start),
        key: key.into_inner(),
        value: convert_to_json(value),
    };
    Ok((table.into_iter().map(to_setting).collect(), has_calls.then_some(file)))
}

/// Finds the flag of a key. As in ghz, case does not matter, and `host` is the target.
fn find_key<'a>(command: &'a Command, key: &str) -> Result<&'a Arg> {
    let list_keys = |flag: &'a Arg| match flag.get_id().as_str() {
        "target" => vec!["target", "host"],
        "config" | "help" | "version" => vec![],
        _ => list_long_names(flag).collect(),
    };
    let has_key = |flag: &&'a Arg| list_keys(flag).iter().any(|it| it.eq_ignore_ascii_case(key));
    command.get_arguments().find(has_key).with_context(|| {
        let hint = text::suggest_correction(key, command.get_arguments().flat_map(list_keys));
        format!("unknown key {:?}; {hint}", text::truncate_text(key, 60))
    })
}

/// Whether the flag `given` on the command line replaces `flag` of the file.
fn overrides(command: &Command, given: &Arg, flag: &Arg) -> bool {
    let [given_id, id] = [given, flag].map(|flag| flag.get_id().as_str());
    let is_alternative = |ids: &[&str; 3]| {
        // A schedule's parameters, such as `load_start`, are replaced with it.
        let is_parameter =
            id.starts_with(ids[2].trim_end_matches("schedule")) && given_id != ids[2];
        ids.contains(&given_id) && (ids.contains(&id) || is_parameter)
    };
    let is_load_bound = LOAD_BOUNDS.contains(&given_id) && LOAD_PROFILES.contains(&id);
    (given_id == id && !CUMULATIVE_FLAGS.contains(&id))
        || (given_id, id) == ("duration", "max_duration")
        || (given_id, id) == ("protoset", "proto")
        || LOAD_ALTERNATIVES.iter().any(is_alternative)
        || (has_conflict(command, given, flag) && !is_load_bound)
}

fn has_conflict(command: &Command, left: &Arg, right: &Arg) -> bool {
    command.get_arg_conflicts_with(left).contains(&right)
        || command.get_arg_conflicts_with(right).contains(&left)
}

/// Converts a setting to arguments, and validates their values.
fn convert_setting(
    command: &Command,
    flag: &Arg,
    key: &str,
    value: &Value,
    config_path: &Path,
) -> Result<Vec<OsString>> {
    let values = list_values(flag, value)?;
    let Some(name) = list_long_names(flag).find(|name| name.eq_ignore_ascii_case(key)) else {
        values.iter().try_for_each(|target| target.parse::<Target>().map(drop))?;
        return Ok(values.into_iter().map(OsString::from).collect());
    };
    let is_input_path = INPUT_PATH_FLAGS.contains(&flag.get_id().as_str());
    let to_argument = |value: String| {
        // ghz's paths are relative to the current directory, which therefore is the fallback.
        let sibling = config_path.with_file_name(&value);
        let mut argument = OsString::from(format!("--{name}="));
        argument.push(if is_input_path && sibling.exists() { sibling } else { value.into() });
        argument
    };
    let arguments = normalize_arguments(command, values.into_iter().map(to_argument)).arguments;
    match command.clone().no_binary_name(true).try_get_matches_from(&arguments) {
        Err(error)
            if matches!(error.kind(), ErrorKind::ValueValidation | ErrorKind::InvalidValue) =>
        {
            let choices = flag.get_possible_values();
            let choices = choices.iter().map(|choice| choice.get_name());
            let cause = error.source().map_or_else(
                || text::suggest_correction(value.as_str().unwrap_or_default(), choices),
                ToString::to_string,
            );
            bail!("invalid value {}: {cause}", text::truncate_text(&value.to_string(), 60))
        }
        _ => Ok(arguments),
    }
}

/// Returns the text of each of a flag's values. Null and an empty string mean that it is unset.
fn list_values(flag: &Arg, value: &Value) -> Result<Vec<String>> {
    let takes_json = flag.get_value_names().is_some_and(|names| names.contains(&"JSON".into()));
    let to_text = |value: &Value| match value {
        Value::String(text) => Ok(text.clone()),
        Value::Number(_) | Value::Bool(_) => Ok(value.to_string()),
        _ => bail!("expected a string or a number, got an array, a table or null"),
    };
    Ok(match value {
        Value::Null => Vec::new(),
        Value::String(text) if text.is_empty() => Vec::new(),
        _ if is_switch(flag) => {
            vec![value.as_bool().context("expected true or false")?.to_string()]
        }
        Value::Array(_) | Value::Object(_) if takes_json => vec![value.to_string()],
        Value::Array(items) if matches!(flag.get_action(), ArgAction::Append) => {
            items.iter().map(to_text).collect::<Result<_>>()?
        }
        Value::Array(items) if flag.get_id().as_str().ends_with("stages") => {
            vec![items.iter().map(to_text).collect::<Result<Vec<_>>>()?.join(",")]
        }
        _ => vec![to_text(value)?],
    })
}
