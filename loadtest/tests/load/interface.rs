//! Pins the names that users depend on: flags, and the fields of reports and scenarios. They are
//! derived from Rust field names, so a rename would otherwise change them without a compile error.

use raincheck_loadtest::report::Report;
use serde_json::{Value, json};

use crate::support::TestDirectory;

const FLAGS: &str = "
    --config --dry-run -q,--quiet --debug -V,--version -h,--help --call --scenario --proto -i,--import-path
    --protoset -d,--data -D,--data-file -b,--binary -B,--binary-file --csv --expect-status --check
    --disable-template-data -m,--metadata -M,--metadata-file
    -H,--header --token-file --reflect-metadata --compression -e,--enable-compression
    --max-recv-message-size --max-send-message-size
    --stream-call-count --stream-call-duration --stream-interval -r,--rate -c,--concurrency --stages
    --concurrency-stages --arrivals -z,--duration -x,--max-duration -n,--total --warmup --skipFirst
    --async -t,--timeout --max-in-flight
    --find-capacity --max-rate --seed --cpus --retries --retry-on --retry-delay --ignore-pushback
    --load-schedule --load-start --load-step --load-end --load-step-duration --load-max-duration
    --concurrency-schedule
    --concurrency-start --concurrency-step --concurrency-end --concurrency-step-duration
    --concurrency-max-duration
    --connections --connect-timeout --authority --tls --cacert --cert --key --cname --skipTLS
    --insecure --allow-plaintext --json --html --junit --threshold --name -O,--format -o,--output --tags --interval --max-lag
    --trace-sample --count-errors --stream-dynamic-messages --disable-template-functions
    --duration-stop --lb-strategy --keepalive";

#[test]
fn flag_names_are_stable() {
    let help = TestDirectory::new().run("--help").stdout.replace(", --", ",--");
    let first_words = help.lines().filter_map(|line| line.split_whitespace().next());
    let flags: Vec<_> =
        first_words.filter(|word| word.starts_with('-') && word.contains("--")).collect();
    assert_eq!(flags, Vec::from_iter(FLAGS.split_whitespace()));
}

#[test]
fn flag_aliases_and_values_are_stable() {
    for flags in [
        "--rps 1 --warm-up 1s --max-duration 1s --import-paths . --skip-verify",
        "-x 1s --load-schedule const --concurrency-schedule step --compression gzip",
        "--load-schedule line --compression zstd",
    ] {
        let output = TestDirectory::new().run(&format!("--proto shapes.proto {flags} --help"));
        assert_eq!(output.code, 0, "{flags}: {}", output.stderr);
    }
}

#[test]
fn scenario_field_names_are_stable() {
    let directory = TestDirectory::new();
    directory.write("scenario.toml", "[[calls]]\nunknown = 1");
    let error = directory.run("--proto shapes.proto --scenario scenario.toml").stderr;
    let expected = "expected one of `call`, `name`, `weight`, `data`, `data-file`, `metadata`, \
                    `stream-call-count`, `stream-interval`, `stream-call-duration`, \
                    `binary-file`, `csv`, `expect-status`, `check`, `capture`, `steps`\n";
    assert!(error.ends_with(expected), "{error}");
}

fn merge_objects(mut first: Value, second: &Value) -> Value {
    first.as_object_mut().unwrap().extend(second.as_object().unwrap().clone());
    first
}

#[test]
fn report_field_names_are_stable() {
    let distribution = json!({
        "count": 0, "mean": null, "min": null, "p50": null, "p75": null, "p90": null, "p95": null,
        "p99": null, "p99.9": null, "p99.99": null, "max": null, "histogram": "",
    });
    let calls = json!({ "planned": 6, "ok": 3, "failed": 2, "unsent": 1 });
    let stats = json!({
        "calls": calls, "goodput_per_s": 1.0, "statuses": {}, "refused": {}, "errors": {},
        "expected_statuses": { "NOT_FOUND": 1 },
        "checks": [{ "check": "true", "passed": 2, "failed": 1 }],
        "attempts": { "sent": 4, "retries": 3, "resent": 2, "refused": 1 },
        "latency_ms": distribution, "ok_latency_ms": distribution,
        "failed_latency_ms": distribution, "service_time_ms": distribution,
        "stream": {
            "messages_sent": 1, "messages_received": 2, "sent_per_s": 1.0, "received_per_s": 2.0,
            "first_message_ms": distribution, "message_gap_ms": distribution,
        },
    });
    let generator = json!({
        "send_lag_ms": distribution, "longest_stall_s": 1.0, "warmup_overhang_s": 2.0, "threads": 1,
        "cpu_s": 3.0, "busy_share": 0.5, "lost_connections": 2, "held_back_s": {},
        "request_error": "error",
        "unsent": {
            "generator": 1, "in_flight_cap": 2, "stream_limit": 3, "connecting": 4, "interrupt": 5,
            "request": 6, "concurrency": 7,
        },
    });
    let interval = json!({
        "start_s": 0.0, "refused": 1, "failed_checks": 1, "ended_ok": 2, "latency_ms": distribution,
    });
    let probe = json!({
        "rate_per_s": 2.0, "goodput_per_s": 1.0, "p99_ms": 3.0, "calls": calls, "passed": false,
        "too_low": true, "valid": true, "ok_p99_ms": 4.0, "repeats": 1,
    });
    let report = json!({
        "format": 1, "name": "name", "target": "target", "load": "load", "open_loop": true,
        "seed": 1, "connections": 2, "started_unix_ms": 3, "interrupted": false, "invalid": [],
        "tags": { "a": "b" },
        "notes": [], "offered_per_s": 1.0, "load_s": 2.0, "duration_s": 3.0, "streaming_s": 4.0,
        "peak_sent_in_10ms": 5, "generator": generator, "methods": { "a/b": stats },
        "unresponsive_from_s": 1.0,
        "thresholds": [{ "threshold": "p99<1s", "actual": "2 s", "passed": false }],
        "timeline": { "interval_ms": 100, "intervals": [merge_objects(interval, &calls)] },
        "slowest_traced": [{ "trace_id": "1", "method": "a/b", "status": "OK", "latency_ms": 1.0 }],
        "capacity": { "rate_per_s": 1.0, "probes": [probe] },
    });
    let expected = merge_objects(report, &stats);
    let parsed: Report = serde_json::from_str(&expected.to_string()).unwrap();
    assert_eq!(serde_json::to_value(parsed).unwrap(), expected);
}
