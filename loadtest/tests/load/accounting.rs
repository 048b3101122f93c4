//! Every planned call is counted, and its latency is measured from its due time.

use std::{
    net::TcpListener,
    sync::{Arc, OnceLock, atomic::Ordering},
    time::Duration,
};

use raincheck_loadtest::report::BlockReason;
use rustix::process::Signal;
use tokio::time::{Instant, sleep, sleep_until};

use crate::support::{
    TestDirectory, get_call_counts,
    mock::{self, Call, Limits},
    shapes::{Reflection, Shapes},
    wait_until,
};

const UNARY: &str = "--call test.Shapes/Unary";

#[test]
fn each_load_model_sends_exactly_planned_calls() {
    let directory = TestDirectory::new();
    let (server, shapes) = Shapes::start(Reflection::None);
    for (flags, planned, sent) in [
        ("-n 101 -c 7", 101, 101),
        ("-n 101 -c 2 --cpus 3 --connections 4", 101, 101),
        ("-n 2000 -c 400 --connections 200", 2000, 2000),
        ("-r 500 -z 200ms --cpus 2", 100, 100),
        ("-r 500 -n 50 --arrivals poisson", 50, 50),
        ("-r 500 -z 200ms --arrivals burst:25 --warmup 100ms", 100, 150),
        ("--stages 0..400:100ms,0:50ms,1000:50ms", 70, 70),
        (
            "--load-schedule step --load-start 100 --load-step 200 --load-step-duration 100ms -z 200ms",
            40,
            40,
        ),
        ("--concurrency-stages 0:50ms,1..5:1h -n 20", 20, 20),
        ("--concurrency-stages 4:1ms,1:30s -n 200 --cpus 4", 200, 200),
    ] {
        let report = directory.run_load(
            &server,
            &format!(r#"{UNARY} -d {{"text":"{{{{counter}}}}"}} {flags}"#),
            0,
        );
        assert_eq!(get_call_counts(&report), [planned, planned, 0, 0], "{flags}");
        assert_eq!(report.measurements.generator.send_lag_ms.count(), planned, "{flags}");
        let mut texts = shapes.take_texts();
        texts.dedup();
        assert_eq!(texts.len(), sent, "{flags}");
    }
}

#[test]
fn latency_includes_server_stall_under_stream_limit() {
    let stall_end = Arc::new(OnceLock::new());
    let (server, _) = mock::start(Limits { streams: Some(1), calls: None }, move |call: Call| {
        let stall_end = *stall_end.get_or_init(|| Instant::now() + Duration::from_secs(1));
        async move {
            if Instant::now() < stall_end {
                sleep_until(stall_end).await;
            }
            call.respond_ok();
        }
    });
    let report = TestDirectory::new().run_load(&server, &format!("{UNARY} -r 200 -z 1s"), 0);
    assert_eq!(get_call_counts(&report), [200, 200, 0, 0]);
    // Half of the calls were due in the first half of the stall, but only one had been sent.
    let from_due = report.total.latency_ms.millis(0.5).unwrap();
    let from_send = report.total.service_time_ms.millis(0.5).unwrap();
    assert!(from_due >= 495.0 && from_send < from_due / 2.0, "{from_due} {from_send}");
    assert!(report.notes[0].contains("limit on streams"));
}

#[test]
fn in_flight_calls_finish_after_load_ends() {
    let (server, _) = mock::start(Limits::default(), async |call: Call| {
        sleep(Duration::from_millis(600)).await;
        call.respond_ok();
    });
    let report = TestDirectory::new().run_load(&server, &format!("{UNARY} -r 100 -z 100ms"), 0);
    assert_eq!(get_call_counts(&report), [10, 10, 0, 0]);
    assert!(report.total.goodput_per_s < 10.0 / 0.6);
}

#[test]
fn timeouts_count_in_percentiles_and_thresholds() {
    let (server, _) = mock::start(Limits::default(), async |call: Call| {
        assert!(call.request.headers().contains_key("grpc-timeout"));
        if call.index < 5 { mock::hang(call).await } else { call.respond_ok() }
    });
    let report = TestDirectory::new().run_load(
        &server,
        &format!("{UNARY} -n 100 -t 2s --threshold p99<1h,p90<1h"),
        1,
    );
    assert_eq!(get_call_counts(&report), [100, 95, 5, 0]);
    assert!(report.total.latency_ms.millis(0.99).unwrap() >= 2000.0);
    assert_eq!([report.thresholds[0].passed, report.thresholds[1].passed], [false, true]);
}

#[test]
fn in_flight_limit_invalidates_run() {
    let (server, calls) = mock::start(Limits::default(), mock::hang);
    let flags = format!("{UNARY} -r 1000 -z 50ms --arrivals burst:50 --max-in-flight 10 -t 1s");
    let report = TestDirectory::new().run_load(&server, &flags, 3);
    assert_eq!(get_call_counts(&report), [50, 0, 10, 40]);
    assert_eq!(calls.load(Ordering::SeqCst), 10);
    assert_eq!(report.measurements.generator.unsent[&BlockReason::InFlightCap], 40);
}

#[test]
fn lagging_generator_reports_unsent_calls() {
    let directory = TestDirectory::new();
    let (server, calls) = mock::start(Limits::default(), async |call: Call| call.respond_ok());
    let flags = format!("{UNARY} --proto shapes.proto --json report.json -r 100 -z 1m -t 300ms");
    let process = directory.spawn(&format!("{} {flags}", server.address));
    wait_until(|| calls.load(Ordering::SeqCst) > 0);
    process.send_signal(Signal::STOP);
    std::thread::sleep(Duration::from_millis(800));
    let before = calls.load(Ordering::SeqCst);
    process.send_signal(Signal::CONT);
    wait_until(|| calls.load(Ordering::SeqCst) > before + 100);
    process.send_signal(Signal::INT);

    let output = process.wait_for_exit();
    let report = directory.read_report();
    assert!(
        output.stdout.contains("INVALID RUN: The generator was the limit"),
        "{}",
        output.stdout
    );
    assert!(report.measurements.generator.unsent[&BlockReason::Generator] >= 25);
}

#[test]
fn send_lag_invalidates_run() {
    let directory = TestDirectory::new();
    let (server, calls) = mock::start(Limits::default(), async |call: Call| call.respond_ok());
    let flags = "--proto shapes.proto --json report.json -r 50 -z 4s -t 1m";
    let process = directory.spawn(&format!("{} {UNARY} {flags}", server.address));
    wait_until(|| calls.load(Ordering::SeqCst) > 0);
    process.send_signal(Signal::STOP);
    std::thread::sleep(Duration::from_millis(600));
    process.send_signal(Signal::CONT);

    let output = process.wait_for_exit();
    let report = directory.read_report();
    assert!(output.code == 3 && output.stdout.contains("1% of calls started"), "{}", output.stdout);
    assert_eq!(get_call_counts(&report), [200, 200, 0, 0]);
    assert!(report.measurements.generator.send_lag_ms.millis(1.0).unwrap() >= 300.0);
}

#[test]
fn generator_stall_is_not_attributed_to_stream_limit() {
    let limits = Limits { streams: Some(1), calls: None };
    let directory = TestDirectory::new();
    let (server, calls) = mock::start(limits, async |call: Call| call.respond_ok());
    let flags = "--proto shapes.proto --json report.json -r 100 -z 4s -t 1m --max-lag 900ms";
    let process = directory.spawn(&format!("{} {UNARY} {flags}", server.address));
    wait_until(|| calls.load(Ordering::SeqCst) > 0);
    process.send_signal(Signal::STOP);
    std::thread::sleep(Duration::from_millis(1500));
    process.send_signal(Signal::CONT);
    let output = process.wait_for_exit();
    assert!(
        output.code == 3 && output.stdout.contains("The generator was the limit"),
        "{}",
        output.stdout
    );
}

#[test]
fn warmup_overhang_invalidates_closed_loop() {
    // One slow call matters only if it occupies a large fraction of the callers.
    for (callers, code) in [(1, 3), (50, 0)] {
        let (server, _) = mock::start(Limits::default(), async |call: Call| {
            sleep(Duration::from_millis(if call.index == 0 { 9000 } else { 100 })).await;
            call.respond_ok();
        });
        let report = TestDirectory::new().run_load(
            &server,
            &format!("{UNARY} -c {callers} --warmup 2s -z 10s"),
            code,
        );
        assert!(
            report.invalid.iter().all(|cause| cause.contains("warm-up")),
            "{:?}",
            report.invalid
        );
    }
}

#[test]
fn subscription_without_messages_produces_warning() {
    let (server, _) = mock::start(Limits::default(), mock::hang);
    let flags = "--call test.Shapes/Download -n 3 --stream-call-duration 50ms";
    let notes = TestDirectory::new().run_load(&server, flags, 0).notes;
    assert!(notes.iter().any(|note| note.starts_with("3 calls to")), "{notes:?}");
}

#[test]
fn message_rates_include_failed_streams() {
    let (server, _) = Shapes::start(Reflection::None);
    let flags = r#"--call test.Shapes/Download -d {"count":1000000,"delayMillis":20} -n 1 -t 3s"#;
    let stream = TestDirectory::new().run_load(&server, flags, 1).total.stream.unwrap();
    assert!((1.0..100.0).contains(&stream.received_per_s), "{}", stream.received_per_s);
}

#[test]
fn message_rates_exclude_idle_time_of_failed_stream() {
    let (server, _) = mock::start(Limits::default(), async |call: Call| {
        sleep(Duration::from_secs(3)).await;
        call.respond_with_headers(200, &[("grpc-status", "14")]);
    });
    let measured =
        TestDirectory::new().run_load(&server, "--call test.Shapes/Download -n 1", 1).measurements;
    assert_eq!(measured.streaming_s, measured.load_s);
}

#[test]
fn closed_loop_latency_includes_stream_wait() {
    let (server, _) = mock::start(Limits { streams: Some(1), calls: None }, async |call: Call| {
        sleep(Duration::from_millis(20)).await;
        call.respond_ok();
    });
    let report = TestDirectory::new().run_load(&server, &format!("{UNARY} -c 10 -n 40"), 0);
    assert_eq!(get_call_counts(&report), [40, 40, 0, 0]);
    assert!(report.total.latency_ms.millis(0.5).unwrap() >= 199.0);
}

#[test]
fn closed_loop_counts_calls_that_expire_waiting() {
    let (server, _) = mock::start(Limits { streams: Some(1), calls: None }, mock::hang);
    let report = TestDirectory::new().run_load(&server, &format!("{UNARY} -c 3 -n 6 -t 100ms"), 1);
    // For the second three calls, a caller that became idle slightly later may still get the
    // stream.
    let [planned, ok, failed, unsent] = get_call_counts(&report);
    assert_eq!([planned, ok, failed + unsent], [6, 0, 6]);
    assert!(failed >= 1 && unsent >= 2, "{failed} failed and {unsent} unsent");
}

#[test]
fn encode_failure_invalidates_run() {
    let directory = TestDirectory::new();
    let (server, _) = Shapes::start(Reflection::None);
    // Values of 4,295,000,000 and above overflow `uint32`.
    for (flags, expected) in [
        ("Unary -n 4300 -d {\"count\":\"{{counter}}000000\"}", [4300, 4295, 0, 5]),
        (
            "Upload -n 1 --stream-call-count 4300 -d {\"count\":\"{{messageCounter}}000000\"}",
            [1, 0, 0, 1],
        ),
    ] {
        let report = directory.run_load(&server, &format!("--call test.Shapes/{flags}"), 3);
        assert_eq!(get_call_counts(&report), expected);
        assert!(report.invalid[0].contains("does not fit uint32"), "{:?}", report.invalid);
    }
}

#[test]
fn signal_while_connecting_exits_as_interrupted() {
    for (signal, flags) in [(Signal::INT, ""), (Signal::TERM, "--find-capacity --threshold p99<1s")]
    {
        let directory = TestDirectory::new();
        let unresponsive_listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let target = unresponsive_listener.local_addr().unwrap();
        let process = directory
            .spawn(&format!("{target} --proto shapes.proto {UNARY} --connect-timeout 90s {flags}"));
        let _connection = unresponsive_listener.accept().unwrap();
        process.send_signal(signal);
        assert_eq!(process.wait_for_exit().code, 130);
    }
}

#[test]
fn interrupted_run_writes_report() {
    for load in ["-r 200", "-c 3"] {
        let directory = TestDirectory::new();
        let (server, calls) = mock::start(Limits::default(), async |call: Call| {
            if call.index == 0 { mock::hang(call).await } else { call.respond_ok() }
        });
        let process = directory
            .spawn(&TestDirectory::build_arguments(&server, &format!("{UNARY} {load} -z 1m -t 0")));
        wait_until(|| calls.load(Ordering::SeqCst) > 20);
        process.send_signal(Signal::INT);

        let output = process.wait_for_exit();
        assert_eq!(output.code, 130);
        assert!(
            output.stderr.contains("in flight") && !output.stderr.contains('\x1b'),
            "{}",
            output.stderr
        );
        let report = directory.read_report();
        assert!(report.interrupted && report.total.calls.ok >= 20);
        assert_eq!(report.total.statuses["CANCELLED"], 1);
    }
}
