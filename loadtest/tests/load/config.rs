//! `--config FILE`.

use crate::support::{
    TestDirectory, get_call_counts,
    shapes::{Reflection, Shapes},
};

#[test]
fn config_file_holds_whole_test() {
    let directory = TestDirectory::new();
    let (server, shapes) = Shapes::start(Reflection::None);
    directory.write("test/api.proto", directory.read("shapes.proto"));
    directory.write("test/names.csv", "name\nann\n");
    let config = format!(
        r#"target = "{}"
        proto = "api.proto"
        stages = ["100:20ms", "200:20ms"]
        threshold = ["errors<=0", "Unary:max<1h"]
        max-lag = "1h"
        json = "report.json"
        metadata = {{ tenant = "a" }}
        [[calls]]
        call = "test.Shapes/Unary"
        csv = "names.csv"
        data = {{ text = "{{{{row.name}}}}" }}"#,
        server.address
    );
    directory.write("test/load.toml", config);
    for (flags, code, counts) in [
        ("", 0, [6, 6, 0, 0]),
        ("--rate 100 -z 30ms", 0, [3, 3, 0, 0]),
        ("--check response.count==1", 1, [6, 0, 6, 0]),
    ] {
        let output = directory.run(&format!("--config test/load.toml {flags}"));
        assert_eq!(output.code, code, "{flags}: {}", output.stderr);
        let report = directory.read_report();
        assert_eq!(get_call_counts(&report), counts, "{flags}");
        assert!(report.thresholds.iter().any(|result| result.threshold == "Unary:max<1h"));
        assert_eq!(shapes.take_texts()[0], "ann");
        assert_eq!(shapes.headers.lock()[0]["tenant"], "a");
    }
}

#[test]
fn ghz_config_runs_and_command_line_overrides_it() {
    let directory = TestDirectory::new();
    let (server, shapes) = Shapes::start(Reflection::None);
    let config = serde_json::json!({
        "host": server.address, "proto": "shapes.proto", "import-paths": ["."], "insecure": true,
        "call": "test.Shapes.Unary", "data": [{ "text": "call {{.RequestNumber}}" }],
        "total": 4, "concurrency": 2, "RPS": 0, "duration": "0s", "max-duration": "1m",
        "skipFirst": 1, "keepalive": 0, "cacert": "", "async": false, "tags": { "env": "ci" },
        "load-schedule": "const", "load-start": 0, "concurrency-schedule": "const",
        "concurrency-start": 1, "concurrency-step": 0, "duration-stop": "wait", "cpus": 0,
        "format": "pretty", "output": "report.json", "max-recv-message-size": "1024mb",
    });
    directory.write("configs/ghz.json", config.to_string());
    directory.write("other.json", r#"{"text": "other"}"#);
    for (flags, count, text) in
        [("", 3, "call 0"), ("-n 3 --skipFirst 0 -D other.json", 3, "other")]
    {
        let output = directory.run(&format!("--config configs/ghz.json {flags}"));
        assert_eq!(output.code, 0, "{}", output.stderr);
        let report = directory.read_report();
        assert_eq!((report.total.calls.ok, report.tags["env"].as_str()), (count, "ci"));
        assert_eq!(shapes.take_texts()[0], text);
    }
}

#[test]
fn invalid_config_error_names_key_and_line() {
    let directory = TestDirectory::new();
    for (config, expected) in [
        ("\nconcurreny = 5", "test, line 2: unknown key \"concurreny\"; did you mean concurrency?"),
        ("rate = 1\nrps = 2", "line 2: rps repeats rate"),
        ("duration = 10", "line 1: duration: invalid value 10: time unit needed"),
        ("compression = 'gzp'", "did you mean gzip?"),
        ("tls = 'no'", "tls: expected true or false"),
        ("rate = [1]", "expected a string or a number"),
        ("host = '--json=secret'", "host: the"),
        ("config = 'test'", "unknown key"),
        ("metadata = { a = secret }", "test, line 1"),
        ("call = 'a/b'\n[[calls]]\ncall = 'a/b'", "mutually exclusive"),
        ("[[calls]]\ncall = 'a/b'\nrate = 1", "test, line 3: unknown field `rate`"),
        ("{\n\"total\": 1,}", "line 2"),
        ("{\"total\": -1}", "test: total: invalid value -1"),
        ("proto = 'shapes.proto'\njson = 'test'", "test is also an input"),
    ] {
        directory.write("test", config);
        let output = directory.run("--config test");
        assert_eq!(output.code, 2, "{config}");
        assert!(output.stderr.contains(expected), "{config}: {}", output.stderr);
        assert!(!output.stderr.contains("secret"), "{}", output.stderr);
    }
}

#[test]
fn duration_or_total_conflicts_with_load_profile_of_file() {
    let directory = TestDirectory::new();
    for (key, value, flag, argument) in [
        ("stages", "'5:1s'", "--duration", "1s"),
        ("concurrency-stages", "'5:1s'", "--max-duration", "1s"),
        ("find-capacity", "true", "--total", "5"),
    ] {
        directory.write("test", format!("{key} = {value}"));
        let output = directory.run(&format!("--config test {flag} {argument}"));
        let expected = format!("line 1: {key} conflicts with {flag}");
        assert!(output.code == 2 && output.stderr.contains(&expected), "{}", output.stderr);
    }
}

#[test]
fn command_line_adds_checks_and_thresholds() {
    let directory = TestDirectory::new();
    let (server, _) = Shapes::start(Reflection::None);
    directory.write(
        "test",
        "threshold = 'max<1h'\ncheck = '1==1'\n\
         [[calls]]\ncall = 'test.Shapes/Unary'\ndata = {}\ncheck = ['2==2', '3==3']",
    );
    let report =
        directory.run_load(&server, "--config test -n 1 --check 2==2 --threshold errors<=0", 0);
    let checks = Vec::from_iter(report.total.checks.iter().map(|it| (&*it.check, it.passed)));
    assert_eq!(checks, [("1==1", 1), ("2==2", 1), ("3==3", 1)]);
    let thresholds = Vec::from_iter(report.thresholds.iter().map(|it| &*it.threshold));
    assert_eq!(thresholds, ["max<1h", "errors<=0"]);
}
