//! Reads requests: one JSON value, an array of them, or JSON Lines.
//!
//! A parsed request uses dozens of times the memory of its text, so only one is parsed at a time.

use std::collections::BTreeSet;

use anyhow::{Context, Result, anyhow, ensure};
use serde_json::{Value, value::RawValue};

use super::json;

/// Valid JSON that contains at least one request.
pub(crate) struct Data {
    text: String,
    origin: String,
    count: usize,
}

impl Data {
    /// `origin` names the text in errors.
    pub(crate) fn parse(text: String, origin: &str) -> Result<Self> {
        let text = if text.contains("{{") { quote_unquoted_templates(text) } else { text };
        let data = Self { text, origin: origin.into(), count: 0 };
        let mut count = 0;
        data.visit(|_| {
            count += 1;
            Ok(())
        })?;
        ensure!(count > 0, "{origin} contains no request; write {{}} for an empty one");
        Ok(Self { count, ..data })
    }

    /// Converts each request, and adds its location to any error.
    pub(super) fn convert<T>(&self, convert: impl Fn(&Value) -> Result<T>) -> Result<Vec<T>> {
        let mut converted = Vec::with_capacity(self.count);
        self.visit(|request| {
            converted.push(convert(&serde_json::from_str(request)?)?);
            Ok(())
        })?;
        Ok(converted)
    }

    /// Collects the `Any` types and extensions that the requests name, since a method's file need
    /// not import them.
    pub(crate) fn collect_symbols(&self) -> BTreeSet<String> {
        let mut symbols = BTreeSet::new();
        // `convert` encounters the same errors later, and reports them.
        let _ = self.visit(|request| {
            if request.contains(['@', '[', '\\']) {
                insert_symbols(&serde_json::from_str(request)?, &mut symbols);
            }
            Ok(())
        });
        symbols
    }

    /// Calls `visit` with the text of each request.
    fn visit(&self, mut visit: impl FnMut(&str) -> Result<()>) -> Result<()> {
        let Self { text, origin, .. } = self;
        let mut visit_with_location = |request: &RawValue| {
            visit(request.get()).with_context(|| {
                let offset = request.get().as_ptr().addr() - text.as_ptr().addr();
                format!("{origin}, line {}", text[..offset].matches('\n').count() + 1)
            })
        };
        for value in serde_json::Deserializer::from_str(text).into_iter::<&RawValue>() {
            let value = value.map_err(|error| {
                anyhow!("{origin} is not valid JSON: {error}{}", get_syntax_hint(text, &error))
            })?;
            if value.get().starts_with('[') {
                let requests: Vec<&RawValue> = serde_json::from_str(value.get())?;
                requests.into_iter().try_for_each(&mut visit_with_location)?;
            } else {
                visit_with_location(value)?;
            }
        }
        Ok(())
    }
}

/// Returns a hint if `error` points at syntax that other languages allow and JSON does not.
fn get_syntax_hint(text: &str, error: &serde_json::Error) -> &'static str {
    let line_start: usize =
        text.split_inclusive('\n').take(error.line().saturating_sub(1)).map(str::len).sum();
    let offset = line_start + error.column().saturating_sub(1);
    let (before, rest) = text.split_at_checked(offset).unwrap_or_default();
    let is_at = |starts: &[&str]| starts.iter().any(|start| rest.starts_with(start));
    if is_at(&["NaN", "Infinity"]) {
        "; put NaN and Infinity in quotes"
    } else if is_at(&["//", "/*", "#", "```"]) {
        "; remove comments and code fences"
    } else if is_at(&["}", "]"]) && before.trim_end().ends_with(',') {
        "; remove the trailing comma"
    } else {
        ""
    }
}

fn insert_symbols(value: &Value, symbols: &mut BTreeSet<String>) {
    value.as_array().into_iter().flatten().for_each(|item| insert_symbols(item, symbols));
    for (key, value) in value.as_object().into_iter().flatten() {
        let extension = key.strip_prefix('[').and_then(|key| key.strip_suffix(']'));
        let any = value.as_str().filter(|_| key == "@type").map(json::type_in_url);
        symbols.extend(extension.or(any).map(String::from));
        insert_symbols(value, symbols);
    }
}

/// Marks the end of a placeholder that was written without quotes. The template parser treats the
/// tab as whitespace.
pub(super) const UNQUOTED_PLACEHOLDER_END: &str = "\t}}";

/// Converts `{"id": {{counter}}}` into `{"id": "{{counter}}"}`. JSON itself has no `{{` outside strings.
fn quote_unquoted_templates(text: String) -> String {
    let mut quoted = String::with_capacity(text.len());
    let mut in_string = false;
    let mut is_escaped = false;
    let mut in_template = false;
    for (offset, character) in text.char_indices() {
        if !in_string && !in_template && text[offset..].starts_with("{{") {
            in_template = true;
            quoted.push('"');
        }
        quoted.push(character);
        if in_template && quoted.ends_with("}}") {
            in_template = false;
            quoted.truncate(quoted.len() - "}}".len());
            quoted.extend(UNQUOTED_PLACEHOLDER_END.escape_default().chain(['"']));
        }
        in_string ^= character == '"' && !is_escaped;
        is_escaped = in_string && !is_escaped && character == '\\';
    }
    quoted
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn parse_requests(text: &str) -> Result<Vec<Value>> {
        Data::parse(text.into(), "data")?.convert(|request| Ok(request.clone()))
    }

    #[test]
    fn arrays_and_json_lines_parse_with_line_numbers() {
        for text in ["\r\n{\"a\":1}\r\n\r\n{\"a\":2}\r\n\r\n", "[\n{\"a\":1},\n\n{\"a\":\n2}]"] {
            assert_eq!(parse_requests(text).unwrap(), [json!({"a": 1}), json!({"a": 2})]);
            let data = Data::parse(text.into(), "data").unwrap();
            let result = data.convert(|request| (request["a"] == 1).then_some(()).context("no"));
            assert_eq!(result.unwrap_err().to_string(), "data, line 4");
        }
    }

    #[test]
    fn only_unquoted_templates_are_quoted() {
        let text = r#"{"a\\":{{counter}},"b":"\"{{uuid}}","c":{"d":{{counter}}}}"#;
        let expected =
            json!({"a\\": "{{counter\t}}", "b": "\"{{uuid}}", "c": {"d": "{{counter\t}}"}});
        assert_eq!(parse_requests(text).unwrap(), [expected]);
    }

    #[test]
    fn deep_nesting_is_rejected() {
        let text = format!("{}1{}", "{\"a\":".repeat(100_000), "}".repeat(100_000));
        assert!(format!("{:#}", parse_requests(&text).unwrap_err()).contains("recursion"));
    }

    #[test]
    fn non_json_syntax_error_includes_hint() {
        for (text, hint) in [
            ("{}\n{\"é\": NaN}", "in quotes"),
            ("{\"a\": -Infinity}", "in quotes"),
            ("// note\n{}", "remove comments"),
            ("{\"a\": 1,\r\n}", "trailing comma"),
        ] {
            let error = parse_requests(text).unwrap_err().to_string();
            assert!(error.contains(hint), "{error}");
        }
    }
}
