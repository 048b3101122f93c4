//! Custom request metadata. Values may be secrets, so errors and reports never include them.

use std::{cmp::Reverse, collections::BTreeSet, sync::LazyLock};

use anyhow::{Context, Result, bail, ensure};
use base64::{
    Engine,
    alphabet::STANDARD,
    engine::{DecodePaddingMode, GeneralPurpose, general_purpose::NO_PAD},
};
use http::{HeaderMap, HeaderName, HeaderValue, header::USER_AGENT};
use raincheck_wire::refusal::HopId;
use serde_json::Value;

use super::{
    call_seed::CallInputs,
    template::{Template, TemplateContext},
};
use crate::{expression::Scope, random::RandomStream, text};

/// One identifier suffices for the process, which never forwards a request.
pub(crate) static HOP_ID: LazyLock<HopId> = LazyLock::new(HopId::random);

/// The gRPC specification's base64: encoded without padding, decoded with or without.
pub(super) const BASE64: GeneralPurpose =
    GeneralPurpose::new(&STANDARD, NO_PAD.with_decode_padding_mode(DecodePaddingMode::Indifferent));

/// A shorter value is unlikely to be a secret, and likely to occur in a message by chance.
const MIN_SECRET_BYTES: usize = 8;

const MAX_VALUE_BYTES: usize = 1 << 20;
const MAX_ENTRIES: usize = 1000;

/// Headers that HTTP/2 or gRPC reserves, each with a hint for the error message.
const RESERVED: [(&str, &str); 11] = [
    ("grpc-timeout", "use --timeout"),
    ("grpc-encoding", "use --compression"),
    ("host", "use --authority"),
    ("content-type", "remove it"),
    ("content-length", "remove it"),
    ("te", "remove it"),
    ("connection", "remove it"),
    ("keep-alive", "remove it"),
    ("proxy-connection", "remove it"),
    ("transfer-encoding", "remove it"),
    ("upgrade", "remove it"),
];

#[derive(Clone, Default)]
pub(crate) struct Metadata {
    fixed: HeaderMap,
    templated: Vec<(HeaderName, Template)>,
    /// Sorted longest first, because redacting a substring first would expose the rest of a secret.
    secrets: BTreeSet<(Reverse<usize>, String)>,
}

impl Metadata {
    /// Adds an object whose values are strings, numbers, booleans or arrays of those.
    pub(crate) fn add_json(&mut self, object: &Value, templates_enabled: bool) -> Result<()> {
        let entries = object.as_object().context(r#"write an object, like {"key": "value"}"#)?;
        for (key, values) in entries {
            for value in values.as_array().map_or(std::slice::from_ref(values), Vec::as_slice) {
                match value {
                    Value::String(text) => self.add(key, text, templates_enabled)?,
                    Value::Number(_) | Value::Bool(_) => {
                        self.add(key, &value.to_string(), false)?
                    }
                    _ => bail!("the value of {key:?} must be a string"),
                }
            }
        }
        Ok(())
    }

    pub(crate) fn has_key(&self, key: &str) -> bool {
        self.fixed.contains_key(key) || self.templated.iter().any(|(name, _)| name == key)
    }

    /// Adds one entry. The value of a `-bin` key is base64, or a template for its raw bytes.
    pub(crate) fn add(&mut self, key: &str, value: &str, templates_enabled: bool) -> Result<()> {
        let is_legal = |byte: u8| byte.is_ascii_alphanumeric() || b"-_.".contains(&byte);
        let name = HeaderName::try_from(key).ok().filter(|_| key.bytes().all(is_legal));
        let name = name.with_context(|| {
            format!(
                "the key {:?} may contain only letters, digits, -, _ and .",
                text::truncate_text(key, 20)
            )
        })?;
        if let Some((_, hint)) = RESERVED.iter().find(|(reserved, _)| name == *reserved) {
            bail!("{name} is reserved; {hint}");
        }
        ensure!(
            self.fixed.len() + self.templated.len() < MAX_ENTRIES,
            "metadata exceeds the maximum of {MAX_ENTRIES} entries"
        );
        let value = value.trim();
        self.add_checked(
            name.clone(),
            value,
            templates_enabled && Template::has_placeholder(value),
        )
        .with_context(|| format!("the value of {name}"))?;
        self.secrets
            .extend(iter_secrets(value).map(|secret| (Reverse(secret.len()), secret.into())));
        Ok(())
    }

    fn add_checked(&mut self, name: HeaderName, value: &str, is_template: bool) -> Result<()> {
        ensure_encodable(&name, value.as_bytes())?;
        if is_template {
            let template = if is_binary(&name) {
                Template::parse_binary(value)
            } else {
                Template::parse_text(value)
            }?;
            self.templated.push((name, template));
        } else {
            let bytes = match is_binary(&name) {
                true => BASE64
                    .decode(value)
                    .ok()
                    .context("must be base64, because the key ends in -bin")?,
                false => value.into(),
            };
            ensure_size(&bytes)?;
            self.fixed.append(&name, encode_header_value(&name, &bytes));
        }
        Ok(())
    }

    /// Renders each template with the extreme values of its ranges, and with each CSV row.
    pub(super) fn validate_templates(&self, scope: &Scope) -> Result<()> {
        let mut value = Vec::new();
        for (name, template) in &self.templated {
            if let Some(rows) = scope.rows.as_ref().filter(|_| template.reads_row()) {
                rows.validate_each(|row_index| {
                    let mut context = TemplateContext::for_row(scope, row_index);
                    render_value(name, template, &mut context, &mut value)
                })?;
            }
            let [_, mut highest] = TemplateContext::boundary_contexts(scope);
            render_value(name, template, &mut highest, &mut value)?;
        }
        Ok(())
    }

    /// Adds the entries of `defaults` whose keys are not already present.
    pub(super) fn with_defaults(mut self, defaults: &Self) -> Self {
        let own = self.clone();
        let is_absent = |name: &HeaderName| {
            !own.fixed.contains_key(name) && own.templated.iter().all(|(own, _)| own != name)
        };
        for (name, value) in defaults.fixed.iter().filter(|(name, _)| is_absent(name)) {
            self.fixed.append(name, value.clone());
        }
        self.templated
            .extend(defaults.templated.iter().filter(|(name, _)| is_absent(name)).cloned());
        self.secrets.extend(defaults.secrets.iter().cloned());
        self
    }

    /// Appends the entries of each key that has a template, including its fixed ones. If a template
    /// fails, appends the other entries and returns its error.
    #[inline]
    pub(crate) fn add_templated(
        &self,
        call: CallInputs,
        scope: &Scope,
        headers: &mut HeaderMap,
    ) -> Result<()> {
        if self.templated.is_empty() { Ok(()) } else { self.render_entries(call, scope, headers) }
    }

    fn render_entries(
        &self,
        call: CallInputs,
        scope: &Scope,
        headers: &mut HeaderMap,
    ) -> Result<()> {
        let mut result = Ok(());
        let mut context = TemplateContext::new(call, scope, RandomStream::Metadata);
        let mut value = Vec::with_capacity(64);
        for (name, template) in &self.templated {
            if !headers.contains_key(name) {
                for fixed_value in self.fixed.get_all(name) {
                    headers.append(name, fixed_value.clone());
                }
            }
            match render_value(name, template, &mut context, &mut value) {
                Ok(()) => _ = headers.append(name, encode_header_value(name, &value)),
                Err(error) => result = Err(error),
            }
        }
        result
    }

    /// Builds the fixed entries and the gRPC protocol headers.
    pub(crate) fn build_constant_headers(&self) -> HeaderMap {
        let mut headers = HeaderMap::new();
        headers.insert(http::header::CONTENT_TYPE, HeaderValue::from_static("application/grpc"));
        headers.insert(http::header::TE, HeaderValue::from_static("trailers"));
        let agent = concat!("raincheck-load/", env!("CARGO_PKG_VERSION"));
        headers.insert(USER_AGENT, encode_header_value(&USER_AGENT, agent.as_bytes()));
        headers.extend(self.fixed.clone());
        headers
    }

    /// Redacts metadata values from `text`, since a server's error message may quote them.
    pub(crate) fn redact(&self, text: &str) -> String {
        self.secrets
            .iter()
            .fold(text.to_owned(), |text, (_, secret)| text.replace(secret, "[metadata]"))
    }

    /// Redacts the CSV cells and the variables that `call` sent as metadata.
    pub(crate) fn redact_inputs(&self, call: CallInputs, scope: &Scope, text: &mut String) {
        let render = |input: Template| {
            let mut value = Vec::new();
            let mut context = TemplateContext::new(call, scope, RandomStream::Metadata);
            input.render(&mut context, &mut value).ok()?;
            String::from_utf8(value).ok()
        };
        let inputs = self.templated.iter().flat_map(|(_, template)| template.iter_inputs());
        let values: Vec<_> = inputs.filter_map(render).collect();
        let mut secrets: Vec<_> = values.iter().flat_map(|value| iter_secrets(value)).collect();
        secrets.sort_by_key(|secret| Reverse(secret.len()));
        for secret in secrets {
            *text = text.replace(secret, "[metadata]");
        }
    }

    /// Whether a value reads a CSV cell or a variable.
    pub(crate) fn has_inputs(&self) -> bool {
        self.templated.iter().any(|(_, it)| it.reads_row() || it.reads_variable())
    }
}

/// The texts to redact for `value`: all of it, and each of its words.
fn iter_secrets(value: &str) -> impl Iterator<Item = &str> {
    let words = value.split(|character: char| " ;={}".contains(character));
    [value.trim()].into_iter().chain(words).filter(|part| part.len() >= MIN_SECRET_BYTES)
}

/// Replaces the content of `value` with the output of `template`.
fn render_value(
    name: &HeaderName,
    template: &Template,
    context: &mut TemplateContext,
    value: &mut Vec<u8>,
) -> Result<()> {
    value.clear();
    let rendered = template.render(context, value).and_then(|()| {
        // The output of every other placeholder is printable.
        if !is_binary(name) && (template.reads_row() || template.reads_variable()) {
            *value = value.trim_ascii().into();
            ensure_encodable(name, value)?;
        }
        ensure_size(value)
    });
    rendered.with_context(|| format!("the value of {name}"))
}

fn ensure_encodable(name: &HeaderName, value: &[u8]) -> Result<()> {
    ensure!(
        is_binary(name) || value.iter().all(|byte| (b' '..=b'~').contains(byte)),
        "not printable ASCII; end the key in -bin and write base64"
    );
    Ok(())
}

fn ensure_size(value: &[u8]) -> Result<()> {
    ensure!(value.len() <= MAX_VALUE_BYTES, "{} bytes exceed the maximum of 1 MiB", value.len());
    Ok(())
}

fn is_binary(name: &HeaderName) -> bool {
    name.as_str().ends_with("-bin")
}

fn encode_header_value(name: &HeaderName, bytes: &[u8]) -> HeaderValue {
    let value = match is_binary(name) {
        true => HeaderValue::try_from(BASE64.encode(bytes)),
        false => HeaderValue::from_bytes(bytes),
    };
    let value = value.expect("the value was validated as printable ASCII");
    if name == USER_AGENT { HOP_ID.append_to(&value) } else { value }
}
