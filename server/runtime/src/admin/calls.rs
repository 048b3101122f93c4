//! `/calls`: the oldest calls in flight, with their open holds.

use std::time::Instant;

use serde_json::{Value, json};

use crate::control::{ListedCall, OldestCalls};

pub(super) fn format_calls(calls: &OldestCalls) -> Value {
    let format_list = |list: &[ListedCall]| -> Vec<_> {
        list.iter().map(|call| format_call(call, calls.captured_at)).collect()
    };
    json!({
        "calls": format_list(&calls.regular),
        "call_count": calls.regular_count,
        "long_lived": format_list(&calls.long_lived),
        "long_lived_count": calls.long_lived_count,
    })
}

fn format_call(call: &ListedCall, now: Instant) -> Value {
    let seconds_since = |start| now.saturating_duration_since(start).as_secs_f64();
    let holds = call.snapshot.holds.iter().map(|(name, location, created_at)| {
        let source = format!("{}:{}", location.file(), location.line());
        json!({ "name": name, "source": source, "age_seconds": seconds_since(*created_at) })
    });
    json!({
        "method": &*call.method,
        "caller": call.caller.name(),
        "phase": call.snapshot.phase,
        "age_seconds": seconds_since(call.arrival),
        "caller_has_left": call.snapshot.is_cancelled,
        "trace_id": call.trace_id.map(|id| id.to_string()),
        "holds": holds.collect::<Vec<_>>(),
        "hold_count": call.snapshot.hold_count,
    })
}
