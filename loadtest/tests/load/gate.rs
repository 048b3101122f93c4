//! What CI relies on: exit codes, regression limits and JUnit reports.

use std::sync::atomic::Ordering;

use quick_junit::{NonSuccessKind, TestCaseStatus};

use crate::support::{
    TestDirectory,
    mock::{self, Call, Limits},
    shapes::{Reflection, Shapes},
    wait_until,
};

const UNARY: &str = "--call test.Shapes/Unary";

/// Returns each test case as `NAME: OUTCOME`.
fn list_junit_cases(xml: &str) -> Vec<String> {
    let report = quick_junit::Report::deserialize_from_str(xml).unwrap();
    let cases = report.test_suites.iter().flat_map(|suite| &suite.test_cases);
    let format_case = |case: &quick_junit::TestCase| {
        let outcome = match case.status {
            TestCaseStatus::Success { .. } => "passed",
            TestCaseStatus::NonSuccess { kind: NonSuccessKind::Failure, .. } => "failed",
            _ => "error",
        };
        format!("{}: {outcome}", case.name.as_str())
    };
    cases.map(format_case).collect()
}

fn list_breaches(directory: &TestDirectory) -> Vec<String> {
    let results = directory.read_report().thresholds.into_iter();
    results.filter(|result| !result.passed).map(|result| result.threshold).collect()
}

#[test]
fn run_without_ok_call_exits_with_1() {
    let directory = TestDirectory::new();
    let (server, _) = Shapes::start(Reflection::None);
    directory.run_load(&server, &format!(r#"{UNARY} -d {{"code":5}} -n 3"#), 1);
    assert_eq!(list_breaches(&directory), ["some call succeeds"]);
    assert_eq!(directory.run("merge report.json").code, 1);
    directory.run_load(
        &server,
        &format!(r#"{UNARY} -d [{{}},{{"code":5}},{{"code":14}}] -n 3"#),
        0,
    );
}

#[test]
fn run_whose_server_exits_fails_also_when_merged() {
    for load in ["-r 100", "-c 4 --cpus 2"] {
        let directory = TestDirectory::new();
        let (server, calls) = mock::start(Limits::default(), async |call: Call| call.respond_ok());
        directory.run_load(&server, &format!("{UNARY} -n 1"), 0);
        directory.write("healthy.json", directory.read("report.json"));
        let (proxy, line) =
            directory.build_proxied_arguments(&server, &format!("{UNARY} -z 2s {load}"));
        let process = directory.spawn(&line);
        wait_until(|| calls.load(Ordering::SeqCst) > 20);
        drop(proxy);
        let output = process.wait_for_exit();
        assert!(output.code == 1 && output.stdout.contains("no response"), "{}", output.stdout);
        assert_eq!(directory.run("merge healthy.json report.json").code, 1);
    }
}

#[test]
fn run_whose_server_hangs_exits_with_1() {
    for load in ["-r 50 --timeout 500ms", "-c 1 --timeout 2s"] {
        let directory = TestDirectory::new();
        let (server, _) = mock::start(Limits::default(), async |call: Call| match call.index {
            0..3 => call.respond_ok(),
            _ => mock::hang(call).await,
        });
        directory.run_load(&server, &format!("{UNARY} -z 2s {load}"), 1);
        assert!(list_breaches(&directory).contains(&"the server responds until the end".into()));
    }
}

#[test]
fn compare_fails_on_regression_and_ignores_latency_of_failures() {
    let directory = TestDirectory::new();
    let (server, _) = Shapes::start(Reflection::None);
    for (name, data, code) in [("slow", r#"{"delayMillis":20}"#, 0), ("dead", r#"{"code":13}"#, 1)]
    {
        directory.run_load(&server, &format!("{UNARY} -d {data} -n 5"), code);
        directory.write(name, directory.read("report.json"));
    }
    assert_eq!(directory.run("compare slow slow --max-regression 0").code, 0);
    assert_eq!(directory.run("compare dead slow --max-regression 10%").code, 0);
    assert_eq!(directory.run("compare dead dead --max-regression 10%").code, 1);
    assert_eq!(directory.run("compare slow dead").code, 0);

    let output = directory.run("compare slow dead --max-regression 10% --junit -");
    assert_eq!(output.code, 1);
    let p99_row = output.stderr.lines().find(|line| line.starts_with("ok p99 ")).unwrap();
    assert!(p99_row.ends_with(" -"), "{p99_row}");
    assert_eq!(
        list_junit_cases(&output.stdout)[2..],
        ["goodput: failed", "errors: failed", "some call succeeds: failed"]
    );

    let interrupted =
        directory.read("slow").replace(r#""interrupted": false"#, r#""interrupted": true"#);
    directory.write("interrupted", interrupted);
    assert_eq!(directory.run("compare slow interrupted --max-regression 10%").code, 3);

    for (flags, expected_error) in [
        ("--max-regression 10", "like 10%"),
        ("--junit out.xml", "--max-regression"),
        ("--max-regression 1% --junit slow", "is also an input"),
    ] {
        let output = directory.run(&format!("compare slow dead {flags}"));
        assert!(output.code == 2 && output.stderr.contains(expected_error), "{}", output.stderr);
    }
}

#[test]
fn junit_report_has_case_for_each_threshold() {
    let directory = TestDirectory::new();
    let (server, _) = Shapes::start(Reflection::None);
    let data = r#"[{},{"code":5,"text":"]]><b>\u0001\uffff"}]"#;
    let flags = format!("{UNARY} -d {data} -n 4 --threshold errors<1%,ok_p99<1h --junit out.xml");
    directory.run_load(&server, &flags, 1);
    let xml = directory.read("out.xml");
    assert_eq!(
        list_junit_cases(&xml),
        [
            "the run is valid: passed",
            "some call succeeds: passed",
            "the server responds until the end: passed",
            "errors<1%: failed",
            "ok_p99<1h: passed"
        ]
    );
    assert!(xml.contains("]]&gt;&lt;b&gt;") && !xml.contains(['\u{1}', '\u{ffff}']), "{xml}");

    let mut report: serde_json::Value =
        serde_json::from_str(&directory.read("report.json")).unwrap();
    report["invalid"] = ["The generator was the limit."].into();
    directory.write("invalid.json", report.to_string());
    let output = directory.run("merge invalid.json --junit -");
    assert_eq!(
        (output.code, &*list_junit_cases(&output.stdout)[0]),
        (3, "the run is valid: error")
    );
    let output = directory.run("merge invalid.json --html same --junit same");
    assert!(output.stderr.contains("--html and --junit name the same file"), "{}", output.stderr);
}

#[test]
fn failed_checks_are_errors_and_expected_statuses_are_not() {
    let directory = TestDirectory::new();
    let (server, _) = Shapes::start(Reflection::None);
    let run_load = |flags: &str, code| {
        directory.run_load(&server, &format!("{UNARY} -n 4 --junit out.xml {flags}"), code)
    };
    let find_check_case = || list_junit_cases(&directory.read("out.xml")).pop().unwrap();
    run_load(r#"-d {"code":5} --expect-status NOT_FOUND"#, 0);
    directory.write("baseline.json", directory.read("report.json"));
    run_load("-d {} --check response.count==1", 1);
    assert_eq!(list_breaches(&directory), ["some call succeeds"]);

    let half_failing = r#"-d [{},{"count":1}] --check response.count==1"#;
    run_load(&format!("{half_failing} --threshold errors<=50%"), 0);
    assert_eq!(find_check_case(), "check response.count==1: passed");
    let report = run_load(&format!("{half_failing} --html report.html"), 0);
    assert_eq!(find_check_case(), "check response.count==1: failed");
    let intervals = report.measurements.timeline.intervals;
    assert_eq!(intervals.iter().map(|interval| interval.failed_checks).sum::<u64>(), 2);
    let page = directory.read("report.html");
    assert!(page.contains(">failed checks<") && !page.contains("other failures"));
    let output = directory.run("compare baseline.json report.json --max-regression 10% --junit -");
    assert!(list_junit_cases(&output.stdout).contains(&"errors: failed".into()));
}

#[test]
fn server_that_hangs_fails_run_with_timed_streams_or_concurrency_limit() {
    for flags in [
        "--call test.Shapes/Download --stream-call-duration 200ms -c 2",
        "--call test.Shapes/Unary --rps 50 -c 1 --timeout 2s",
    ] {
        let directory = TestDirectory::new();
        let (server, _) = mock::start(Limits::default(), async |call: Call| match call.index {
            0..3 => call.respond_ok(),
            _ => mock::hang(call).await,
        });
        directory.run_load(&server, &format!("{flags} -z 2s"), 1);
        assert!(list_breaches(&directory).contains(&"the server responds until the end".into()));
    }
}

#[test]
fn check_that_is_never_evaluated_fails_run() {
    let directory = TestDirectory::new();
    let (server, _) = Shapes::start(Reflection::None);
    for flags in [r#"Unary -d {"code":5} --expect-status OK,NOT_FOUND"#, "Download -d {}"] {
        let flags = format!("--call test.Shapes/{flags} -n 2 --check true --junit out.xml");
        directory.run_load(&server, &flags, 1);
        assert_eq!(list_breaches(&directory), ["each check is evaluated"]);
        assert!(
            list_junit_cases(&directory.read("out.xml")).contains(&"check true: failed".into())
        );
    }
}

#[test]
fn incomplete_sequences_fail_run_and_threshold_tolerates_only_own_method() {
    let directory = TestDirectory::new();
    let (server, _) = Shapes::start(Reflection::None);
    directory.write(
        "steps.toml",
        r#"[[calls]]
        [[calls.steps]]
        call = "test.Shapes/Download"
        data = {}
        [[calls.steps]]
        call = "test.Shapes/Unary"
        data = [{ count = 0 }, { count = 1 }]
        check = "response.count == 1""#,
    );
    directory.run_load(&server, "--scenario steps.toml -n 1", 1);
    assert_eq!(list_breaches(&directory), ["some sequence completes"]);
    assert_eq!(directory.run("merge report.json").code, 1);
    for (method, expected) in [("Download", "failed"), ("Unary", "passed")] {
        let flags = format!("-n 2 --junit out.xml --threshold {method}:errors<=50%");
        directory.run_load(&server, &format!("--scenario steps.toml {flags}"), 0);
        let case = list_junit_cases(&directory.read("out.xml")).pop().unwrap();
        assert_eq!(case, format!("check response.count == 1: {expected}"));
    }
}
