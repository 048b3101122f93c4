//! Validates a scenario's entries, and reads the files that they name.

use std::{
    collections::{HashMap, HashSet},
    mem,
    path::{Path, PathBuf},
    sync::Arc,
};

use anyhow::{Context, Result, bail, ensure};
use raincheck_wire::duration;
use toml::Spanned;

use super::{
    format::{CallEntry, EmbeddedScenario, Scenario, StringList},
    toml_file::{TomlFile, convert_to_json},
};
use crate::{
    request::{
        BinaryData, CallSpec, Data, EntrySpec, ExpectationSpec, Metadata, Requests, StreamOptions,
        parse_status_code,
    },
    rows::Rows,
    schema, text,
};

/// The command line's options, which an entry may override. Its checks are added instead.
#[derive(Default)]
pub(crate) struct CallDefaults {
    pub(crate) stream: StreamOptions,
    pub(crate) expectations: ExpectationSpec,
    pub(crate) rows: Option<Arc<Rows>>,
    pub(crate) templates_enabled: bool,
}

pub(crate) struct ScenarioReader<'a> {
    file: &'a TomlFile,
    defaults: &'a CallDefaults,
    read_file: &'a mut dyn FnMut(&Path) -> Result<Vec<u8>>,
    names: HashSet<String>,
    rows_by_path: HashMap<PathBuf, Arc<Rows>>,
}

impl<'a> ScenarioReader<'a> {
    pub(crate) fn new(
        file: &'a TomlFile,
        defaults: &'a CallDefaults,
        read_file: &'a mut dyn FnMut(&Path) -> Result<Vec<u8>>,
    ) -> Self {
        Self { file, defaults, read_file, names: HashSet::new(), rows_by_path: HashMap::new() }
    }

    pub(crate) fn read_scenario(self) -> Result<Vec<EntrySpec>> {
        let calls = self.file.parse::<Scenario>()?.calls;
        self.convert_entries(calls)
    }

    /// Reads the `[[calls]]` of a config file.
    pub(crate) fn read_embedded_scenario(self) -> Result<Vec<EntrySpec>> {
        let calls = self.file.parse::<EmbeddedScenario>()?.calls;
        self.convert_entries(calls)
    }

    fn convert_entries(mut self, entries: Vec<Spanned<CallEntry>>) -> Result<Vec<EntrySpec>> {
        ensure!(!entries.is_empty(), "{} has no [[calls]]", self.file.path.display());
        entries.into_iter().map(|entry| self.convert_entry(entry)).collect()
    }

    fn convert_entry(&mut self, mut entry: Spanned<CallEntry>) -> Result<EntrySpec> {
        let location = self.file.locate_offset(entry.span().start);
        let fields = entry.get_mut();
        let weight = fields.weight.take().unwrap_or(1.0);
        ensure!(
            weight > 0.0 && weight <= 1e12,
            "{location}: weight must be greater than 0 and at most 1e12, got {weight}"
        );
        let rows = match fields.csv.take() {
            Some(path) => Some(self.read_rows(&path).context(location.clone())?),
            None => self.defaults.rows.clone(),
        };
        let steps = mem::take(&mut fields.steps);
        if steps.is_empty() {
            ensure!(fields.capture.is_empty(), "{location}: capture needs [[calls.steps]]");
            return Ok(EntrySpec { steps: vec![self.convert_step(entry, None)?], weight, rows });
        }
        let name = fields.name.take();
        ensure!(
            *fields == CallEntry::default(),
            "{location}: an entry with steps takes only name, weight and csv; \
             move its other keys into a step"
        );
        let steps = steps.into_iter().map(|step| self.convert_step(step, name.as_deref()));
        Ok(EntrySpec { steps: steps.collect::<Result<_>>()?, weight, rows })
    }

    fn convert_step(&mut self, step: Spanned<CallEntry>, prefix: Option<&str>) -> Result<CallSpec> {
        let location = self.file.locate_offset(step.span().start);
        let spec = self.convert_call(step.into_inner(), prefix).context(location.clone())?;
        Ok(CallSpec { location: Some(location), ..spec })
    }

    fn convert_call(&mut self, mut entry: CallEntry, prefix: Option<&str>) -> Result<CallSpec> {
        ensure!(
            entry.weight.is_none() && entry.csv.is_none() && entry.steps.is_empty(),
            "weight, csv and steps belong to [[calls]], not to a step"
        );
        let call = entry.call.take().context("the key call is missing")?;
        let name = Some(self.reserve_name(&call, entry.name.take(), prefix)?);
        let mut metadata = Metadata::default();
        if let Some(table) = entry.metadata.take() {
            let object = convert_to_json(table.into());
            metadata.add_json(&object, self.defaults.templates_enabled).context("metadata")?;
        }
        Ok(CallSpec {
            call,
            name,
            location: None,
            metadata,
            requests: self.load_requests(&mut entry)?,
            stream: self.convert_stream_options(&entry)?,
            expectations: self.convert_expectations(entry)?,
        })
    }

    /// Returns the unique name of a call in reports. `prefix` is the name of a step's entry.
    fn reserve_name(
        &mut self,
        call: &str,
        name: Option<String>,
        prefix: Option<&str>,
    ) -> Result<String> {
        let is_empty = |name: &str| name.trim().is_empty();
        ensure!(!name.as_deref().into_iter().chain(prefix).any(is_empty), "name is empty");
        let (service, method) = schema::split_call(call);
        let name = match (prefix, name) {
            (Some(prefix), Some(name)) => format!("{prefix}/{name}"),
            (None, Some(name)) => name,
            (_, None) => format!("{}/{method}", prefix.unwrap_or(service)),
        };
        ensure!(self.names.insert(name.clone()), "{name} appears twice; give each its own name");
        Ok(name)
    }

    fn load_requests(&mut self, entry: &mut CallEntry) -> Result<Requests> {
        let parse = |json, origin: &str| Data::parse(json, origin).map(Requests::Json);
        match (entry.data.take(), &entry.data_file, &entry.binary_file) {
            (None, None, None) => Ok(Requests::Generated),
            (Some(toml::Value::String(json)), None, None) => parse(json, "data"),
            (Some(table), None, None) => parse(convert_to_json(table).to_string(), "data"),
            (None, Some(path), None) => {
                let (bytes, origin) = self.read_relative_file(path)?;
                parse(text::decode(bytes, &origin)?, &origin)
            }
            (None, None, Some(path)) => {
                let (bytes, origin) = self.read_relative_file(path)?;
                Ok(Requests::Binary(BinaryData { bytes, origin }))
            }
            _ => bail!("data, data-file and binary-file are mutually exclusive"),
        }
    }

    fn convert_stream_options(&self, entry: &CallEntry) -> Result<StreamOptions> {
        let parse = |key: &'static str, text: &Option<String>| {
            text.as_ref().map(|text| duration::parse(text).context(key)).transpose()
        };
        let defaults = self.defaults.stream;
        Ok(StreamOptions {
            count: entry.stream_call_count.map(u64::from).or(defaults.count),
            interval: parse("stream-interval", &entry.stream_interval)?
                .unwrap_or(defaults.interval),
            duration: parse("stream-call-duration", &entry.stream_call_duration)?
                .or(defaults.duration),
        })
    }

    fn convert_expectations(&self, entry: CallEntry) -> Result<ExpectationSpec> {
        let ExpectationSpec { mut codes, mut checks, .. } = self.defaults.expectations.clone();
        if let Some(lists) = entry.expect_status.map(StringList::into_vec) {
            let parsed = lists.iter().flat_map(|list| list.split(',')).map(parse_status_code);
            codes = parsed.collect::<Result<_>>().context("expect-status")?;
        }
        for name in entry.capture.keys() {
            ensure!(
                name.starts_with(|first: char| first.is_ascii_alphabetic())
                    && name.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'_'),
                "a capture's name is a letter followed by letters, digits and _, got {name:?}"
            );
        }
        checks.extend(entry.check.into_iter().flat_map(StringList::into_vec));
        Ok(ExpectationSpec { codes, checks, captures: entry.capture.into_iter().collect() })
    }

    fn read_rows(&mut self, path: &Path) -> Result<Arc<Rows>> {
        if !self.rows_by_path.contains_key(path) {
            let (bytes, origin) = self.read_relative_file(path)?;
            let rows = Rows::parse(&text::decode(bytes, &origin)?, &origin)?;
            self.rows_by_path.insert(path.into(), rows.into());
        }
        Ok(self.rows_by_path[path].clone())
    }

    /// Returns the content and the name of a file whose path is relative to the scenario.
    fn read_relative_file(&mut self, path: &Path) -> Result<(Vec<u8>, String)> {
        let path = self.file.path.parent().unwrap_or(&self.file.path).join(path);
        Ok(((self.read_file)(&path)?, path.display().to_string()))
    }
}
