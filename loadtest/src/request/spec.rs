//! Prepares a [`Method`] from a call's description on the command line or in a scenario.

use std::{cell::RefCell, sync::Arc, time::Duration};

use anyhow::{Context, Result, ensure};
use http::{HeaderMap, HeaderValue};
use prost_reflect::{DescriptorPool, MessageDescriptor};
use raincheck_wire::timeout;
use serde_json::Value;

use super::{
    binary::BinaryData,
    compile::Compiler,
    data::Data,
    encoder::{self, Encoder},
    expectations::ExpectationSpec,
    json,
    metadata::Metadata,
    method::{Framing, Message, Method, StreamOptions},
    sample,
};
use crate::{expression::Scope, load::to_nanos, rows::Rows, schema};

/// The longest wait for the status of a two-way stream that is half-closed at its duration.
const MAX_HALF_CLOSE_GRACE: Duration = Duration::from_secs(1);

/// One entry of a run's mix: calls that are made in order.
pub(crate) struct EntrySpec {
    pub(crate) steps: Vec<CallSpec>,
    pub(crate) weight: f64,
    pub(crate) rows: Option<Arc<Rows>>,
}

/// One method of a run, as the command line or a scenario describes it.
#[derive(Default)]
pub(crate) struct CallSpec {
    pub(crate) call: String,
    pub(crate) name: Option<String>,
    /// The file and line of a scenario's call.
    pub(crate) location: Option<String>,
    pub(crate) requests: Requests,
    pub(crate) metadata: Metadata,
    pub(crate) stream: StreamOptions,
    pub(crate) expectations: ExpectationSpec,
}

#[derive(Default)]
pub(crate) enum Requests {
    #[default]
    Generated,
    Json(Data),
    Binary(BinaryData),
}

/// The options that apply to all methods of a run.
pub(crate) struct SharedCallOptions<'a> {
    pub(crate) pool: &'a DescriptorPool,
    pub(crate) metadata: &'a Metadata,
    pub(crate) timeout: Option<Duration>,
    pub(crate) framing: Framing,
    pub(crate) max_response_bytes: Option<usize>,
    pub(crate) templates_enabled: bool,
}

impl From<CallSpec> for EntrySpec {
    fn from(call: CallSpec) -> Self {
        Self { steps: vec![call], weight: 1.0, rows: None }
    }
}

impl EntrySpec {
    /// Prepares each step, with the variables of the steps before it.
    pub(crate) fn prepare(self, options: &SharedCallOptions) -> Result<Vec<Method>> {
        let mut scope = Scope { rows: self.rows, ..Scope::default() };
        let step_count = self.steps.len() as u64;
        let prepare_step = |mut step: CallSpec| {
            let location = step.location.take();
            let prepared = step.prepare(options, scope.clone());
            let mut method = prepared.map_err(|error| match location {
                Some(location) => error.context(location),
                None => error,
            })?;
            let captures = method.expectations.captures.iter();
            scope
                .variables
                .extend(captures.map(|(name, it)| (name.clone(), it.result_type.clone())));
            scope.step_index += 1;
            method.has_next_step = scope.step_index < step_count;
            Ok(method)
        };
        self.steps.into_iter().map(prepare_step).collect()
    }
}

impl CallSpec {
    /// Creates a spec for the method `call`, with default options.
    pub(crate) fn new(call: &str) -> Self {
        Self { call: call.into(), ..Self::default() }
    }

    /// Validates the call against the schema and encodes its constant parts.
    fn prepare(self, options: &SharedCallOptions, mut scope: Scope) -> Result<Method> {
        let descriptor = schema::find_method(options.pool, &self.call)?;
        let path = schema::method_name(&descriptor);
        let input = descriptor.input();
        let client_streams = descriptor.is_client_streaming();
        let server_streams = descriptor.is_server_streaming();
        scope.method = Some(descriptor);
        let spare_time = (options.timeout.zip(self.stream.duration))
            .map_or(Duration::MAX, |(timeout, duration)| timeout.saturating_sub(duration));
        ensure!(
            !spare_time.is_zero() || !(client_streams || server_streams),
            "every stream of {path} would time out; make --timeout longer than its duration"
        );

        let hex_fields = RefCell::default();
        let templates_enabled = options.templates_enabled;
        let compiler = Compiler { templates_enabled, scope: &scope, hex_fields: &hex_fields };
        let prepare = |request: &_| prepare_message(&input, request, compiler, options.framing);
        let mut generated = None;
        let messages = match self.requests {
            Requests::Json(data) => data.convert(prepare)?,
            Requests::Binary(data) => {
                let frame = |encoded| frame_fixed(&input, encoded, options.framing);
                let framed: Result<_> =
                    data.split_messages(&input)?.into_iter().map(frame).collect();
                framed.with_context(|| data.origin.clone())?
            }
            Requests::Generated => {
                let json = serde_json::to_string(&sample::generate(&input));
                let json =
                    generated.insert(json.context("cannot generate a request; pass --data")?);
                Data::parse(json.clone(), "the generated request")?.convert(prepare)?
            }
        };

        let metadata = self.metadata.with_defaults(options.metadata);
        metadata.validate_templates(&scope).context("metadata")?;
        Ok(Method {
            path: format!("/{path}"),
            name: self.name.unwrap_or(path),
            input,
            client_streams,
            server_streams,
            stream: self.stream,
            headers: build_headers(&metadata, options),
            metadata,
            expectations: self.expectations.compile(&scope, options.max_response_bytes)?,
            scope,
            has_next_step: false,
            half_close_grace: to_nanos(MAX_HALF_CLOSE_GRACE.min(spare_time / 2)),
            hex_fields: hex_fields.take(),
            generated,
            messages,
            framing: options.framing,
        })
    }
}

fn build_headers(metadata: &Metadata, options: &SharedCallOptions) -> HeaderMap {
    let mut headers = metadata.build_constant_headers();
    headers.extend(options.timeout.map(|limit| (timeout::HEADER, timeout::encode(limit))));
    if let Some(compression) = options.framing.compression {
        let name = HeaderValue::from_static(compression.name());
        headers.insert("grpc-encoding", name.clone());
        headers.entry("grpc-accept-encoding").or_insert(name);
    }
    headers
}

fn prepare_message(
    input: &MessageDescriptor,
    request: &Value,
    compiler: Compiler,
    framing: Framing,
) -> Result<Message> {
    let nodes = compiler.compile_message(input, request)?;
    if !compiler.has_template(request) {
        return frame_fixed(input, &encoder::encode_fixed(&nodes)?, framing);
    }
    // A field that a variable fills is unset until the run.
    let is_complete = compiler.scope.variables.is_empty();
    let check = |encoded: &[u8]| match is_complete {
        true => json::check_required(input, encoded),
        false => Ok(()),
    };
    Encoder::new(nodes, compiler.scope, check).map(Message::Templated)
}

fn frame_fixed(input: &MessageDescriptor, encoded: &[u8], framing: Framing) -> Result<Message> {
    json::check_required(input, encoded)?;
    let append = |out: &mut Vec<u8>| {
        out.extend_from_slice(encoded);
        Ok(())
    };
    framing.frame(encoded.len(), append).map(Message::Fixed)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::request::{CallSeed, Compression};

    #[test]
    fn fixed_requests_are_encoded_once_and_shared() {
        let proto = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/protos/shapes.proto");
        let options = SharedCallOptions {
            pool: &schema::compile(&[proto.into()], &[]).unwrap(),
            metadata: &Metadata::default(),
            timeout: None,
            framing: Framing { compression: Some(Compression::Gzip), max_bytes: None },
            max_response_bytes: None,
            templates_enabled: true,
        };
        let data = Data::parse(r#"{"text": "a"} {"text": "{{counter}}"}"#.into(), "data");
        let requests = Requests::Json(data.unwrap());
        let spec = CallSpec { requests, ..CallSpec::new("test.Shapes/Unary") };
        let method = spec.prepare(&options, Scope::default()).unwrap();
        let [fixed, templated, fixed_again, templated_again] = [0, 1, 2, 3].map(|index| {
            method
                .build_message(CallSeed { seed: 0, index, request_index: index }.into(), 0)
                .unwrap()
        });
        assert_eq!(fixed.as_ptr(), fixed_again.as_ptr());
        assert_ne!(templated, templated_again);
    }
}
