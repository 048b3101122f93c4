//! Pins the JSON names that serde derives from Rust field and variant names.

use std::time::Instant;

use serde_json::{Value, json};
use tonic::Code;

use super::status;
use crate::{
    admission::{AdmissionDecision, AdmissionRequest, ConnectionLoad},
    control::{ServerSnapshot, ServerState},
    telemetry::CallOutcome,
    types::{Caller, Priority},
};

/// Returns the keys of a JSON object, sorted and separated by spaces.
fn list_keys(object: &Value) -> String {
    let mut keys: Vec<_> = object.as_object().unwrap().keys().cloned().collect();
    keys.sort();
    keys.join(" ")
}

/// Admits one call and records its outcome, so that the lists in the status are not empty.
fn record_call(state: &ServerState) {
    let now = Instant::now();
    let request = AdmissionRequest {
        path: "/a.B/C",
        caller: &Caller::new("ann"),
        address: &Caller::new("local"),
        timeout: None,
        is_retry: false,
        is_invalid: false,
        is_short: false,
    };
    let queue = state.handler_pool().queue_snapshot();
    let batch = state.admission().admit_batch(
        [request].into_iter(),
        &mut ConnectionLoad::default(),
        &queue,
        now,
    );
    let [AdmissionDecision::Admit(permit)] = &batch.decisions[..] else {
        panic!("expected the call to be admitted")
    };
    let outcome = CallOutcome {
        method: permit.method,
        code: Code::Ok,
        refusal: None,
        is_retry: false,
        is_long_lived: false,
        is_plain_http: false,
        is_inline: false,
        phases: None,
    };
    state
        .metrics()
        .add_thread()
        .record_outcomes(&[outcome], now, |_| (permit.method, "a.B/C".into()));
}

#[test]
fn status_json_keeps_field_names() {
    let state = ServerState::new();
    record_call(&state);
    let status = status::format_status(&ServerSnapshot::capture(&state));
    for (pointer, expected_keys) in [
        ("/now", "buffered_bytes connections handler_threads in_flight long_lived queued"),
        (
            "/phases",
            "held oldest_hold_seconds oldest_queued_seconds outlived queued running waiting",
        ),
        ("/pool", "blocked_per_cpu blocked_seconds cores cpu_seconds max_threads target threads"),
        ("/methods/0", "calls_per_second failed_per_second name refused_per_second seconds"),
        ("/callers/0", "calls_per_second delayed in_flight level name refused_per_second share"),
        (
            "/history/0",
            "failed max_seconds mean_seconds ok peak_in_flight peak_queued refused second",
        ),
    ] {
        assert_eq!(list_keys(status.pointer(pointer).unwrap()), expected_keys, "{pointer}");
    }
    assert_eq!(status.pointer("/settings/default_timeout"), Some(&Value::Null));
}

#[test]
fn status_json_keeps_priority_names() {
    assert_eq!(
        json!([Priority::High, Priority::Medium, Priority::Low]),
        json!(["light", "medium", "heavy"])
    );
}
