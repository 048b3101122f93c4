//! Compiles a request's JSON into encoder nodes. prost-reflect encodes the constant parts once;
//! templates and [`edge_cases`] need the custom encoder.

use std::{
    cell::RefCell,
    collections::{BTreeSet, HashSet},
};

use anyhow::{Context, Result, bail, ensure};
use prost_reflect::{Kind, MessageDescriptor};
use serde_json::{Map, Value, json};

use super::{
    edge_cases,
    encoder::Node,
    json::{self, Field, WellKnown},
    template::Template,
};
use crate::expression::{Scope, Type};

#[derive(Clone, Copy)]
pub(super) struct Compiler<'a> {
    /// Whether `{{` starts a placeholder.
    pub(super) templates_enabled: bool,
    pub(super) scope: &'a Scope,
    /// Collects the names of the `bytes` fields that have a value that looks like hexadecimal.
    pub(super) hex_fields: &'a RefCell<BTreeSet<String>>,
}

impl Compiler<'_> {
    pub(super) fn has_template(self, value: &Value) -> bool {
        match value {
            _ if !self.templates_enabled => false,
            Value::String(text) => Template::has_placeholder(text),
            Value::Array(items) => items.iter().any(|item| self.has_template(item)),
            Value::Object(fields) => fields
                .iter()
                .any(|(key, value)| Template::has_placeholder(key) || self.has_template(value)),
            _ => false,
        }
    }

    fn needs_custom_encoding(self, kind: &Kind, value: &Value) -> bool {
        let has_edge_case = match kind {
            Kind::String | Kind::Bool | Kind::Enum(_) => false,
            Kind::Bytes => edge_cases::contains_hex(value),
            _ => edge_cases::may_contain_edge_case(value),
        };
        has_edge_case || self.has_template(value)
    }

    /// Compiles `value` into the nodes that encode it as the fields of `message`.
    pub(super) fn compile_message(
        self,
        message: &MessageDescriptor,
        value: &Value,
    ) -> Result<Vec<Node>> {
        let fixed = || Ok(vec![Node::Fixed(json::encode(message, value)?)]);
        if !self.has_template(value) && !edge_cases::may_contain_edge_case(value) {
            return fixed();
        }
        if let Some(node) = self.compile_message_variable(message, value)? {
            return Ok(vec![node]);
        }
        match (WellKnown::from_message(message), value) {
            (Some(WellKnown::Wrapper), _) => match Field::find(message, "value")? {
                field if self.needs_custom_encoding(&field.kind, value) => {
                    Ok(vec![self.compile_value(&field, value)?])
                }
                _ => fixed(),
            },
            (Some(WellKnown::Other), _) if self.has_template(value) => {
                Ok(vec![Node::Json(message.clone(), value.clone())])
            }
            (Some(WellKnown::Other), _) => fixed(),
            (Some(WellKnown::Any), Value::Object(fields)) => {
                self.compile_any(message, fields.clone())
            }
            (None, Value::Object(fields)) => self.compile_fields(message, fields),
            _ => bail!("{} is a message, so write it as an object", message.full_name()),
        }
    }

    /// Compiles `value` if it is the placeholder of a variable that holds a message.
    fn compile_message_variable(
        self,
        message: &MessageDescriptor,
        value: &Value,
    ) -> Result<Option<Node>> {
        let Some(text) = value.as_str().filter(|_| self.has_template(value)) else {
            return Ok(None);
        };
        let template = Template::parse_binary(text)?;
        let Some(name) = template.as_variable() else { return Ok(None) };
        let Type::Message(captured) = &self.scope.variables[self.scope.find_variable(name)?].1
        else {
            return Ok(None);
        };
        let [expected, actual] = [message, captured].map(MessageDescriptor::full_name);
        ensure!(expected == actual, "vars.{name} has the type {actual}, not {expected}");
        Ok(Some(Node::Variable(name.into())))
    }

    fn compile_fields(
        self,
        message: &MessageDescriptor,
        fields: &Map<String, Value>,
    ) -> Result<Vec<Node>> {
        let mut nodes = Vec::new();
        let mut fixed = Map::new();
        let mut oneofs = HashSet::new();
        for (key, value) in fields {
            let field = Field::find(message, key)?;
            if let Some(oneof) = field.oneof.clone().filter(|_| field.is_set_by(value)) {
                let is_first = oneofs.insert(oneof.clone());
                ensure!(is_first, "multiple fields provided for oneof '{oneof}'");
            }
            if self.needs_custom_encoding(&field.kind, value) {
                let compiled = self.compile_field(message, &field, key, value);
                nodes.extend(compiled.with_context(|| format!("field {key}"))?);
            } else {
                fixed.insert(key.clone(), value.clone());
            }
        }
        nodes.push(Node::Fixed(json::encode(message, &fixed.into())?));
        Ok(nodes)
    }

    fn compile_field(
        self,
        parent: &MessageDescriptor,
        field: &Field,
        key: &str,
        value: &Value,
    ) -> Result<Vec<Node>> {
        let fixed = |part: Value| Ok(Node::Fixed(json::encode(parent, &json!({ key: part }))?));
        match (value, &field.kind) {
            (Value::Array(items), kind) if field.is_list => {
                let item = |item| match self.needs_custom_encoding(kind, item) {
                    true => self.compile_value(field, item),
                    false => fixed(json!([item])),
                };
                items.iter().map(item).collect()
            }
            _ if field.is_list => bail!("the field is repeated, so write it as an array"),
            (Value::Object(entries), Kind::Message(entry)) if entry.is_map_entry() => {
                let entry = |(name, value): (&String, &Value)| {
                    let needs_custom_encoding =
                        self.needs_custom_encoding(&entry.map_entry_value_field().kind(), value);
                    if !needs_custom_encoding && !self.has_template(&json!(name)) {
                        return fixed(json!({ name: value }));
                    }
                    let name = match (entry.map_entry_key_field().kind(), name.parse::<bool>()) {
                        (Kind::Bool, Ok(name)) => json!(name),
                        _ => json!(name),
                    };
                    let content =
                        self.compile_message(entry, &json!({ "key": name, "value": value }))?;
                    Ok(Node::Delimited(field.number, content))
                };
                entries.iter().map(entry).collect()
            }
            _ => Ok(vec![self.compile_value(field, value)?]),
        }
    }

    fn compile_value(self, field: &Field, value: &Value) -> Result<Node> {
        let delimited = |content| Node::Delimited(field.number, content);
        let text = |template| delimited(vec![Node::Text(template)]);
        let scalar = |text: &str| -> Result<Node> {
            let template = Template::parse_text(text)?;
            Ok(Node::Scalar(field.number, field.kind.clone(), template, field.name.clone()))
        };
        Ok(match (&field.kind, value) {
            (Kind::Message(inner), _) if field.is_group => {
                Node::Group(field.number, self.compile_message(inner, value)?)
            }
            (Kind::Message(inner), _) => delimited(self.compile_message(inner, value)?),
            (Kind::String, Value::String(template)) => text(Template::parse_text(template)?),
            (Kind::Bytes, Value::String(base64)) if !self.has_template(value) => {
                self.hex_fields.borrow_mut().insert(field.name.clone());
                delimited(vec![Node::Fixed(json::decode_base64(base64)?)])
            }
            (Kind::Bytes, Value::String(template)) => text(Template::parse_binary(template)?),
            (Kind::Float | Kind::Double, _) if edge_cases::is_negative_zero(value) => scalar("-0")?,
            _ if let Some(integer) = edge_cases::parse_quoted_integer(value) => {
                scalar(&integer.to_string())?
            }
            (_, Value::String(template)) => scalar(template)?,
            (_, Value::Number(_)) if edge_cases::is_negative_zero(value) => scalar("0")?,
            (kind, _) => bail!("expected a single {kind:?}, got an array or object"),
        })
    }

    fn compile_any(
        self,
        any: &MessageDescriptor,
        mut fields: Map<String, Value>,
    ) -> Result<Vec<Node>> {
        if fields.is_empty() {
            return Ok(Vec::new());
        }
        let url = fields.remove("@type");
        let url = url.as_ref().and_then(Value::as_str).context("an Any needs an \"@type\"")?;
        ensure!(url.contains('/'), "write the type as type.googleapis.com/{url}");
        let inner = any.parent_pool().get_message_by_name(json::type_in_url(url));
        let inner = inner.with_context(|| format!("the schema has no message for {url}"))?;
        let value = match WellKnown::from_message(&inner) {
            Some(_) => {
                let value = fields.remove("value").filter(|_| fields.is_empty());
                value.context("this Any needs a \"value\", and no other field")?
            }
            None => fields.into(),
        };
        let url = Node::Delimited(1, vec![Node::Fixed(url.into())]);
        Ok(vec![url, Node::Delimited(2, self.compile_message(&inner, &value)?)])
    }
}
