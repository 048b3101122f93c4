//! Requests: methods with their headers and messages, prepared before the run.

mod binary;
mod call_seed;
mod call_variable;
mod compile;
mod compression;
mod data;
mod edge_cases;
mod encoder;
mod expectations;
mod json;
mod json_output;
mod metadata;
mod method;
mod method_selector;
mod sample;
mod spec;
mod template;
mod workload;

pub(crate) use binary::BinaryData;
pub(crate) use call_seed::{CallInputs, CallSeed};
pub(crate) use compression::{Compression, frame_message, unframe_message};
pub(crate) use data::Data;
pub(crate) use expectations::{ExpectationSpec, parse_status_code};
pub(crate) use json_output::convert_to_json;
pub(crate) use metadata::{HOP_ID, Metadata};
pub(crate) use method::{Framing, Method, StreamOptions};
pub(crate) use method_selector::MethodSelector;
pub(crate) use spec::{CallSpec, EntrySpec, Requests, SharedCallOptions};
pub(crate) use workload::Workload;
