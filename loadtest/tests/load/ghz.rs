//! Command lines, data and templates that were written for ghz.

use std::{
    fs::File,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::SeqCst},
    },
    time::{Duration, UNIX_EPOCH},
};

use crate::support::{
    TestDirectory, get_call_counts,
    mock::{self, Call, Limits},
    shapes::{Reflection, Shapes},
};

const UNARY: &str = "--call test.Shapes.Unary";

#[test]
fn ghz_flags_run() {
    let directory = TestDirectory::new();
    let (server, _) = Shapes::start(Reflection::None);
    for (flags, is_open_loop) in [
        ("--rps=0 -c 4 --disable-template-functions", false),
        ("-r 0 -z 0 -x0s --stream-call-count=0 --insecure=true --async=false", false),
        ("--insecure --skipTLS --no-count-errors --stream-dynamic-messages=true", false),
        ("--cpus 4 --connections 1 --duration-stop=ignore --keepalive 1s --lb-strategy a", false),
        ("--concurrency-schedule=line --concurrency-start=2 --concurrency-max-duration=9s", false),
        ("--concurrency-schedule=step --concurrency-start=1 --concurrency-step-duration=1s", false),
        ("--rps 500 -c 2 --async", true),
        ("-c 9 --load-schedule=step --load-start=500 --load-step=1 --load-step-duration=1s", true),
        ("--load-schedule=line --load-start=500 --load-step=-2 --load-max-duration=9s", true),
        ("--rps 500 --concurrency-schedule=line --concurrency-start=2 --concurrency-end=9", true),
    ] {
        let report = directory.run_load(&server, &format!("{UNARY} -d {{}} -n 5 {flags}"), 0);
        assert_eq!(get_call_counts(&report), [5, 5, 0, 0], "{flags}");
        assert_eq!(report.open_loop, is_open_loop, "{flags}");
    }
    assert!(directory.run("-v").stdout.starts_with("raincheck-load "));
    let line = TestDirectory::build_arguments(&server, &format!("{UNARY} --insecure=false"));
    assert!(directory.run(&line).stderr.contains("TLS"));
}

#[test]
fn concurrency_limits_rate_unless_async() {
    let in_flight = Arc::new([AtomicU64::new(0), AtomicU64::new(0)]);
    let counters = in_flight.clone();
    let (server, _) = mock::start(Limits::default(), move |call: Call| {
        let counters = counters.clone();
        async move {
            let [current, peak] = &*counters;
            peak.fetch_max(current.fetch_add(1, SeqCst) + 1, SeqCst);
            tokio::time::sleep(Duration::from_millis(100)).await;
            current.fetch_sub(1, SeqCst);
            call.respond_ok();
        }
    });
    let directory = TestDirectory::new();
    let flags = format!("{UNARY} --rps 1000 --arrivals burst:6 -c 2 -n 6");
    let report = directory.run_load(&server, &flags, 0);
    assert_eq!((report.total.calls.ok, in_flight[1].load(SeqCst)), (6, 2));
    assert!(report.total.latency_ms.millis(1.0).unwrap() >= 299.0);
    assert!(report.notes.concat().contains("--concurrency blocked calls"));
    directory.run_load(&server, &format!("{flags} --async"), 0);
    assert!(in_flight[1].load(SeqCst) > 2);
}

#[test]
fn timeout_starts_at_send_for_call_blocked_by_concurrency() {
    let (server, shapes) = Shapes::start(Reflection::None);
    let flags = format!(r#"{UNARY} -d {{"delayMillis":200}} --rps 1000 -c 1 -n 12 -t 1s"#);
    let report = TestDirectory::new().run_load(&server, &flags, 0);
    assert!(report.total.calls.failed == 0 && report.total.calls.unsent > 0);
    assert!(report.total.ok_latency_ms.millis(1.0).unwrap() > 1000.0);
    let headers = shapes.headers.lock();
    let timeout = headers.last().unwrap()["grpc-timeout"].as_bytes();
    assert_eq!(raincheck_wire::timeout::parse(timeout).unwrap(), Duration::from_secs(1));
}

#[test]
fn zero_total_and_connections_are_unset() {
    let directory = TestDirectory::new();
    let (server, _) = Shapes::start(Reflection::None);
    directory.write("ghz.json", r#"{"total": 0, "connections": 0}"#);
    for flags in ["-n 0 --connections=0", "--config ghz.json"] {
        let report =
            directory.run_load(&server, &format!("{UNARY} -d {{}} -r 100 -z 30ms {flags}"), 0);
        assert_eq!(get_call_counts(&report), [3, 3, 0, 0], "{flags}");
    }
}

#[test]
fn skipped_calls_are_sent_but_not_measured() {
    let directory = TestDirectory::new();
    let (server, shapes) = Shapes::start(Reflection::None);
    let data = r#"-d [{"code":5},{"code":5},{},{},{}] -n 5 --skipFirst 2"#;
    for load in ["-c 2 --cpus 2", "--rps 100"] {
        let report = directory.run_load(&server, &format!("{UNARY} {data} {load}"), 0);
        assert_eq!(get_call_counts(&report), [3, 3, 0, 0]);
        assert_eq!(shapes.take_texts().len(), 5);
        assert!(!report.open_loop || report.offered_per_s.round() == 100.0);
    }
}

#[test]
fn binary_data_is_one_message_or_length_prefixed() {
    let directory = TestDirectory::new();
    let (server, shapes) = Shapes::start(Reflection::None);
    directory.write("one.bin", b"\x0a\x03bob");
    directory.write("many.bin", b"\x03\x0a\x01a\x00\x04\x0a\x02{{");
    directory.write("truncated.bin", b"\x03\x0a\x01a\x03\x0a");
    directory.write("mix.toml", "[[calls]]\ncall = 'test.Shapes/Unary'\nbinary-file = 'one.bin'");
    for (flags, expected) in [
        ("--call test.Shapes/Unary -B one.bin -n 2", &["bob", "bob"][..]),
        ("--call test.Shapes/Unary -b -n 4", &["", "a", "a", "{{"]),
        ("--call test.Shapes/Upload -B many.bin -n 1 -e", &["", "a", "{{"]),
        ("--scenario mix.toml -n 1", &["bob"]),
        ("--call test.Shapes/Unary -B truncated.bin", &[]),
    ] {
        let mut command = directory.build_command(&TestDirectory::build_arguments(&server, flags));
        let output =
            command.stdin(File::open(directory.path("many.bin")).unwrap()).output().unwrap();
        assert_eq!(output.status.code(), Some(if expected.is_empty() { 2 } else { 0 }), "{flags}");
        assert_eq!(shapes.take_texts(), expected, "{flags}");
    }
}

#[test]
fn template_variables_describe_call() {
    let directory = TestDirectory::new();
    let (server, shapes) = Shapes::start(Reflection::None);
    let names = "WorkerID FullyQualifiedName MethodName ServiceName InputName OutputName \
        IsClientStreaming IsServerStreaming UUID Timestamp TimestampUnix TimestampUnixMilli \
        TimestampUnixNano";
    let template = String::from_iter(names.split(' ').map(|name| format!("{{{{.{name}}}}} ")));
    let flags = format!(
        r#"--call test.Shapes/Upload -n 2 -c 2 -d '{{"text":"{template}"}}' -H id:{{{{.UUID}}}}"#
    );
    let before = UNIX_EPOCH.elapsed().unwrap().as_nanos();
    directory.run_load(&server, &flags, 0);
    let after = UNIX_EPOCH.elapsed().unwrap().as_nanos();
    for (index, text) in shapes.take_texts().iter().enumerate() {
        let values: Vec<_> = text.split(' ').collect();
        let expected = "test.Shapes.Upload Upload Shapes TestMessage TestMessage true false";
        assert_eq!(values[..8].join(" "), format!("g{index}c0 {expected}"));
        assert!(shapes.headers.lock().iter().any(|headers| headers["id"] == values[8]));
        let time = humantime::parse_rfc3339(values[9]).unwrap().duration_since(UNIX_EPOCH).unwrap();
        let seconds = time.as_secs().to_string();
        let times = [seconds.as_str(), values[10], values[11], values[12]];
        for (time, unit) in times.iter().zip([1_000_000_000, 1_000_000_000, 1_000_000, 1]) {
            assert!((before / unit..=after / unit).contains(&time.parse().unwrap()), "{text}");
        }
    }
}

#[test]
fn format_output_and_debug_write_files() {
    let directory = TestDirectory::new();
    let (server, _) = Shapes::start(Reflection::None);
    let run = |flags: &str| {
        directory
            .run(&format!("{} --proto shapes.proto {UNARY} -d {{}} -n 1 {flags}", server.address))
    };
    assert!(run("-O json").stdout.starts_with('{'));
    run("-O html -o page --debug log");
    assert!(directory.read("page").starts_with("<!DOCTYPE"));
    assert!(directory.read("log").contains("connected"));
    run(r#"-o summary --tags {"env":"ci"}"#);
    assert!(directory.read("summary").contains("env=ci"));
    assert_eq!(run("-O csv").code, 2);
}
