//! `/status.json`: the data of the status page, except for the list of calls.

use std::collections::BTreeMap;

use serde_json::{Value, json};

use crate::{
    control::{ConnectionSnapshot, Diagnosis, ServerSnapshot},
    types::{Caller, RefusalReason},
};

pub(super) fn format_status(snapshot: &ServerSnapshot) -> Value {
    let method_limits: BTreeMap<_, _> =
        snapshot.admission.method_limits.iter().map(|(name, limit)| (&**name, limit)).collect();
    let format_reason = |reason: RefusalReason| {
        let per_second = snapshot.compute_refusal_rate(reason);
        let description = describe_reason(reason);
        (reason.name(), json!({ "per_second": per_second, "description": description }))
    };
    json!({
        "serving": snapshot.is_serving,
        "diagnosis": Diagnosis::from_snapshot(snapshot).map(format_diagnosis),
        "uptime_seconds": snapshot.uptime.as_secs_f64(),
        "now": snapshot.stats,
        "phases": snapshot.in_flight_counts,
        "pool": snapshot.pool,
        "refusals": snapshot.refusals,
        "reasons": BTreeMap::from(RefusalReason::ALL.map(format_reason)),
        "methods": snapshot.methods,
        "method_limits": method_limits,
        "callers": snapshot.admission.top_callers,
        "caller_count": snapshot.admission.caller_count,
        "connections": snapshot.connections.iter().map(format_connection).collect::<Vec<_>>(),
        "settings": format_settings(snapshot),
        "history": snapshot.history,
    })
}

fn format_diagnosis(diagnosis: Diagnosis) -> Value {
    json!({
        "overloaded": diagnosis.reason.is_overload(),
        "symptom": diagnosis.symptom,
        "reason": diagnosis.reason.name(),
        "method": diagnosis.method,
        "caller": diagnosis.caller.map(Caller::name),
    })
}

fn describe_reason(reason: RefusalReason) -> &'static str {
    match reason {
        RefusalReason::QueueFull => "The queue for handler threads is full.",
        RefusalReason::QueueDelay => "Calls arrive faster than the handler threads can run them.",
        RefusalReason::SocketDelay => "Calls arrive faster than the I/O threads can read them.",
        RefusalReason::Backlog => "Calls arrive faster than their backend can complete them.",
        RefusalReason::InFlight => "The calls in flight have reached max_in_flight.",
        RefusalReason::LongLived => "The streams and long polls have reached max_long_lived.",
        RefusalReason::BufferedBytes => "Requests and responses have reached max_buffered_bytes.",
        RefusalReason::UnreadReplies => "A client is not reading its responses.",
        RefusalReason::Quota => "A caller is over its quota.",
        RefusalReason::ShuttingDown => "The server is shutting down.",
    }
}

fn format_connection(connection: &ConnectionSnapshot) -> Value {
    json!({
        "peer": connection.peer,
        "age_seconds": connection.age.as_secs_f64(),
        "calls": connection.call_count,
        "buffered_bytes": connection.buffered_bytes,
    })
}

fn format_settings(snapshot: &ServerSnapshot) -> Value {
    let limits = &snapshot.admission.limits;
    let settings = &snapshot.settings;
    let format_duration = |duration| humantime::format_duration(duration).to_string();
    json!({
        "io_threads": settings.io_threads,
        "queue": limits.queue,
        "max_in_flight": limits.max_in_flight,
        "max_long_lived": limits.max_long_lived,
        "max_connections": limits.max_connections,
        "max_buffered_bytes": limits.max_buffered_bytes,
        "default_timeout": limits.get_default_timeout().map(format_duration),
        "quotas": limits.quotas.iter().map(ToString::to_string).collect::<Vec<_>>(),
        "max_connection_age": settings.max_connection_age.map(format_duration),
        "keepalive_interval": settings.keepalive_interval.map(format_duration),
        "slow_call": format_duration(settings.slow_call),
        "tls": snapshot.has_tls,
        "authentication": settings.has_authentication,
        "tracing": settings.has_tracing,
    })
}
