use std::{
    io,
    num::NonZeroU64,
    path::{Path, PathBuf},
    sync::Arc,
    time::Duration,
};

use anyhow::{Context, Result, anyhow, ensure};
use prost_reflect::DescriptorPool;
use raincheck_wire::{connect::Connector, duration, status::Code, token};

use crate::{
    reflection::ReflectionClient,
    request::{
        BinaryData, CallSpec, Compression, Data, EntrySpec, ExpectationSpec, Framing, Metadata,
        Requests, StreamOptions, parse_status_code,
    },
    rows::Rows,
    scenario::{CallDefaults, ScenarioReader, TomlFile},
    schema, text,
};

#[derive(clap::Args)]
#[command(next_help_heading = "Calls")]
pub(super) struct CallArgs {
    /// The method, as package.Service/Method; omit it to list the methods
    #[arg(long, value_name = "METHOD")]
    call: Option<String>,
    /// Mix the methods and sequences of steps in this TOML file by weight
    #[arg(long, value_name = "FILE", conflicts_with = "call")]
    scenario: Option<PathBuf>,
    /// The config file, if it has `[[calls]]`.
    #[arg(skip)]
    pub(super) embedded_scenario: Option<TomlFile>,
    /// Read the schema from .proto files [default: server reflection]
    #[arg(long, value_name = "FILE")]
    proto: Vec<PathBuf>,
    /// Directories to search for imports
    #[arg(short, long, alias = "import-paths", value_name = "DIR", value_delimiter = ',')]
    import_path: Vec<PathBuf>,
    /// Read the schema from a descriptor set, unless there is a --proto
    #[arg(long, value_name = "FILE")]
    protoset: Option<PathBuf>,
    /// The request or requests as JSON with {{templates}}, or @ for standard input [default: generated from the schema]
    #[arg(short, long, value_name = "JSON", requires = "call", conflicts_with = "scenario")]
    data: Option<String>,
    /// Read the request or requests from a JSON or JSON Lines file
    #[arg(short = 'D', long, value_name = "FILE", requires = "call", conflicts_with_all = ["data", "scenario"])]
    data_file: Option<PathBuf>,
    /// Read one encoded request, or several with length prefixes, from standard input
    #[arg(short, long, requires = "call", conflicts_with_all = ["data", "data_file", "scenario"])]
    binary: bool,
    /// Read one encoded request, or several with length prefixes, from a file
    #[arg(short = 'B', long, value_name = "FILE", requires = "call", conflicts_with_all = ["binary", "data", "data_file", "scenario"])]
    binary_file: Option<PathBuf>,
    /// Give each call the next row of this CSV file, as {{row.COLUMN}}
    #[arg(long, value_name = "FILE")]
    csv: Option<PathBuf>,
    /// The statuses that count as success, like OK,NOT_FOUND [default: OK]
    #[arg(long, value_name = "STATUS", value_delimiter = ',', value_parser = parse_status_code)]
    expect_status: Vec<Code>,
    /// A CEL expression that each response must satisfy, like 'response.count > 0'
    #[arg(long, value_name = "EXPRESSION")]
    check: Vec<String>,
    /// Send {{ and }} verbatim
    #[arg(long)]
    disable_template_data: bool,
    /// Metadata as a JSON object; the values of -bin keys are base64
    #[arg(short, long, value_name = "JSON")]
    metadata: Option<String>,
    /// Read metadata from a JSON file
    #[arg(short = 'M', long, value_name = "FILE")]
    metadata_file: Option<PathBuf>,
    /// One entry of metadata
    #[arg(short = 'H', long, value_name = "KEY: VALUE")]
    header: Vec<String>,
    /// Send the bearer token in this file [default: the one in RAINCHECK_TOKEN]
    #[arg(long, value_name = "FILE")]
    token_file: Option<PathBuf>,
    /// Metadata for reflection, instead of the calls' metadata
    #[arg(long, value_name = "JSON")]
    reflect_metadata: Option<String>,
    /// Compress requests, and accept compressed responses
    #[arg(long, value_name = "NAME")]
    compression: Option<Compression>,
    /// The same as --compression gzip
    #[arg(short, long, conflicts_with = "compression")]
    enable_compression: bool,
    /// Fail a call that receives a larger message [default: 64MiB if a check reads it, or else none]
    #[arg(long, value_name = "SIZE", value_parser = parse_size)]
    pub(super) max_recv_message_size: Option<usize>,
    /// Refuse to send a larger message
    #[arg(long, value_name = "SIZE", value_parser = parse_size)]
    max_send_message_size: Option<usize>,
    /// Messages to send in each call, or to receive where only the server streams
    #[arg(long, value_name = "N")]
    stream_call_count: Option<NonZeroU64>,
    /// Close each stream after this long
    #[arg(long, value_name = "TIME", value_parser = duration::parse_positive)]
    stream_call_duration: Option<Duration>,
    /// Time between the messages sent in a call
    #[arg(long, value_name = "TIME", value_parser = duration::parse)]
    stream_interval: Option<Duration>,
}

impl CallArgs {
    pub(super) fn templates_enabled(&self) -> bool {
        !self.disable_template_data
    }

    pub(super) fn framing(&self) -> Framing {
        let compression = self.compression.or(self.enable_compression.then_some(Compression::Gzip));
        Framing { compression, max_bytes: self.max_send_message_size }
    }

    /// The input files that the flags name.
    pub(super) fn input_files(&self) -> Vec<PathBuf> {
        let optional = [
            &self.scenario,
            &self.protoset,
            &self.data_file,
            &self.binary_file,
            &self.csv,
            &self.metadata_file,
            &self.token_file,
        ];
        optional.into_iter().flatten().chain(&self.proto).cloned().collect()
    }

    /// Loads the calls to make, which is none if the user requests the list of methods. Adds the
    /// files that a scenario names to `input_files`.
    pub(super) fn load_entries(&self, input_files: &mut Vec<PathBuf>) -> Result<Vec<EntrySpec>> {
        let defaults = self.load_defaults()?;
        if let Some(call) = &self.call {
            let CallDefaults { stream, expectations, rows, .. } = defaults;
            let requests = self.load_requests()?;
            let spec = CallSpec { requests, stream, expectations, ..CallSpec::new(call) };
            return Ok(vec![EntrySpec { rows, ..spec.into() }]);
        }
        let read_file = &mut |path: &Path| {
            input_files.push(path.into());
            text::read_bytes(path)
        };
        match (&self.scenario, &self.embedded_scenario) {
            (Some(path), _) => {
                let file = TomlFile { path: path.clone(), source: text::read(path)? };
                ScenarioReader::new(&file, &defaults, read_file).read_scenario()
            }
            (None, Some(file)) => {
                ScenarioReader::new(file, &defaults, read_file).read_embedded_scenario()
            }
            (None, None) => {
                ensure!(
                    self.check.is_empty() && self.expect_status.is_empty(),
                    "there is nothing to check without --call or --scenario"
                );
                Ok(Vec::new())
            }
        }
    }

    fn load_defaults(&self) -> Result<CallDefaults> {
        let read_rows =
            |path: &PathBuf| Rows::parse(&text::read(path)?, &path.display().to_string());
        Ok(CallDefaults {
            stream: StreamOptions {
                count: self.stream_call_count.map(u64::from),
                interval: self.stream_interval.unwrap_or_default(),
                duration: self.stream_call_duration,
            },
            expectations: ExpectationSpec {
                codes: self.expect_status.clone(),
                checks: self.check.clone(),
                captures: Vec::new(),
            },
            rows: self.csv.as_ref().map(read_rows).transpose()?.map(Arc::new),
            templates_enabled: self.templates_enabled(),
        })
    }

    fn load_requests(&self) -> Result<Requests> {
        let parse = |json, origin: &str| Data::parse(json, origin).map(Requests::Json);
        let binary = |bytes, origin| Ok(Requests::Binary(BinaryData { bytes, origin }));
        match (self.data.as_deref(), &self.data_file, &self.binary_file) {
            (Some("@"), ..) => parse(text::read_from(io::stdin(), STANDARD_INPUT)?, STANDARD_INPUT),
            (Some(json), ..) => parse(json.into(), "--data"),
            (_, Some(path), _) => parse(text::read(path)?, &path.display().to_string()),
            (.., Some(path)) => binary(text::read_bytes(path)?, path.display().to_string()),
            _ if self.binary => {
                binary(text::read_bytes_from(io::stdin(), STANDARD_INPUT)?, STANDARD_INPUT.into())
            }
            _ => Ok(Requests::Generated),
        }
    }

    pub(super) fn load_metadata(&self) -> Result<Metadata> {
        let mut metadata = Metadata::default();
        if let Some(path) = &self.metadata_file {
            self.add_json(&mut metadata, &text::read(path)?, &path.display().to_string())?;
        }
        if let Some(json) = &self.metadata {
            self.add_json(&mut metadata, json, "--metadata")?;
        }
        for header in &self.header {
            let (key, value) = header.split_once(':').context("write --header 'KEY: VALUE'")?;
            metadata.add(key.trim(), value, self.templates_enabled()).context("--header")?;
        }
        if let Some(token) =
            token::read(self.token_file.as_deref())?.filter(|_| !metadata.has_key("authorization"))
        {
            metadata.add("authorization", token::encode_bearer_header(&token)?.to_str()?, false)?;
        }
        Ok(metadata)
    }

    fn parse_reflection_metadata(&self) -> Result<Option<Metadata>> {
        let Some(json) = &self.reflect_metadata else { return Ok(None) };
        let mut metadata = Metadata::default();
        self.add_json(&mut metadata, json, "--reflect-metadata")?;
        Ok(Some(metadata))
    }

    /// Whether `common_metadata`, one of `entries` or reflection has an `authorization` header.
    pub(super) fn has_authorization(
        &self,
        entries: &[EntrySpec],
        common_metadata: &Metadata,
    ) -> Result<bool> {
        let reflection_metadata = self.parse_reflection_metadata()?;
        let specs = entries.iter().flat_map(|entry| &entry.steps);
        let call_metadata = specs.map(|spec| &spec.metadata).chain([common_metadata]);
        Ok(call_metadata
            .chain(&reflection_metadata)
            .any(|metadata| metadata.has_key("authorization")))
    }

    fn add_json(&self, metadata: &mut Metadata, json: &str, origin: &str) -> Result<()> {
        let object =
            serde_json::from_str(json).with_context(|| format!("{origin} is not valid JSON"))?;
        metadata.add_json(&object, self.templates_enabled()).context(origin.to_owned())
    }

    /// Loads a schema that covers at least `entries`.
    pub(super) async fn load_schema(
        &self,
        entries: &[EntrySpec],
        connector: Option<&Connector>,
        metadata: &Metadata,
    ) -> Result<DescriptorPool> {
        if !self.proto.is_empty() {
            return schema::compile(&self.proto, &self.import_path);
        }
        if let Some(path) = &self.protoset {
            return schema::read_descriptor_set(path);
        }
        let reflection_metadata = self.parse_reflection_metadata()?;
        let metadata = reflection_metadata.as_ref().unwrap_or(metadata);
        let specs = entries.iter().flat_map(|entry| &entry.steps);
        let services: Vec<_> = specs.clone().map(|spec| schema::split_call(&spec.call).0).collect();
        let collect_symbols = |spec: &CallSpec| match &spec.requests {
            Requests::Json(data) => data.collect_symbols(),
            Requests::Binary(_) | Requests::Generated => Default::default(),
        };
        let symbols = specs.flat_map(collect_symbols).collect();
        ReflectionClient::fetch(connector.context(NO_TARGET)?, metadata, &services, symbols).await
    }
}

fn parse_size(text: &str) -> Result<usize> {
    let size: bytesize::ByteSize = text.parse().map_err(|error| anyhow!("{error}"))?;
    Ok(usize::try_from(size.as_u64())?)
}

const STANDARD_INPUT: &str = "standard input";

pub(super) const NO_TARGET: &str =
    "the target is missing; pass it as in: raincheck-load localhost:50051";
