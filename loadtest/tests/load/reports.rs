//! The content of reports, and what they must exclude.

use serde_json::Value;

use crate::support::{
    TestDirectory, get_call_counts,
    shapes::{Reflection, Shapes},
};

const UNARY: &str = "--call test.Shapes/Unary";

#[test]
fn json_on_stdout_is_only_output() {
    let directory = TestDirectory::new();
    let (server, _) = Shapes::start(Reflection::V1);
    let output = directory.run(&format!("{} {UNARY} -d {{}} -n 5 --json -", server.address));
    let json: Value = serde_json::from_str(&output.stdout).unwrap();
    assert_eq!(json["calls"], serde_json::json!({"planned": 5, "ok": 5, "failed": 0, "unsent": 0}));
    let [p50, p99, max] =
        ["p50", "p99", "max"].map(|name| json["latency_ms"][name].as_f64().unwrap());
    assert!(0.0 < p50 && p50 <= p99 && p99 <= max);
    assert_eq!(json["peak_sent_in_10ms"], 5);
}

#[test]
fn server_text_is_escaped_and_tokens_are_redacted() {
    let directory = TestDirectory::new();
    let (server, _) = Shapes::start(Reflection::None);
    let data =
        r#"{"code":16,"text":"bad token tok3n-s3cret <img src=x onerror=alert(1)> \u001b[2J"}"#;
    let flags = format!(
        "{UNARY} -n 1 -d '{data}' -H 'x-account: tok3n-s3c' -H 'authorization: Bearer tok3n-s3cret' --html report.html"
    );
    let output = directory.run(&TestDirectory::build_arguments(&server, &flags));
    let page = directory.read("report.html");
    for output in [&output.stdout, &page, &directory.read("report.json")] {
        assert!(output.contains("bad token [metadata] "), "{output}");
        assert!(!output.contains("s3cret") && !output.contains('\x1b'));
    }
    assert!(page.contains("&lt;img src=x"));
    for forbidden in ["<img", "<script", "<link", "http://", "https://", "url(", "NaN"] {
        assert!(!page.contains(forbidden), "{forbidden}");
    }
}

#[test]
fn merge_sums_histograms_and_compare_shows_change() {
    let directory = TestDirectory::new();
    let (server, _) = Shapes::start(Reflection::None);
    let mut slowest = 0.0;
    for (name, flags, code) in
        [("a", "-d {} -n 90", 0), ("b", r#"-d {"delayMillis":300,"code":5} -n 10"#, 1)]
    {
        let report = directory.run_load(&server, &format!("{UNARY} {flags}"), code);
        slowest = report.total.latency_ms.millis(1.0).unwrap().max(slowest);
        directory.write(
            name,
            format!("\u{feff}{}", directory.read("report.json").replace('\n', "\r\n")),
        );
    }
    assert_eq!(directory.run("merge a b --json report.json --threshold errors<10%").code, 1);
    let merged = directory.read_report();
    assert_eq!(get_call_counts(&merged), [100, 90, 10, 0]);
    assert_eq!(merged.total.latency_ms.millis(1.0), Some(slowest));
    assert!(merged.total.latency_ms.millis(0.91).unwrap() >= 300.0);

    let compared = directory.run("compare a b").stdout;
    let row = |name| {
        compared
            .lines()
            .find_map(|line| line.strip_prefix(name))
            .unwrap()
            .split_whitespace()
            .collect::<Vec<_>>()
    };
    assert_eq!(row("planned"), ["90", "10", "-88.9%"]);
    assert_eq!(row("not ok"), ["0%", "100%"]);
    let mut with_warning: serde_json::Value =
        serde_json::from_str(&directory.read("report.json")).unwrap();
    with_warning["notes"] = ["The run was interrupted."].into();
    directory.write("with_warning", with_warning.to_string());
    assert!(
        directory
            .run("compare a with_warning")
            .stdout
            .contains("Note (after): The run was interrupted.")
    );
    assert!(directory.run("merge a a").stderr.contains("already given"));
    assert!(
        directory.run("compare a mapping.json").stderr.contains("mapping.json is not a report")
    );
}

#[test]
fn merged_counts_saturate() {
    let directory = TestDirectory::new();
    let (server, _) = Shapes::start(Reflection::None);
    directory.run_load(&server, &format!(r#"{UNARY} -d {{"code":5}} -n 77"#), 1);
    let huge = directory.read("report.json").replace(": 77,", &format!(": {},", u64::MAX));
    directory.write("huge.json", huge.replace("\"seed\": ", "\"seed\": 1"));
    let output = directory.run("merge report.json huge.json --json - --html page.html");
    assert_eq!(output.code, 1, "{}", output.stderr);
    assert_eq!(
        serde_json::from_str::<Value>(&output.stdout).unwrap()["calls"]["planned"],
        u64::MAX
    );
}

#[test]
fn latency_table_shows_error_ratio() {
    let directory = TestDirectory::new();
    let (server, _) = Shapes::start(Reflection::None);
    for (load, rows) in [("-c 1", &["all calls"][..]), ("-r 1000", &["from due time", "from send"])]
    {
        let flags = format!(r#"{UNARY} -d [{{}},{{}},{{}},{{"code":5}}] -n 8 {load}"#);
        let summary = directory.run(&TestDirectory::build_arguments(&server, &flags)).stdout;
        let row = |name| summary.lines().find(|line| line.starts_with(name)).unwrap();
        assert!(row("Latency").ends_with("not ok"), "{summary}");
        assert!(rows.iter().all(|name| row(name).ends_with(" 25.0%")), "{summary}");
    }
}
