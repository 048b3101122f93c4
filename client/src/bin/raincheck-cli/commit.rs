//! The JSON input and output of the `commit` command.

use std::str::FromStr;

use base64::{Engine, prelude::BASE64_STANDARD};
use raincheck_client::store::proto::{
    Check, DeletePrefixRequest, DeleteRequest, GetRequest, IncrementRequest, PutRequest, Renewal,
    WriteResult, write, write_result,
};
use serde::{Deserialize, Deserializer, de::Error};
use serde_json::{Value, json};

use crate::output::entry_to_json;

pub(crate) const HELP: &str = r#"The file has the field names of CommitRequest. A value is text, or is in value_base64:
  {"writes": [
    {"check": {"key": "locks/report", "revision": 0}},
    {"put": {"key": "a", "value": "text", "if_revision": 0, "ttl_millis": 60000}},
    {"increment": {"key": "b", "delta": 1}},
    {"get": {"key": "c"}},
    {"renew": {"key": "d", "ttl_millis": 60000}},
    {"delete": {"key": "e"}},
    {"delete_prefix": {"prefix": "f/"}}
  ]}"#;

#[derive(Deserialize)]
#[serde(deny_unknown_fields, expecting = "an object with the field `writes`")]
struct CommitFile {
    writes: Vec<Step>,
}

#[derive(Deserialize)]
#[serde(rename_all = "snake_case", deny_unknown_fields)]
enum Step {
    Put {
        key: String,
        #[serde(default, deserialize_with = "deserialize_text")]
        value: Option<String>,
        #[serde(default, deserialize_with = "deserialize_text")]
        value_base64: Option<String>,
        #[serde(default, deserialize_with = "deserialize_condition")]
        if_revision: Option<u64>,
        #[serde(default, deserialize_with = "deserialize_integer")]
        ttl_millis: u64,
    },
    Delete {
        key: String,
        #[serde(default, deserialize_with = "deserialize_condition")]
        if_revision: Option<u64>,
    },
    Increment {
        key: String,
        #[serde(deserialize_with = "deserialize_integer")]
        delta: i64,
        #[serde(default, deserialize_with = "deserialize_integer")]
        ttl_millis: u64,
    },
    Check {
        key: String,
        #[serde(deserialize_with = "deserialize_integer")]
        revision: u64,
    },
    Get {
        key: String,
    },
    DeletePrefix {
        prefix: String,
    },
    Renew {
        key: String,
        #[serde(default, deserialize_with = "deserialize_condition")]
        if_revision: Option<u64>,
        #[serde(deserialize_with = "deserialize_integer")]
        ttl_millis: u64,
    },
}

/// Also accepts `"7"`, as protobuf's JSON mapping prints a revision, and `7.0`.
fn deserialize_integer<'de, D: Deserializer<'de>, T: FromStr>(input: D) -> Result<T, D::Error> {
    let value = Value::deserialize(input)?;
    let text = value.as_str().map_or_else(|| value.to_string(), Into::into);
    let parsed = text.strip_suffix(".0").unwrap_or(&text).parse();
    let type_name = std::any::type_name::<T>();
    parsed.map_err(|_| D::Error::custom(format!("expected an integer ({type_name}), got {value}")))
}

/// Rejects `null`, which `jq` prints for a missing field and which would drop the condition.
fn deserialize_condition<'de, D: Deserializer<'de>>(input: D) -> Result<Option<u64>, D::Error> {
    deserialize_integer(input).map(Some)
}

/// Rejects `null`, which would overwrite the key with an empty value.
fn deserialize_text<'de, D: Deserializer<'de>>(input: D) -> Result<Option<String>, D::Error> {
    String::deserialize(input).map(Some)
}

pub(crate) fn parse_writes(content: &[u8]) -> Result<Vec<write::Kind>, String> {
    let text = str::from_utf8(content).map_err(|_| "the file is not UTF-8")?;
    let file: CommitFile = serde_json::from_str(text.trim_start_matches('\u{feff}'))
        .map_err(|error| error.to_string())?;
    let writes = file.writes.into_iter().enumerate();
    writes
        .map(|(index, step)| {
            convert_step(step).map_err(|error| format!("writes[{index}]: {error}"))
        })
        .collect()
}

fn convert_step(step: Step) -> Result<write::Kind, String> {
    use write::Kind;
    Ok(match step {
        Step::Put { key, value, value_base64, if_revision, ttl_millis } => {
            let value = match (value, value_base64) {
                (value, None) => value.unwrap_or_default().into_bytes(),
                (None, Some(encoded)) => BASE64_STANDARD
                    .decode(encoded)
                    .map_err(|error| format!("value_base64 is invalid: {error}"))?,
                (Some(_), Some(_)) => return Err("set only one of value and value_base64".into()),
            };
            Kind::Put(PutRequest { key, value: value.into(), if_revision, ttl_millis })
        }
        Step::Delete { key, if_revision } => Kind::Delete(DeleteRequest { key, if_revision }),
        Step::Increment { key, delta, ttl_millis } => {
            Kind::Increment(IncrementRequest { key, delta, ttl_millis })
        }
        Step::Check { key, revision } => Kind::Check(Check { key, revision }),
        Step::Get { key } => Kind::Get(GetRequest { key }),
        Step::DeletePrefix { prefix } => Kind::DeletePrefix(DeletePrefixRequest { prefix }),
        Step::Renew { key, if_revision, ttl_millis } => {
            Kind::Renew(Renewal { key, if_revision, ttl_millis })
        }
    })
}

pub(crate) fn format_results(results: Vec<WriteResult>) -> Value {
    use write_result::Kind;
    let results = results.into_iter().map(|result| match result.kind {
        Some(Kind::Put(put)) => json!({ "put": { "revision": put.revision } }),
        Some(Kind::Delete(delete)) => json!({ "delete": { "existed": delete.existed } }),
        Some(Kind::Increment(sum)) => json!({ "increment": { "value": sum.value, "revision": sum.revision } }),
        Some(Kind::Check(_)) => json!({ "check": {} }),
        Some(Kind::Get(get)) => json!({ "get": { "entry": get.entry.map(|entry| entry_to_json(&entry, true)) } }),
        Some(Kind::DeletePrefix(delete)) => json!({ "delete_prefix": { "deleted_count": delete.deleted_count, "bulk": delete.bulk } }),
        Some(Kind::Renew(renewal)) => json!({ "renew": { "renewed": renewal.renewed } }),
        None => json!({}),
    });
    json!({ "results": results.collect::<Vec<_>>() })
}
