//! Detects the edge cases of protobuf's JSON mapping that prost-reflect gets wrong, so that the
//! custom encoder handles them.

use serde_json::Value;

use super::json;

/// The length of a span ID, the shortest hexadecimal value in OTLP's JSON.
const MIN_HEX_DIGITS: usize = 16;

/// May return a false positive: only the schema distinguishes a quoted number from a string.
pub(super) fn may_contain_edge_case(value: &Value) -> bool {
    match value {
        Value::Array(items) => items.iter().any(may_contain_edge_case),
        // prost-reflect rejects an empty `Any`.
        Value::Object(fields) if fields.is_empty() => true,
        Value::Object(fields) => {
            // prost-reflect requires a "value" for an `Any` of `Empty`, which Python and C++ omit.
            let packed = fields.get("@type").and_then(Value::as_str).map(json::type_in_url);
            (fields.len() == 1 && packed == Some("google.protobuf.Empty"))
                || fields.values().any(may_contain_edge_case)
        }
        Value::String(text) if json::is_invalid_timestamp(text) || contains_hex(value) => true,
        _ => is_negative_zero(value) || parse_quoted_integer(value).is_some(),
    }
}

/// Whether `value` or one of its elements looks like hexadecimal, which is also valid base64.
pub(super) fn contains_hex(value: &Value) -> bool {
    match value {
        Value::Array(items) => items.iter().any(contains_hex),
        Value::String(text) => {
            // Base64 encodes zero bytes as `A`.
            text.len() >= MIN_HEX_DIGITS
                && text.len().is_multiple_of(2)
                && text.bytes().all(|byte| byte.is_ascii_hexdigit())
                && text.bytes().any(|byte| byte.is_ascii_digit())
        }
        _ => false,
    }
}

/// prost-reflect omits a negative zero as if it were the default value.
pub(super) fn is_negative_zero(value: &Value) -> bool {
    let number = value.as_f64().or_else(|| value.as_str()?.parse().ok());
    number.is_some_and(|number| number == 0.0 && number.is_sign_negative())
}

/// Parses a quoted integer with a decimal point or an exponent, which prost-reflect rejects for an
/// integer field. Parsing it as a float would lose precision.
pub(super) fn parse_quoted_integer(value: &Value) -> Option<i128> {
    let is_number = |text: &&str| text.parse::<f64>().is_ok() && text.contains(['.', 'e', 'E']);
    let text = value.as_str().filter(is_number)?;
    let (digits, exponent) = text.split_once(['e', 'E']).unwrap_or((text, "0"));
    let (integer, fraction) = digits.split_once('.').unwrap_or((digits, ""));
    let fraction = fraction.trim_end_matches('0');
    let number: i128 = [integer, fraction].concat().parse().ok()?;
    let shift = exponent.parse::<i32>().ok()?.checked_sub(fraction.len().try_into().ok()?)?;
    let scale = 10_i128.checked_pow(shift.unsigned_abs())?;
    if shift >= 0 {
        number.checked_mul(scale)
    } else {
        (number % scale == 0).then(|| number / scale)
    }
}

#[cfg(test)]
mod tests {
    use crate::{
        request::{compile::Compiler, encoder},
        schema,
    };

    const SCHEMA: &str = r#"
        syntax = "proto3";
        import "google/protobuf/any.proto";
        import "google/protobuf/empty.proto";
        import "google/protobuf/struct.proto";
        import "google/protobuf/timestamp.proto";
        import "google/protobuf/wrappers.proto";
        message EdgeCases {
          float real = 1;
          uint32 integer = 2;
          string text = 3;
          bytes raw = 4;
          google.protobuf.FloatValue wrapped = 5;
          google.protobuf.BytesValue wrapped_raw = 6;
          google.protobuf.Any anything = 7;
          map<string, uint32> by_name = 8;
          fixed64 big = 9;
          repeated google.protobuf.Timestamp times = 12;
          oneof choice {
            uint32 left = 10;
            google.protobuf.Value right = 11;
          }
        }"#;

    fn encode(json: &str) -> anyhow::Result<Vec<u8>> {
        let file = tempfile::NamedTempFile::with_suffix(".proto")?;
        std::fs::write(&file, SCHEMA)?;
        let pool = schema::compile(&[file.path().into()], &[])?;
        let message = pool.get_message_by_name("EdgeCases").unwrap();
        let compiler = Compiler {
            templates_enabled: false,
            scope: &Default::default(),
            hex_fields: &Default::default(),
        };
        encoder::encode_fixed(&compiler.compile_message(&message, &serde_json::from_str(json)?)?)
    }

    #[test]
    fn edge_cases_follow_json_mapping() {
        let cases: [(_, &[u8]); _] = [
            (r#"{"real": -0.0}"#, b"\x0d\0\0\0\x80"),
            (r#"{"wrapped": "-0"}"#, b"\x2a\x05\x0d\0\0\0\x80"),
            (r#"{"integer": "1.2e1"}"#, b"\x10\x0c"),
            (r#"{"integer": "1200e-2"}"#, b"\x10\x0c"),
            (r#"{"big": "1.8446744073709551615e19"}"#, b"\x49\xff\xff\xff\xff\xff\xff\xff\xff"),
            (r#"{"integer": -0.0}"#, b"\x10\0"),
            (r#"{"byName": {"{{": "7.0"}}"#, b"\x42\x06\x10\x07\x0a\x02{{"),
            (
                r#"{"anything": {"@type": "x/google.protobuf.Empty"}}"#,
                b"\x3a\x1b\x0a\x17x/google.protobuf.Empty\x12\0",
            ),
            (r#"{"anything": {}}"#, b"\x3a\0"),
            (r#"{"times": ["1970-01-01T00:00:59.000000001Z"]}"#, b"\x62\x04\x08\x3b\x10\x01"),
            (r#"{"text": "1970-01-01T00:00:60Z"}"#, b"\x1a\x141970-01-01T00:00:60Z"),
            // A string or bytes field that looks like a number is not converted.
            (r#"{"text": "1.0", "raw": "1e10"}"#, b"\x1a\x031.0\x22\x03\xd5\xed\x74"),
            (r#"{"wrappedRaw": "1e10"}"#, b"\x32\x05\x0a\x03\xd5\xed\x74"),
        ];
        for (json, expected) in cases {
            assert_eq!(encode(json).unwrap(), expected, "{json}");
        }
    }

    #[test]
    fn out_of_range_integer_is_rejected() {
        for number in ["1.5", "1e10", "-1.0", "1e-400", "1e400", "1.00000000000000000001"] {
            let error = encode(&format!(r#"{{"integer": "{number}"}}"#)).unwrap_err();
            assert!(format!("{error:#}").contains("field integer"), "{number}");
        }
    }

    #[test]
    fn edge_case_does_not_hide_validation_errors() {
        for json in [
            r#"{"byName": {"a": "1.0", "b": null}}"#,
            r#"{"left": "1.0", "right": null}"#,
            r#"{"times": ["1970-01-01T00:00:60Z"]}"#,
            r#"{"times": ["1970-01-01T00:00:00.1234567890+01:00"]}"#,
            r#"{"anything": {"@type": "x/google.protobuf.Timestamp", "value": "1970-01-01T00:00:60Z"}}"#,
            r#"{"integer": {}}"#,
            r#"{"times": {}}"#,
            r#"{"times": [{}]}"#,
            r#"{"anything": {"@type": "x/google.protobuf.FloatValue", "value": -0.0, "junk": 1}}"#,
            r#"{"anything": {"@type": "EdgeCases", "integer": "1.0"}}"#,
        ] {
            assert!(encode(json).is_err(), "{json}");
        }
    }
}
