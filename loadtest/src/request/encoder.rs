//! Writes a templated message straight to protobuf's wire format.
//!
//! Encoded fields can be concatenated, so the parts without a placeholder are encoded once and
//! copied. Only the templated parts are encoded per call.

use anyhow::{Result, anyhow, ensure};
use prost::encoding::{self as wire, WireType};
use prost_reflect::{Kind, MessageDescriptor};
use serde_json::Value;

use super::{
    data::UNQUOTED_PLACEHOLDER_END,
    edge_cases, json,
    template::{Template, TemplateContext},
};
use crate::{expression::Scope, text};

/// Replaces a variable's value in errors, which reach reports.
const CAPTURED_VALUE: &str = "a captured value";

pub(super) enum Node {
    Fixed(Vec<u8>),
    /// The unmodified output of a template.
    Text(Template),
    /// A length-delimited field (string, bytes or message) with these nodes as its content.
    Delimited(u32, Vec<Node>),
    Group(u32, Vec<Node>),
    /// A number, boolean or enum, read from a template's output. The name is for errors.
    Scalar(u32, Kind, Template, String),
    /// A well-known type with a special JSON form, converted again for each call.
    Json(MessageDescriptor, Value),
    /// The fields of the message in this variable.
    Variable(String),
}

pub(super) struct Encoder {
    nodes: Box<[Node]>,
    size_hint: usize,
}

impl Encoder {
    /// Encodes `nodes` with each CSV row and with the boundary values of their ranges, and validates
    /// the latter results with `check`.
    pub(super) fn new(
        nodes: Vec<Node>,
        scope: &Scope,
        check: impl Fn(&[u8]) -> Result<()>,
    ) -> Result<Self> {
        validate_rows(&nodes, scope)?;
        let mut size_hint = 0;
        for mut context in TemplateContext::boundary_contexts(scope) {
            let mut out = Vec::new();
            encode(&nodes, &mut context, &mut out)?;
            check(&out)?;
            size_hint = size_hint.max(out.len() + 32);
        }
        Ok(Self { nodes: nodes.into(), size_hint })
    }

    pub(super) fn size_hint(&self) -> usize {
        self.size_hint
    }

    pub(super) fn encode(&self, context: &mut TemplateContext, out: &mut Vec<u8>) -> Result<()> {
        encode(&self.nodes, context, out)
    }
}

/// Encodes, for each row, the nodes that parse a cell.
fn validate_rows(nodes: &[Node], scope: &Scope) -> Result<()> {
    let Some(rows) = &scope.rows else { return Ok(()) };
    let validate = |node| {
        let mut out = Vec::new();
        rows.validate_each(|row_index| {
            out.clear();
            let mut context = TemplateContext::for_row(scope, row_index);
            encode(std::slice::from_ref(node), &mut context, &mut out)
        })
    };
    nodes.iter().try_for_each(|node| match node {
        Node::Delimited(_, content) | Node::Group(_, content) => validate_rows(content, scope),
        Node::Scalar(_, _, template, _) if template.reads_row() => validate(node),
        Node::Json(_, value) if value.to_string().contains("row.") => validate(node),
        _ => Ok(()),
    })
}

/// Encodes nodes that contain no placeholder.
pub(super) fn encode_fixed(nodes: &[Node]) -> Result<Vec<u8>> {
    let scope = Scope::default();
    let [mut unused, _] = TemplateContext::boundary_contexts(&scope);
    let mut out = Vec::new();
    encode(nodes, &mut unused, &mut out)?;
    Ok(out)
}

fn encode(nodes: &[Node], context: &mut TemplateContext, out: &mut Vec<u8>) -> Result<()> {
    for node in nodes {
        match node {
            Node::Fixed(bytes) => out.extend_from_slice(bytes),
            Node::Text(template) => template.render(context, out)?,
            Node::Delimited(number, content) => {
                wire::encode_key(*number, WireType::LengthDelimited, out);
                let length_at = out.len();
                out.push(0);
                encode(content, context, out)?;
                set_length(length_at, out);
            }
            Node::Group(number, content) => {
                wire::encode_key(*number, WireType::StartGroup, out);
                encode(content, context, out)?;
                wire::encode_key(*number, WireType::EndGroup, out);
            }
            Node::Scalar(number, kind, template, name) => {
                let start = out.len();
                template.render(context, out)?;
                let text = str::from_utf8(&out[start..])?.trim_ascii();
                let bits = parse_scalar(kind, text)
                    .or_else(|| template.reads_row().then(|| parse_whole_number(kind, text))?);
                let is_unset = || {
                    (text.is_empty() && template.reads_row())
                        || (template.reads_variable() && !context.has_variables())
                };
                ensure!(
                    bits.is_some() || is_unset(),
                    "field {name}: {} does not fit {kind:?}",
                    match template.reads_variable() {
                        true => CAPTURED_VALUE.into(),
                        false => format!("{:?}", text::truncate_text(text, 40)),
                    }
                );
                out.truncate(start);
                let Some(bits) = bits else { continue };
                wire::encode_key(*number, kind.wire_type(), out);
                match kind.wire_type() {
                    WireType::ThirtyTwoBit => out.extend((bits as u32).to_le_bytes()),
                    WireType::SixtyFourBit => out.extend(bits.to_le_bytes()),
                    _ => wire::encode_varint(bits, out),
                }
            }
            Node::Json(message, value) => {
                let expanded = expand_templates(value, context)?;
                if context.has_variables() || !expanded.to_string().contains("{{vars.") {
                    let redact_error = |error| match value.to_string().contains("vars.") {
                        true => anyhow!("{CAPTURED_VALUE} does not fit {}", message.full_name()),
                        false => error,
                    };
                    out.extend(json::encode(message, &expanded).map_err(redact_error)?);
                }
            }
            Node::Variable(name) => {
                context.get_variable(name)?.inspect(|message| message.write_to(out));
            }
        }
    }
    Ok(())
}

/// Replaces the placeholder byte at offset `at` with the varint length of the bytes after it.
fn set_length(at: usize, out: &mut Vec<u8>) {
    let length = (out.len() - at - 1) as u64;
    if length < 0x80 {
        out[at] = length as u8;
    } else {
        let mut varint = [0; 10];
        wire::encode_varint(length, &mut &mut varint[..]);
        out.splice(at..=at, varint[..wire::encoded_len_varint(length)].iter().copied());
    }
}

/// Parses `text` as a scalar of type `kind`, and returns its wire representation.
fn parse_scalar(kind: &Kind, text: &str) -> Option<u64> {
    let zigzag = |number: i64| ((number << 1) ^ (number >> 63)) as u64;
    Some(match kind {
        Kind::Int32 | Kind::Sfixed32 => i64::from(text.parse::<i32>().ok()?) as u64,
        Kind::Int64 | Kind::Sfixed64 => text.parse::<i64>().ok()? as u64,
        Kind::Uint32 | Kind::Fixed32 => text.parse::<u32>().ok()?.into(),
        Kind::Uint64 | Kind::Fixed64 => text.parse().ok()?,
        Kind::Sint32 => zigzag(text.parse::<i32>().ok()?.into()),
        Kind::Sint64 => zigzag(text.parse().ok()?),
        Kind::Float => text.parse::<f32>().ok().filter(|float| float.is_finite())?.to_bits().into(),
        Kind::Double => text.parse::<f64>().ok()?.to_bits(),
        Kind::Bool if text.eq_ignore_ascii_case("true") => 1,
        Kind::Bool if text.eq_ignore_ascii_case("false") => 0,
        Kind::Bool => text.parse().ok().filter(|bit| *bit <= 1)?,
        Kind::Enum(names) => {
            let named = || Some(names.get_value_by_name(text)?.number());
            i64::from(text.parse().ok().or_else(named)?) as u64
        }
        Kind::String | Kind::Bytes | Kind::Message(_) => return None,
    })
}

/// Parses an integer that a spreadsheet wrote as `31.0` or `3.1E+01`. `1.000` may mean a thousand.
fn parse_whole_number(kind: &Kind, text: &str) -> Option<u64> {
    let number =
        edge_cases::parse_quoted_integer(&text.into()).filter(|_| !text.ends_with(".000"))?;
    parse_scalar(kind, &number.to_string())
}

fn expand_templates(value: &Value, context: &mut TemplateContext) -> Result<Value> {
    let expand_text = |text: &str, context: &mut TemplateContext| -> Result<String> {
        let mut out = Vec::new();
        Template::parse_text(text)?.render(context, &mut out)?;
        Ok(String::from_utf8(out)?)
    };
    match value {
        Value::String(text) => {
            let expanded = expand_text(text, context)?;
            let number = expanded.parse().ok().filter(|_| text.ends_with(UNQUOTED_PLACEHOLDER_END));
            Ok(number.map_or(Value::String(expanded), Value::Number))
        }
        Value::Array(items) => items.iter().map(|item| expand_templates(item, context)).collect(),
        Value::Object(fields) => fields
            .iter()
            .map(|(key, value)| Ok((expand_text(key, context)?, expand_templates(value, context)?)))
            .collect(),
        other => Ok(other.clone()),
    }
}
