//! The search for the highest rate that meets the thresholds.

use std::{
    io::{BufRead, BufReader},
    sync::{Arc, atomic::Ordering},
    time::Duration,
};

use rustix::process::Signal;
use tokio::time::sleep;

use crate::support::{
    TestDirectory,
    mock::{self, Call, Limits},
    wait_until,
};

const UNARY: &str = "--call test.Shapes/Unary";

#[test]
fn search_stops_below_failing_rate() {
    // The probes at 100 and 200 calls per second consume all the successful responses.
    let (server, _) = mock::start(Limits::default(), async |call: Call| match call.index {
        0..30 => call.respond_ok(),
        _ => call.respond_with_headers(200, &[("grpc-status", "14")]),
    });
    let flags =
        format!("{UNARY} --find-capacity --threshold errors<=0 -z 100ms --html report.html");
    let directory = TestDirectory::new();
    let capacity = directory.run_load(&server, &flags, 0).capacity.unwrap();
    assert_eq!(capacity.rate_per_s, Some(200.0));
    let curve: Vec<_> =
        capacity.probes.iter().map(|probe| (probe.rate_per_s as u32, probe.passed)).collect();
    assert_eq!(curve[..3], [(100, true), (200, true), (206, false)]);
    assert!(directory.read("report.html").contains("Goodput by offered rate"));
    assert_eq!(
        directory.run_load(&server, &format!("{flags} -r 4"), 1).capacity.unwrap().rate_per_s,
        None
    );
}

#[test]
fn search_rejects_rate_with_growing_queue() {
    let handler_lock = Arc::new(tokio::sync::Mutex::new(()));
    let (server, _) = mock::start(Limits::default(), move |call: Call| {
        let handler_lock = handler_lock.clone();
        async move {
            let _guard = handler_lock.lock().await;
            sleep(Duration::from_millis(50)).await;
            call.respond_ok();
        }
    });
    let flags =
        format!("{UNARY} --find-capacity --threshold errors<=0 -z 500ms -r 60 --max-rate 60");
    let directory = TestDirectory::new();
    directory.run(&TestDirectory::build_arguments(&server, &flags));
    let overload = directory.read_report().capacity.unwrap().probes.pop().unwrap();
    assert_eq!((overload.rate_per_s, overload.calls.ok, overload.passed), (60.0, 30, false));
}

#[test]
fn search_continues_upward_when_only_goodput_fails() {
    // The probes at 5, 10 and 20 calls per second make 14 calls, and later calls fail.
    let start = || {
        mock::start(Limits::default(), async |call: Call| match call.index {
            0..14 => call.respond_ok(),
            _ => call.respond_with_headers(200, &[("grpc-status", "14")]),
        })
    };
    let flags =
        format!("{UNARY} --find-capacity -z 400ms -r 5 --max-rate 21 --threshold errors<=0");
    let found = TestDirectory::new()
        .run_load(&start().0, &format!("{flags},goodput>5.5"), 0)
        .capacity
        .unwrap();
    assert_eq!(found.rate_per_s, Some(20.0));
    assert!(found.probes[0].too_low);

    let report = TestDirectory::new().run_load(&start().0, &format!("{flags},goodput>50"), 1);
    assert_eq!((report.capacity.unwrap().rate_per_s, report.total.calls.ok), (None, 8));
}

#[test]
fn server_outage_invalidates_search() {
    let directory = TestDirectory::new();
    let (server, calls) = mock::start(Limits::default(), async |call: Call| call.respond_ok());
    let flags = format!("{UNARY} --find-capacity --threshold errors<=0 -z 500ms");
    let (proxy, line) = directory.build_proxied_arguments(&server, &flags);
    let process = directory.spawn(&line);
    wait_until(|| calls.load(Ordering::SeqCst) > 0);
    drop(proxy);
    let output = process.wait_for_exit();
    assert!(
        output.code == 3 && output.stdout.contains("The search ended early"),
        "{}",
        output.stdout
    );
}

#[test]
fn signal_between_probes_ends_search() {
    let directory = TestDirectory::new();
    let (server, calls) = mock::start(Limits::default(), async |call: Call| {
        call.respond_with_headers(200, &[("grpc-status", "14")])
    });
    let flags = format!("{UNARY} --find-capacity --threshold errors<=0 -z 12s -r 1");
    let mut process = directory.spawn(&TestDirectory::build_arguments(&server, &flags));
    let mut lines = BufReader::new(process.0.stderr.take().unwrap()).lines();
    lines.find(|line| line.as_ref().unwrap().starts_with("offered")).unwrap().unwrap();
    process.send_signal(Signal::TERM);
    assert_eq!(process.wait_for_exit().code, 130);
    assert_eq!(directory.read_report().capacity.unwrap().probes.len(), 1);
    assert_eq!(calls.load(Ordering::SeqCst), 12);
}

#[test]
fn search_rejects_interval_wider_than_fifth_of_probe() {
    let (server, _) = mock::start(Limits::default(), async |call: Call| call.respond_ok());
    let flags = format!("{UNARY} --find-capacity --threshold errors<=0 -z 1s --interval 500ms");
    let output = TestDirectory::new().run(&TestDirectory::build_arguments(&server, &flags));
    assert!(output.code == 2 && output.stderr.contains("narrow --interval"), "{}", output.stderr);
}

#[test]
fn search_repeats_probe_that_lag_affected() {
    // The first limit makes the probe invalid. The second leaves it valid, but over its threshold.
    for max_lag in ["250ms", "1h"] {
        let directory = TestDirectory::new();
        let (server, calls) = mock::start(Limits::default(), async |call: Call| call.respond_ok());
        let flags = format!("{UNARY} --find-capacity --threshold p99<500ms -z 2s --max-rate 100");
        let line = TestDirectory::build_arguments(&server, &flags).replace("1h", max_lag);
        let process = directory.spawn(&line);
        wait_until(|| calls.load(Ordering::SeqCst) > 50);
        process.send_signal(Signal::STOP);
        std::thread::sleep(Duration::from_millis(700));
        process.send_signal(Signal::CONT);
        let output = process.wait_for_exit();
        assert!(output.stderr.contains("the generator lagged; repeating"), "{}", output.stderr);
        let capacity = directory.read_report().capacity.unwrap();
        assert_eq!((output.code, capacity.rate_per_s), (0, Some(100.0)), "{}", output.stdout);
        assert!(capacity.probes.len() == 1 && capacity.probes[0].repeats > 0);
    }
}
