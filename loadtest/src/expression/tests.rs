use std::sync::Arc;

use prost::Message;
use prost_reflect::DynamicMessage;
use serde_json::json;

use super::{
    program::Program,
    scope::{Bindings, Scope},
    types::Type,
    value::Value,
};
use crate::{rows::Rows, schema};

const SCHEMA: &str = r#"
    syntax = "proto2";
    package test;
    import "google/protobuf/struct.proto";
    import "google/protobuf/wrappers.proto";
    service Items { rpc Get(Item) returns (Item); }
    enum State { UNKNOWN = 0; READY = 1; }
    message Item {
      optional string display_name = 1;
      optional bytes raw = 2;
      optional int32 small = 3;
      optional uint64 big = 4;
      optional sint64 delta = 5;
      optional float ratio = 6;
      optional double score = 7;
      optional bool done = 8;
      optional State state = 9;
      optional Item parent = 10;
      repeated Item children = 11;
      repeated int32 numbers = 12 [packed = true];
      repeated string tags = 13;
      map<string, int32> counts = 14;
      optional google.protobuf.Int32Value wrapped = 15;
      optional google.protobuf.Struct extra = 16;
      oneof choice { sfixed32 left = 17; string right = 18; }
      optional int32 limit = 19 [default = 7];
    }"#;

fn build_scope() -> Scope {
    let file = tempfile::NamedTempFile::with_suffix(".proto").unwrap();
    std::fs::write(&file, SCHEMA).unwrap();
    let pool = schema::compile(&[file.path().into()], &[]).unwrap();
    Scope {
        method: Some(schema::find_method(&pool, "test.Items/Get").unwrap()),
        rows: Some(Arc::new(Rows::parse("user name,age\nann,31\n", "users.csv").unwrap())),
        variables: vec![("id".into(), Type::Number)],
        step_index: 1,
    }
}

fn encode_item(scope: &Scope, item: serde_json::Value) -> Vec<u8> {
    let descriptor = scope.get_method().unwrap().output();
    DynamicMessage::deserialize(descriptor, item).unwrap().encode_to_vec()
}

fn encode_full_item(scope: &Scope) -> Vec<u8> {
    let item = json!({
        "displayName": "ann", "raw": "AAE=", "small": -3, "big": u64::MAX, "delta": -9,
        "ratio": 0.5, "score": 2.5, "done": true, "state": "READY", "parent": { "small": 4 },
        "children": [{ "small": 1 }, { "displayName": "é" }], "numbers": [1, 2], "tags": ["a", "b"],
        "counts": { "a": 1 }, "extra": { "list": [1, null], "text": "x" }, "left": -1,
    });
    encode_item(scope, item)
}

/// Each is true of the full item.
const COMPILED_CHECKS: [&str; 26] = [
    "response.display_name == 'ann' && response.displayName != 'bob'",
    r"response.raw == b'\x00\x01' && size(response.raw) == 2",
    "response.small == -3 && response.delta < -8 && response.left <= -1",
    "response.big > 9223372036854775807 && response.big == 18446744073709551615u",
    "response.ratio == 0.5 && response.score >= 2 && response.score < 3u",
    "response.done || response.small == 0",
    "response.state == 'READY' && response.state == 1 && response.state == test.State.READY",
    "response.state in ['UNKNOWN', 'READY'] && !(response.small in [1, 2])",
    "response.parent.small == 4 && response.parent.parent.parent.small == 0",
    "response.children[0].small == 1 && response.children[1].display_name.size() == 1",
    "size(response.children) == 2 && response.tags.size() == 2 && response.tags[1] == 'b'",
    "has(response.parent) && !has(response.parent.parent) && has(response.counts)",
    "has(response.left) && !has(response.right) && response.right == ''",
    "response.limit == 7 && !has(response.limit)",
    "response.display_name.startsWith('an') && response.display_name.endsWith('nn')",
    "response.display_name.contains('n') && !response.display_name.contains('x')",
    "response.display_name.matches('^a.+$') && !matches(response.display_name, 'b')",
    "response.display_name == row['user name'] && row.age == '31'",
    "response.parent.small == vars.id",
    "response.small == request.small",
    "response.score > request.score",
    "response.counts['a'] == 1 && response.raw != bytes(row.age)",
    "int(row.age) + response.small == 28 && int(response.big / 4u) > int(response.small)",
    "response.small * 2 - 1 == -7 && response.delta / 2 == -4 && response.delta % 2 == -1",
    "response.big - 1u < response.big && response.big % 2u == 1u",
    "response.children[1].limit > response.small",
];

const INTERPRETED_CHECKS: [&str; 9] = [
    "response.numbers == [1, 2] && 2 in response.numbers",
    "response.children.exists(child, child.small == 1 && !has(child.parent))",
    "response.tags.all(response, response.matches('[ab]'))",
    "response.counts.a == 1 && has(response.counts.a) && !has(response.counts.b)",
    "response.wrapped == null",
    "response.extra.text == 'x' && response.extra.list == [1, null]",
    "double(row.age) + response.score == 33.5",
    "response != request && response.parent == response.parent",
    "response.display_name.upperAscii() == 'ANN'",
];

#[test]
fn checks_follow_cel_semantics() {
    let scope = build_scope();
    let bindings = Bindings {
        response: &encode_full_item(&scope),
        request: &encode_item(&scope, json!({ "small": -3 })),
        row_index: 0,
        variables: &[Value::Int(4.into())],
    };
    for source in COMPILED_CHECKS.into_iter().chain(INTERPRETED_CHECKS) {
        for (source, expected) in [(source.into(), true), (format!("!({source})"), false)] {
            let program = Program::compile_check(&source, &scope).expect(&source);
            assert_eq!(program.test(&scope, &bindings).expect(&source), expected, "{source}");
        }
    }
    for source in COMPILED_CHECKS {
        let node = Program::compile_check(source, &scope).unwrap().compiled.expect(source);
        assert_eq!(node.test(&scope, &bindings), Some(true), "{source}");
    }
}

#[test]
fn compiled_checks_agree_with_interpreter_on_mutated_messages() {
    let scope = build_scope();
    let parts = COMPILED_CHECKS.iter().flat_map(|source| source.split(" && "));
    let programs = Vec::from_iter(parts.map(|it| Program::compile_check(it, &scope).unwrap()));
    let full = encode_full_item(&scope);
    // Concatenation overrides scalars, merges messages and switches the oneof.
    let suffix = json!({ "right": "r", "parent": { "done": true }, "small": 0, "score": "NaN" });
    let merged = [full.clone(), encode_item(&scope, suffix)].concat();
    let mut random = fastrand::Rng::with_seed(1);
    let mutated = (0..200).map(|_| {
        let mut response = full.clone();
        response[random.usize(..full.len())] = random.u8(..);
        response
    });
    let mut compared_count = 0;
    for response in mutated.chain([merged, Vec::new()]) {
        let variables = &[Value::Int(4.into())];
        let bindings = Bindings { response: &response, variables, ..Bindings::default() };
        for program in &programs {
            let actual = program.test(&scope, &bindings).ok();
            if let Ok(Value::Bool(expected)) = program.interpret(&scope, &bindings) {
                assert_eq!(actual, Some(*expected), "{} on {response:?}", program.source);
                compared_count += 1;
            }
        }
    }
    assert!(compared_count > 1000);
}

#[test]
fn missing_element_or_overflow_is_error() {
    let scope = build_scope();
    let bindings = Bindings { response: &encode_full_item(&scope), ..Bindings::default() };
    for source in [
        "response.counts['b'] == 0",
        "response.children[2].small == 0",
        "response.big + 1u == 0u",
        "int(response.big) == -1",
        "response.small / response.parent.parent.small == 0",
    ] {
        let program = Program::compile_check(source, &scope).unwrap();
        assert!(program.compiled.is_some() && program.test(&scope, &bindings).is_err(), "{source}");
    }
}

#[test]
fn invalid_check_error_names_cause() {
    let scope = build_scope();
    for (source, expected) in [
        ("response.smal == 1", "did you mean small?"),
        ("response.children.all(child, child.don)", "did you mean done?"),
        ("small == 1", "write response.FIELD"),
        ("response.children.small == 1", "[0].small"),
        ("response.raw == 'a'", "cannot compare bytes with string"),
        ("response.small == row.age", "cannot compare number with string"),
        ("response.small in ['a']", "cannot compare number with string"),
        ("response.state == 'REDY'", "did you mean READY?"),
        ("response.small", "not a boolean"),
        ("response.small + 1", "not a boolean"),
        ("response.small = 1", "column 16"),
        ("false && response.tags.lenght() == 1", "unknown function lenght"),
        ("response.small.startsWith('a')", "no matching overload"),
        ("response.display_name.matches('(')", "unclosed group"),
        ("row.name == ''", "users.csv has no column"),
        ("vars.ids == 1", "did you mean id?"),
        ("", "column"),
    ] {
        let error = Program::compile_check(source, &scope).err().expect(source);
        assert!(format!("{error:#}").contains(expected), "{source}: {error:#}");
    }
}
