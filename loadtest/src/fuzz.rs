//! Entry points for fuzzing, one for each family of parsers.
//!
//! Each is a `fn(&[u8])` that uses no network or file, ignores validation errors, and panics only
//! on a bug.
//!
//! | Function | Input | Seeds |
//! |---|---|---|
//! | [`flags`] | A command line, one argument per line | `--stages=0..9:1s`, `p99<5ms`, `-Ha: {{uuid}}` |
//! | [`requests`] | A data file for `mapping.Mapping/Send` | `tests/protos/mapping.{json,template}` |
//! | [`scenario`] | A scenario over `tests/protos/{mapping,shapes}.proto` | `[[calls]]`, `call = "test.Shapes/Chat"` |
//! | [`descriptors`] | An encoded `FileDescriptorSet` | The output of `protoc --include_imports -o` |
//! | [`report`] | A JSON report, or several with NUL between them | The output of `--json` |
//! | [`responses`] | A chunk size in one byte, then a response body | A framed `ServerReflectionResponse` |

use std::{path::Path, sync::LazyLock};

use prost_reflect::{DescriptorPool, DynamicMessage};
use protox::file::{File, FileResolver, GoogleFileResolver};
use raincheck_wire::{duration, framing::PREFIX_BYTES};

use crate::{
    cli,
    engine::MessageCounter,
    expression::{Bindings, Scope},
    load::{Arrivals, Load, Model, Profile, Schedule},
    reflection,
    report::{RegressionLimit, Report, ReportMerger, Threshold},
    request::{
        CallInputs, CallSeed, CallSpec, Data, EntrySpec, Framing, Metadata, Method, Requests,
        SharedCallOptions,
    },
    scenario::{CallDefaults, ScenarioReader, TomlFile},
    schema::{self, Files},
    text, view,
};

/// The maximum number of calls, messages or methods that are exercised per input.
const MAX_ITEMS: usize = 3;

/// Inputs that request longer random values are skipped, because they only slow the fuzzer down.
const MAX_RANDOM_LENGTH: u32 = 4096;

/// Parses the lines together as a command line, and each line as the value of every flag.
pub fn flags(input: &[u8]) {
    let Some(text) = bounded_text(input) else { return };
    if let Ok((load, metadata)) = cli::parse_without_files(text.lines()) {
        exercise_load(&load);
        let headers = &mut metadata.build_constant_headers();
        let _ = metadata.add_templated(CallInputs::default(), &Scope::default(), headers);
        metadata.redact(&text);
    }
    for value in text.lines() {
        let _ = (value.parse::<Arrivals>(), duration::parse(value), cli::parse_ratio(value));
        let _ = value
            .parse::<Threshold>()
            .map(|threshold| Report::default().evaluate_thresholds(&[threshold]));
        if let Ok(profile) = value.parse::<Profile>() {
            let model = Model::Open(Arrivals::Poisson);
            exercise_load(&Load::new(model, profile));
        }
    }
}

/// Parses request data with its templates, and encodes the first messages.
pub fn requests(input: &[u8]) {
    let Some(Ok(data)) = bounded_text(input).map(|text| Data::parse(text, "data")) else { return };
    data.collect_symbols();
    let spec = CallSpec { requests: Requests::Json(data), ..CallSpec::new("mapping.Mapping/Send") };
    encode_messages(spec.into(), &SCHEMA);
}

/// Parses a scenario, in which every file contains two lines of `{}`, encodes the first messages
/// and evaluates the checks on them.
pub fn scenario(input: &[u8]) {
    let Some(text) = bounded_text(input) else { return };
    let file = TomlFile { path: "scenario".into(), source: text };
    let defaults = CallDefaults { templates_enabled: true, ..CallDefaults::default() };
    let read_file = &mut |_: &Path| Ok(b"{}\n{}".into());
    let specs = ScenarioReader::new(&file, &defaults, read_file).read_scenario();
    specs.into_iter().flatten().take(MAX_ITEMS).for_each(|spec| encode_messages(spec, &SCHEMA));
}

/// Links a descriptor set, lists its methods and generates requests for the first ones.
pub fn descriptors(input: &[u8]) {
    if let Ok(pool) = schema::decode_descriptor_set(input, "set") {
        exercise_methods(&pool);
    }
}

/// Parses reports, then merges, evaluates, compares and renders them.
pub fn report(input: &[u8]) {
    let parse = |part| Report::parse(str::from_utf8(part).ok()?, "report").ok();
    let mut reports: Vec<_> =
        input.split(|byte| *byte == 0).take(MAX_ITEMS).filter_map(parse).collect();
    let Some(first) = reports.first().cloned() else { return };
    reports.push(first.clone());
    let thresholds = ["p99<1s", "ok_max<1s", "errors<1%", "goodput>1"];
    let thresholds = thresholds.map(|threshold| threshold.parse().expect("the threshold is valid"));
    let earliest_start = reports.iter().map(|report| report.started_unix_ms).min();
    let mut merger = ReportMerger::new(earliest_start.unwrap_or(0));
    reports.iter().for_each(|report| merger.add_report(report));
    for mut report in [merger.finish(), first] {
        report.evaluate_thresholds(&thresholds).expect("the thresholds name no method");
        let summary = view::summary::render(&report);
        view::junit::render(&report, &summary).expect("every report serializes");
        let limit: RegressionLimit = "10%".parse().expect("the limit is valid");
        view::compare::render(&reports[0], &report, &limit.evaluate(&reports[0], &report));
        view::html::render(&report);
        serde_json::to_string(&report).expect("every report serializes");
    }
}

/// Counts a body's messages, in one chunk and in many, and decodes it as a reflection response.
pub fn responses(input: &[u8]) {
    let Some((&size, body)) = input.split_first() else { return };
    let mut counter = MessageCounter::default();
    let in_chunks: u64 = body.chunks(usize::from(size) + 1).map(|chunk| counter.feed(chunk)).sum();
    assert_eq!(in_chunks, MessageCounter::default().feed(body));

    let Ok(Some(response)) = reflection::decode_first_response(body) else { return };
    reflection::get_error(&response);
    let mut files = Files::default();
    if reflection::get_encoded_files(&response).iter().all(|file| files.add(file).is_ok()) {
        files.missing_imports();
        files.link().iter().for_each(exercise_methods);
    }
}

fn bounded_text(input: &[u8]) -> Option<String> {
    let text = text::read_from(input, "input").ok()?;
    let exceeds_max_length = |name| {
        text.split(name).skip(1).any(|rest: &str| {
            let mut numbers = rest.split(|character: char| !character.is_ascii_digit());
            let length = numbers.find_map(|number| number.parse::<u32>().ok());
            length.is_some_and(|length| length > MAX_RANDOM_LENGTH)
        })
    };
    (!exceeds_max_length("randomString") && !exceeds_max_length("randomBytes")).then_some(text)
}

fn exercise_load(load: &Load) {
    assert!(!load.to_string().is_empty());
    load.profile.level_at(1.0);
    if let Model::Open(arrivals) = load.model {
        Schedule::new(load, arrivals, 0).take(100).for_each(drop);
    }
}

fn exercise_methods(pool: &DescriptorPool) {
    let list = schema::list_methods(pool).unwrap_or_default();
    for call in list.lines().take(MAX_ITEMS).filter_map(|line| line.split(' ').next()) {
        encode_messages(CallSpec::new(call).into(), pool);
    }
}

/// Asserts that every message that encodes also decodes.
fn encode_messages(spec: EntrySpec, pool: &DescriptorPool) {
    let metadata = &Metadata::default();
    let options = SharedCallOptions {
        pool,
        metadata,
        timeout: None,
        framing: Framing::default(),
        max_response_bytes: None,
        templates_enabled: true,
    };
    spec.prepare(&options).iter().flatten().take(MAX_ITEMS).for_each(exercise_method);
}

fn exercise_method(method: &Method) {
    for index in (0..MAX_ITEMS as u64).chain([u64::MAX]) {
        let call = CallSeed { seed: 0, index, request_index: index }.into();
        let _ = method.metadata.add_templated(call, &method.scope, &mut http::HeaderMap::new());
        if let Ok(framed) = method.build_message(call, index) {
            let decoded = DynamicMessage::decode(method.input.clone(), &framed[PREFIX_BYTES..]);
            let _ = serde_json::to_value(decoded.expect("a message that was built decodes"));
            let bindings = Bindings { response: &framed[PREFIX_BYTES..], ..Bindings::default() };
            for check in &method.expectations.checks {
                let _ = check.test(&method.scope, &bindings);
            }
        }
    }
}

static SCHEMA: LazyLock<DescriptorPool> = LazyLock::new(|| {
    let mut compiler = protox::Compiler::with_file_resolver(EmbeddedFileResolver);
    compiler.open_files(["mapping.proto", "shapes.proto"]).expect("the built-in files compile");
    compiler.descriptor_pool()
});

struct EmbeddedFileResolver;

impl FileResolver for EmbeddedFileResolver {
    fn open_file(&self, name: &str) -> Result<File, protox::Error> {
        match name {
            "mapping.proto" => {
                File::from_source(name, include_str!("../tests/protos/mapping.proto"))
            }
            "shapes.proto" => File::from_source(name, include_str!("../tests/protos/shapes.proto")),
            _ => GoogleFileResolver::new().open_file(name),
        }
    }
}
