//! `--expect-status` and `--check`.

use raincheck_loadtest::report::{CHECK_FAILED, Report};
use raincheck_wire::framing::frame_message;

use crate::support::{
    TestDirectory, get_call_counts,
    mock::{self, Call, Limits},
    shapes::{Reflection, Shapes},
};

const UNARY: &str = "--call test.Shapes/Unary";

fn get_check_counts(report: &Report) -> Vec<[u64; 2]> {
    report.total.checks.iter().map(|counts| [counts.passed, counts.failed]).collect()
}

#[test]
fn expected_status_is_success_and_is_not_retried() {
    let directory = TestDirectory::new();
    let (server, _) = Shapes::start(Reflection::None);
    let flags = format!(r#"{UNARY} -n 6 -d [{{}},{{"code":5}},{{"code":7}}]"#);
    let retries = "--retries 1 --retry-on NOT_FOUND --check response==request";
    let report =
        directory.run_load(&server, &format!("{flags} --expect-status OK,not_found {retries}"), 0);
    assert_eq!(get_call_counts(&report), [6, 4, 2, 0]);
    let statuses = ["OK", "NOT_FOUND", "PERMISSION_DENIED"].map(|name| (name.into(), 2));
    assert_eq!(report.total.statuses, statuses.into());
    assert_eq!(Vec::from_iter(report.total.errors.keys()), ["PERMISSION_DENIED"]);
    assert_eq!(report.total.attempts.retries, 0);
    assert_eq!(get_check_counts(&report), [[2, 0]]);

    let report = directory.run_load(&server, &format!("{flags} --expect-status NOT_FOUND"), 0);
    assert_eq!(get_call_counts(&report), [6, 2, 4, 0]);
    assert_eq!(report.total.errors[CHECK_FAILED].0["the status OK was not expected"], 2);
}

#[test]
fn client_timeout_is_never_expected() {
    let (server, _) = mock::start(Limits::default(), mock::hang);
    let flags = format!("{UNARY} -n 2 -t 200ms --expect-status DEADLINE_EXCEEDED");
    let report = TestDirectory::new().run_load(&server, &flags, 1);
    assert_eq!(report.total.calls.ok, 0);
}

#[test]
fn failed_check_is_error_in_every_report() {
    let directory = TestDirectory::new();
    let (server, _) = Shapes::start(Reflection::None);
    let flags = format!(
        r#"{UNARY} -n 10 -d {{"count":{{{{counter}}}}}} --check 'response.count < 7'
        --check 'response.count == request.count' --html report.html --junit report.xml
        --threshold errors<1%"#
    );
    let output = directory.run(&TestDirectory::build_arguments(&server, &flags));
    assert_eq!(output.code, 1, "{}", output.stderr);
    let report = directory.read_report();
    assert_eq!(get_call_counts(&report), [10, 7, 3, 0]);
    assert_eq!(get_check_counts(&report), [[7, 3], [10, 0]]);
    assert_eq!(report.total.errors[CHECK_FAILED].0["response.count < 7"], 3);
    for text in [output.stdout, directory.read("report.html"), directory.read("report.xml")] {
        assert!(text.replace("&lt;", "<").contains("response.count < 7"), "{text}");
    }

    directory.write("first.json", directory.read("report.json"));
    directory.run_load(&server, &flags, 1);
    assert!(directory.run("compare first.json report.json").stdout.contains("failed checks"));
    directory.write("second.json", directory.read("report.json"));
    directory.run("merge first.json second.json --json report.json");
    assert_eq!(get_check_counts(&directory.read_report()), [[14, 6], [20, 0]]);
}

#[test]
fn check_reads_each_message_of_any_size_and_compression() {
    let directory = TestDirectory::new();
    let (server, _) = Shapes::start(Reflection::None);
    let large = r#"-d '{"text":"{{randomString 100000}}","count":3}' --check response==request"#;
    let numbered = r#"-d {"count":{{messageCounter}}} --stream-call-count 4"#;
    for (flags, code, expected) in [
        (format!("Download {large}"), 0, [6, 0]),
        (format!("Download {large} --compression gzip"), 0, [6, 0]),
        (format!("Download {large} --compression zstd"), 0, [6, 0]),
        (r#"Download -d {"count":99} --stream-call-count 5 --check true"#.into(), 0, [10, 0]),
        (format!("Chat {numbered} --check response.count!=1"), 1, [6, 2]),
    ] {
        let report = directory.run_load(&server, &format!("-n 2 --call test.Shapes/{flags}"), code);
        assert_eq!(get_check_counts(&report), [expected], "{flags}");
    }
}

#[test]
fn response_is_decoded_only_for_check() {
    let directory = TestDirectory::new();
    let respond = async |call: Call| call.respond(&frame_message(b"\x0a\x09", false), true);
    let (server, _) = mock::start(Limits::default(), respond);
    directory.run_load(&server, &format!("{UNARY} -n 1"), 0);
    let report = directory.run_load(&server, &format!("{UNARY} -n 1 --check response.count==0"), 1);
    let message = report.total.errors[CHECK_FAILED].0.keys().next().unwrap();
    assert!(message.starts_with("response.count==0: failed to decode"), "{message}");
}

#[test]
fn message_size_limits_apply() {
    let directory = TestDirectory::new();
    let (server, _) = Shapes::start(Reflection::None);
    let flags = format!(r#"{UNARY} -n 2 -d '[{{}},{{"text":"{}"}}]'"#, "x".repeat(2000));
    let report = directory.run_load(&server, &format!("{flags} --max-recv-message-size 1kb"), 0);
    assert_eq!(report.total.statuses["RESOURCE_EXHAUSTED"], 1);
    let compressed = format!("{flags} --max-recv-message-size 1kb -e --check true");
    assert_eq!(directory.run_load(&server, &compressed, 0).total.count_failed_checks(), 1);
    let line = format!("{flags} --max-send-message-size '1 KiB'");
    let output = directory.run(&TestDirectory::build_arguments(&server, &line));
    assert!(output.stderr.contains("2003 bytes exceeds --max-send"), "{}", output.stderr);
}

#[test]
fn nesting_depth_of_check_is_limited() {
    let directory = TestDirectory::new();
    let (server, _) = Shapes::start(Reflection::None);
    for (prefix, suffix) in [("(", ")"), ("dyn(", ")"), ("[", "][0]"), ("", "+0"), ("0>1?0:", "")] {
        for (depth, code) in [(10, 0), (300, 2)] {
            let check = format!("({}0{})==0", prefix.repeat(depth), suffix.repeat(depth));
            let flags = format!("{UNARY} -d {{}} -n 1 --check {check}");
            let output = directory.run(&TestDirectory::build_arguments(&server, &flags));
            assert_eq!(output.code, code, "{}", output.stderr);
            assert_eq!(output.stderr.contains("Recursion limit"), code == 2, "{}", output.stderr);
        }
    }
}

#[test]
fn only_nullable_field_can_be_compared_with_null() {
    let directory = TestDirectory::new();
    directory.write(
        "null.proto",
        r#"syntax = "proto3";
        import "google/protobuf/struct.proto";
        import "google/protobuf/wrappers.proto";
        service Items { rpc Get(Item) returns (Item); }
        message Item {
          Item parent = 1;
          string name = 2;
          google.protobuf.Struct extra = 3;
          google.protobuf.Int32Value wrapped = 4;
        }"#,
    );
    for (check, code) in [
        ("response.parent!=null", 2),
        ("null==response.name", 2),
        ("response.extra!=null", 2),
        ("response.extra.text=='x'&&response.extra.list==[1,null]", 0),
        ("response.extra.key!=null", 0),
        ("response.wrapped!=null", 0),
    ] {
        let mut command =
            directory.build_command("a:1 --proto null.proto --call Items/Get -d {} --dry-run");
        let output = command.args(["--check", check]).output().unwrap();
        let stderr = String::from_utf8(output.stderr).unwrap();
        assert_eq!(output.status.code(), Some(code), "{check}: {stderr}");
        assert_eq!(stderr.contains("has(response.user)"), code == 2, "{stderr}");
    }
}

#[test]
fn evaluation_error_omits_values() {
    let directory = TestDirectory::new();
    let (server, _) = Shapes::start(Reflection::None);
    for check in [
        r#"{"a":1}[request.text]>0"#,
        "int(request.text)>0",
        "(size(request.text)>0?dyn(request.text):1)+1>0",
    ] {
        let flags = format!(r#"{UNARY} -n 1 -d {{"text":"secret"}} --check {check}"#);
        assert_eq!(directory.run_load(&server, &flags, 1).total.count_failed_checks(), 1);
        assert!(!directory.read("report.json").contains("secret"), "{check}");
    }
}
