//! Results as text or as JSON Lines.

use std::{
    fmt::Display,
    io::{self, BufWriter, IsTerminal, StdoutLock, Write},
};

use base64::{Engine, prelude::BASE64_STANDARD};
use raincheck_client::store::proto::Entry;
use raincheck_wire::text::escape_control_characters;
use serde_json::{Value, json};

pub(crate) struct Output {
    is_json: bool,
    stdout: BufWriter<StdoutLock<'static>>,
}

impl Output {
    pub(crate) fn new(is_json: bool) -> Self {
        Self { is_json, stdout: BufWriter::new(io::stdout().lock()) }
    }

    pub(crate) fn is_json(&self) -> bool {
        self.is_json
    }

    pub(crate) fn write_result(&mut self, text: impl Display, json: Value) -> io::Result<()> {
        if self.is_json { self.write_json(json) } else { writeln!(self.stdout, "{text}") }
    }

    pub(crate) fn write_json(&mut self, json: Value) -> io::Result<()> {
        writeln!(self.stdout, "{json}")
    }

    /// Writes the value's exact bytes to a pipe or a file. For a terminal, escapes control
    /// characters and ends the last line.
    pub(crate) fn write_value(&mut self, entry: &Entry) -> io::Result<()> {
        if self.is_json {
            return self.write_json(entry_to_json(entry, true));
        }
        if !self.stdout.get_ref().is_terminal() {
            return self.stdout.write_all(&entry.value);
        }
        let value = entry.value.strip_suffix(b"\n").unwrap_or(&entry.value);
        let mut lines = value.split(|byte| *byte == b'\n');
        lines.try_for_each(|line| writeln!(self.stdout, "{}", escape_bytes(line)))
    }

    pub(crate) fn write_row(&mut self, entry: &Entry, includes_value: bool) -> io::Result<()> {
        let key = entry.key.as_bytes();
        match (self.is_json, includes_value) {
            (true, _) => self.write_json(entry_to_json(entry, includes_value)),
            (false, true) => {
                writeln!(self.stdout, "{}\t{}", escape_field(key), escape_field(&entry.value))
            }
            (false, false) => writeln!(self.stdout, "{}", escape_field(key)),
        }
    }

    /// Writes one line of `watch`. `value` is `None` for an event that has none.
    pub(crate) fn write_event(
        &mut self,
        kind: &str,
        revision: u64,
        key: &str,
        value: Option<&[u8]>,
    ) -> io::Result<()> {
        if self.is_json {
            let json = json!({ "kind": kind, "key": key, "revision": revision });
            return self.write_json(add_value(json, value));
        }
        let value = value.map(|value| format!("\t{}", escape_field(value))).unwrap_or_default();
        writeln!(self.stdout, "{revision}\t{kind}\t{}{value}", escape_field(key.as_bytes()))
    }

    pub(crate) fn write_bytes(&mut self, bytes: &[u8]) -> io::Result<()> {
        self.stdout.write_all(bytes)
    }

    pub(crate) fn flush(&mut self) -> io::Result<()> {
        self.stdout.flush()
    }
}

pub(crate) fn entry_to_json(entry: &Entry, includes_value: bool) -> Value {
    let mut json = json!({ "key": entry.key, "revision": entry.revision });
    if entry.ttl_remaining_millis > 0 {
        json["ttl_remaining_millis"] = entry.ttl_remaining_millis.into();
    }
    add_value(json, includes_value.then_some(&entry.value))
}

fn add_value(mut json: Value, value: Option<&[u8]>) -> Value {
    match value.map(|value| str::from_utf8(value).map_err(|_| value)) {
        None => {}
        Some(Ok(text)) => json["value"] = text.into(),
        Some(Err(bytes)) => json["value_base64"] = BASE64_STANDARD.encode(bytes).into(),
    }
    json
}

/// Doubles backslashes before escaping, which makes the escapes reversible.
fn escape_field(bytes: &[u8]) -> String {
    bytes.split(|byte| *byte == b'\\').map(escape_bytes).collect::<Vec<_>>().join("\\\\")
}

/// Escapes control characters, including newlines, and bytes that are not UTF-8.
pub(crate) fn escape_bytes(bytes: &[u8]) -> String {
    let mut text = String::with_capacity(bytes.len());
    for chunk in bytes.utf8_chunks() {
        text.push_str(&escape_control_characters(chunk.valid()));
        text.extend(chunk.invalid().escape_ascii().map(char::from));
    }
    text
}
