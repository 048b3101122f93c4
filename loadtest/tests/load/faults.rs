//! Servers that refuse calls, violate the protocol, send GOAWAY or become unavailable.

use std::{
    collections::HashMap,
    sync::{Arc, atomic::Ordering},
    time::Duration,
};

use parking_lot::Mutex;
use raincheck_wire::refusal::HopId;
use rustix::process::Signal;

use crate::support::{
    TestDirectory, UnixSocketProxy, get_call_counts,
    mock::{self, Call, EMPTY_MESSAGE, Limits},
    wait_until,
};

const UNARY: &str = "--call test.Shapes/Unary";

/// Responds with `headers`, and with the proof that a refusal among them is for `hop_id`.
fn send_refusal(mut call: Call, hop_id: HopId, headers: &[(&str, &str)]) {
    let response = headers
        .iter()
        .fold(http::Response::builder(), |response, (name, value)| response.header(*name, *value));
    let mut response = response.body(()).unwrap();
    hop_id.add_proof(response.headers_mut());
    let _ = call.responder.send_response(response, true);
}

fn read_hop_id(call: &Call) -> HopId {
    let user_agent = call.request.headers().get_all("user-agent").iter().next_back().unwrap();
    HopId::from_user_agent(user_agent.as_bytes()).unwrap()
}

#[test]
fn only_verified_refusals_count_as_unexecuted() {
    const REFUSAL: &[(&str, &str)] = &[("grpc-status", "14"), ("raincheck-refused", "busy")];
    for metadata in ["", r#"--metadata {"user-agent":"app/1"}"#] {
        let attempt_counts = Arc::new(Mutex::new(Vec::new()));
        let recorded_attempt_counts = attempt_counts.clone();
        let (server, _) = mock::start(Limits::default(), move |mut call: Call| {
            let read_count = |name| {
                let value = call.request.headers().get(name);
                value.map_or(0, |value| value.to_str().unwrap().parse::<u32>().unwrap())
            };
            let names = ["grpc-previous-rpc-attempts", "raincheck-unexecuted-attempts"];
            recorded_attempt_counts.lock().push(names.map(read_count));
            let hop_id = read_hop_id(&call);
            match call.index {
                0 | 1 => call.responder.send_reset(h2::Reason::REFUSED_STREAM),
                2 => send_refusal(call, hop_id, REFUSAL),
                3 => send_refusal(call, HopId::random(), REFUSAL),
                _ => call.respond_with_headers(200, REFUSAL),
            }
            async {}
        });
        let flags = format!("{UNARY} -n 1 --retries 4 {metadata}");
        let total = TestDirectory::new().run_load(&server, &flags, 1).total;
        assert_eq!(*attempt_counts.lock(), [[0, 0], [0, 0], [0, 1], [0, 2], [1, 2], [2, 2]]);
        assert_eq!([total.attempts.refused, total.refused.total()], [1, 0]);
    }
}

#[test]
fn only_complete_response_counts_as_ok() {
    let (server, _) = mock::start(Limits::default(), async |mut call: Call| match call.index {
        0 => call.respond_ok(),
        1 => call.respond(&[], true),
        2 => call.respond(&EMPTY_MESSAGE.repeat(2), true),
        3 => call.respond(&[0, 0, 0, 0, 9, 1], true),
        4 => call.respond(EMPTY_MESSAGE, false),
        5 => call.respond_with_headers(503, &[]),
        6 => call.respond_with_headers(200, &[("grpc-status", "0")]),
        _ => call.responder.send_reset(h2::Reason::CANCEL),
    });
    let statuses =
        TestDirectory::new().run_load(&server, &format!("{UNARY} -n 8 -c 1"), 0).total.statuses;
    let expected =
        [("CANCELLED", 1), ("INTERNAL", 4), ("OK", 1), ("UNAVAILABLE", 1), ("UNKNOWN", 1)];
    assert_eq!(statuses, expected.map(|(name, calls)| (name.to_owned(), calls)).into());
}

#[test]
fn refusal_retries_follow_flags_and_pushback() {
    for (pushback, flags, ok, attempts, at_least_ms) in [
        ("100", "", 0, 5, 0.0),
        ("100", "--retries 1", 0, 10, 100.0),
        ("100", "--retries 5", 5, 15, 200.0),
        ("100", "--retries 5 --retry-on ABORTED", 0, 5, 0.0),
        ("-1", "--retries 5", 0, 5, 0.0),
        ("-1", "--retries 5 --ignore-pushback", 5, 15, 0.0),
        ("999999", "--retries 5", 0, 5, 0.0),
    ] {
        let (server, calls) = mock::start(Limits::default(), move |call: Call| async move {
            if call
                .request
                .headers()
                .get("raincheck-unexecuted-attempts")
                .is_some_and(|count| count == "2")
            {
                return call.respond_ok();
            }
            let hop_id = read_hop_id(&call);
            send_refusal(
                call,
                hop_id,
                &[
                    ("grpc-status", "14"),
                    ("raincheck-refused", "busy"),
                    ("grpc-retry-pushback-ms", pushback),
                ],
            );
        });
        let total = TestDirectory::new()
            .run_load(&server, &format!("{UNARY} -n 5 {flags}"), i32::from(ok == 0))
            .total;
        assert_eq!(
            [total.calls.ok, total.refused.0.get("busy").copied().unwrap_or(0)],
            [ok, 5 - ok],
            "{flags}"
        );
        assert_eq!([total.attempts.sent, calls.load(Ordering::SeqCst)], [attempts; 2], "{flags}");
        assert_eq!(total.attempts.refused, attempts - ok);
        assert!(total.latency_ms.millis(0.01).unwrap() >= at_least_ms);
    }
}

#[test]
fn retried_timeout_gets_new_deadline() {
    let (server, _) = mock::start(Limits::default(), mock::hang);
    let flags = format!("{UNARY} -n 2 -t 200ms --retries 2 --retry-on deadline_exceeded");
    let total = TestDirectory::new().run_load(&server, &flags, 1).total;
    assert!(total.attempts.retries > 0 && total.latency_ms.millis(0.01).unwrap() >= 600.0);
}

#[test]
fn distinct_error_texts_are_limited() {
    let (server, _) = mock::start(Limits::default(), async |call: Call| {
        let text = format!("{} {}", call.index, "x".repeat(1000));
        let hop_id = read_hop_id(&call);
        send_refusal(
            call,
            hop_id,
            &[("grpc-status", "13"), ("grpc-message", &text), ("raincheck-refused", &text)],
        );
    });
    let total = TestDirectory::new().run_load(&server, &format!("{UNARY} -n 500"), 1).total;
    for texts in [&total.errors["INTERNAL"], &total.refused] {
        assert_eq!((texts.0.len(), texts.total()), (11, 500));
        assert!(texts.0.keys().all(|text| text.len() < 400));
    }
}

#[test]
fn goaway_replaces_connection_without_failures() {
    let (server, _) = mock::start(Limits { streams: None, calls: Some(40) }, async |call: Call| {
        call.respond_ok()
    });
    let report = TestDirectory::new().run_load(&server, &format!("{UNARY} -n 200 -c 5"), 0);
    assert_eq!(get_call_counts(&report), [200, 200, 0, 0]);
    assert!(report.measurements.generator.lost_connections >= 3);
}

#[test]
fn calls_fail_during_outage() {
    for load in ["-r 100", "-c 2"] {
        let directory = TestDirectory::new();
        let (server, calls) = mock::start(Limits::default(), async |call: Call| call.respond_ok());
        let (proxy, line) =
            directory.build_proxied_arguments(&server, &format!("{UNARY} {load} -z 2s"));
        let process = directory.spawn(&line);
        wait_until(|| calls.load(Ordering::SeqCst) > 0);
        drop(proxy);
        assert_eq!(process.wait_for_exit().code, 1);
        let total = directory.read_report().total;
        assert!(total.errors["UNAVAILABLE"].0.keys().any(|text| text.contains("cannot connect")));
        assert!(total.calls.failed <= 200, "a closed loop must not spin");
    }
}

#[test]
fn unprocessed_stream_gets_one_transparent_retry() {
    for (refusals, expected) in [(1, [1, 1, 0, 0]), (9, [1, 0, 1, 0])] {
        let (server, _) = mock::start(Limits::default(), move |mut call: Call| async move {
            let is_retry = call.request.headers().contains_key("grpc-previous-rpc-attempts");
            match call.index < refusals || is_retry {
                true => call.responder.send_reset(h2::Reason::REFUSED_STREAM),
                false => call.respond_ok(),
            }
        });
        let report =
            TestDirectory::new().run_load(&server, &format!("{UNARY} -n 1"), expected[2] as i32);
        let attempts = report.total.attempts;
        assert_eq!(get_call_counts(&report), expected);
        assert_eq!([attempts.sent, attempts.resent, attempts.retries], [2, 1, 0]);
    }
}

#[test]
fn shutting_down_refusal_is_retried_transparently() {
    const REFUSAL: &[(&str, &str)] =
        &[("grpc-status", "14"), ("raincheck-refused", "shutting-down")];
    let (server, _) = mock::start(Limits::default(), |call: Call| async move {
        let hop_id = read_hop_id(&call);
        if call.index == 0 { send_refusal(call, hop_id, REFUSAL) } else { call.respond_ok() }
    });
    let report = TestDirectory::new().run_load(&server, &format!("{UNARY} -n 1"), 0);
    let attempts = report.total.attempts;
    assert_eq!(get_call_counts(&report), [1, 1, 0, 0]);
    assert_eq!([attempts.sent, attempts.resent, attempts.refused], [2, 1, 1]);
}

#[test]
fn retry_waits_for_stream_capacity() {
    // The second call holds the only stream when the first is to be retried.
    let (server, _) = mock::start(Limits { streams: Some(1), calls: None }, async |call: Call| {
        if call.index == 0 {
            return call.respond_with_headers(200, &[("grpc-status", "14")]);
        }
        tokio::time::sleep(Duration::from_millis(300)).await;
        call.respond_ok();
    });
    let flags = format!("{UNARY} -n 2 -c 2 --retries 1 --retry-delay 50ms");
    assert_eq!(get_call_counts(&TestDirectory::new().run_load(&server, &flags, 0)), [2, 2, 0, 0]);
}

#[test]
fn retries_succeed_after_server_restart() {
    for load in ["-r 20 -n 10", "-c 2 -n 10"] {
        let directory = TestDirectory::new();
        let (server, calls) = mock::start(Limits::default(), mock::hang);
        let flags = format!("{UNARY} {load} -t 1m --retries 1000 --retry-delay 50ms");
        let (proxy, line) = directory.build_proxied_arguments(&server, &flags);
        let process = directory.spawn(&line);
        wait_until(|| calls.load(Ordering::SeqCst) > 0);
        drop(proxy);
        std::thread::sleep(Duration::from_millis(500));
        let (server, _) = mock::start(Limits::default(), async |call: Call| call.respond_ok());
        let _proxy = UnixSocketProxy::start(&directory.path("socket"), &server);
        assert_eq!(process.wait_for_exit().code, 0);
        assert_eq!(get_call_counts(&directory.read_report()), [10, 10, 0, 0], "{load}");
    }
}

#[test]
fn closed_loop_rebalances_connections_after_restart() {
    let directory = TestDirectory::new();
    let (server, calls) = mock::start(Limits::default(), mock::hang);
    let flags = format!("{UNARY} -c 8 --connections 4 -z 1m --retries 1000 --retry-delay 1ms");
    let (proxy, line) = directory.build_proxied_arguments(&server, &flags);
    let process = directory.spawn(&line);
    wait_until(|| calls.load(Ordering::SeqCst) == 8);
    drop(proxy);
    std::thread::sleep(Duration::from_millis(500));

    let connection_counts = Arc::new(Mutex::new(HashMap::<_, u64>::new()));
    let counted = connection_counts.clone();
    let (server, _) = mock::start(Limits::default(), move |call: Call| {
        *counted.lock().entry(call.connection).or_default() += 1;
        async { call.respond_ok() }
    });
    let _proxy = UnixSocketProxy::start(&directory.path("socket"), &server);
    wait_until(|| connection_counts.lock().values().filter(|calls| **calls > 100).count() == 4);
    process.send_signal(Signal::INT);
    process.wait_for_exit();
}
