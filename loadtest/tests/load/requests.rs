//! Request content: data files, templates, metadata and scenarios.

use serde_json::{Value, json};

use crate::support::{
    TestDirectory,
    shapes::{Reflection, Shapes},
};

/// The requests that `flags` would send to the mapping service.
fn dry_run(directory: &TestDirectory, flags: &str) -> Vec<Value> {
    let output = directory.run(&format!(
        "unix:unused --proto mapping.proto --call mapping.Mapping.Send --dry-run {flags}"
    ));
    assert_eq!(output.code, 0, "{}", output.stderr);
    output
        .stdout
        .lines()
        .map(|line| serde_json::from_str::<Value>(line).unwrap()["data"].take())
        .collect()
}

#[test]
fn json_mapping_matches_for_fixed_and_templated_requests() {
    let directory = TestDirectory::new();
    let mut expected: Value = serde_json::from_str(&directory.read("mapping.json")).unwrap();
    expected["bigger"] = json!("18446744073709551615");
    expected["byNumber"] = expected.as_object_mut().unwrap().remove("by_number").unwrap();
    for file in ["mapping.json", "mapping.template"] {
        assert_eq!(dry_run(&directory, &format!("-D {file} -n 1")), [expected.clone()], "{file}");
    }
}

#[test]
fn nested_templated_fields_encode_at_any_length() {
    for length in [1, 125, 126, 127, 128, 16_383, 16_384, 3_000_000] {
        let data =
            format!(r#"{{"id":"a","child":{{"id":"{{{{randomString {length}}}}}"}},"flag":true}}"#);
        let request = dry_run(&TestDirectory::new(), &format!("-n 1 -d '{data}'")).remove(0);
        assert_eq!(request["child"]["id"].as_str().unwrap().len(), length);
    }
}

#[test]
fn generated_request_is_valid_and_finite() {
    let request = dry_run(&TestDirectory::new(), "-n 1").remove(0);
    assert_eq!(
        [&request["id"], &request["left"], &request["child"]["child"]["child"]["id"]],
        ["id", "left", "id"]
    );
}

#[test]
fn templates_can_be_disabled() {
    let request =
        dry_run(&TestDirectory::new(), r#"-n 1 -d {"id":"{{x}}"} --disable-template-data"#);
    assert_eq!(request, [json!({"id": "{{x}}"})]);
}

#[test]
fn input_files_accept_bom_crlf_and_utf16() {
    let directory = TestDirectory::new();
    let lines = "\u{feff}\r\n{\"id\": \"é\"}\r\n\r\n  \r\n{\"id\": \"b\"}\r\n\r\n";
    directory.write(
        "mapping.proto",
        format!("\u{feff}{}", directory.read("mapping.proto").replace('\n', "\r\n")),
    );
    directory.write("utf8", lines);
    directory.write("utf16", lines.encode_utf16().flat_map(u16::to_le_bytes).collect::<Vec<_>>());
    for file in ["utf8", "utf16"] {
        assert_eq!(
            dry_run(&directory, &format!("-D {file}")),
            ["é", "b", "é"].map(|id| json!({"id": id}))
        );
    }
}

#[test]
fn seed_reproduces_requests_for_any_thread_count() {
    let directory = TestDirectory::new();
    let (server, shapes) = Shapes::start(Reflection::None);
    let texts = |flags| {
        directory.run_load(
            &server,
            &format!(r#"--call test.Shapes/Unary -d {{"text":"{{{{uuid}}}}"}} -n 20 {flags}"#),
            0,
        );
        shapes.take_texts()
    };
    assert_eq!(texts("--seed 1 -c 1"), texts("--seed 1 -r 1000 --cpus 3"));
    assert_ne!(texts(""), texts(""));
}

#[test]
fn metadata_arrives_as_text_or_binary() {
    let directory = TestDirectory::new();
    let (server, shapes) = Shapes::start(Reflection::None);
    directory.write("metadata.json", "\u{feff}{\"Tenant\": [\"a\", 2]}\r\n");
    let flags = r#"-M metadata.json -m {"fixed-bin":"AP8=","made-bin":"é{{counter}}"} -H 'key: k-{{counter}}'"#;
    directory.run_load(&server, &format!("--call test.Shapes/Unary -n 2 -c 1 {flags}"), 1);
    let metadata = tonic::metadata::MetadataMap::from_headers(shapes.headers.lock()[1].clone());
    assert_eq!(metadata.get_all("tenant").iter().collect::<Vec<_>>(), ["a", "2"]);
    assert_eq!(metadata.get("key").unwrap(), "k-1");
    assert_eq!(metadata.get_bin("fixed-bin").unwrap().to_bytes().unwrap(), [0, 255][..]);
    assert_eq!(metadata.get_bin("made-bin").unwrap().to_bytes().unwrap(), "é1");
}

#[test]
fn scenario_mixes_methods_by_weight() {
    let directory = TestDirectory::new();
    let (server, shapes) = Shapes::start(Reflection::None);
    directory.write("mix/notes.jsonl", "{}\n{}\n");
    let scenario = "\u{feff}[[calls]]\r
        call = 'test.Shapes/Unary'\r
        weight = 3\r
        data = { text = 'read' }\r
        [[calls]]\r
        call = 'test.Shapes/Upload'\r
        name = 'write'\r
        data-file = 'notes.jsonl'\r
        metadata = { tenant = 'own' }\r\n";
    directory.write("mix/scenario.toml", scenario);
    let flags = "--scenario mix/scenario.toml -n 1000 --seed 1 -H tenant:common --threshold write:errors<=0,Unary:max<1h";
    let methods = directory.run_load(&server, flags, 0).measurements.methods;
    let reads = methods["test.Shapes/Unary"].calls.ok;
    let writes = methods["write"].calls.ok;
    assert!(reads.abs_diff(750) < 50 && reads + writes == 1000, "{reads} {writes}");
    assert_eq!(shapes.take_texts().len() as u64, reads + 2 * writes);
    assert_eq!(
        shapes.headers.lock().iter().filter(|headers| headers["tenant"] == "own").count() as u64,
        writes
    );
}

#[test]
fn small_random_float_fits_duration_field() {
    let data = r#"{"id":"a","lasts":"{{randomFloat 0 0.00002}}s"}"#;
    let requests = dry_run(&TestDirectory::new(), &format!("-n 50 --seed 1 -d '{data}'"));
    assert_eq!(requests.len(), 50);
    assert!(
        requests.iter().all(|request| request["lasts"].as_str().unwrap().starts_with("0.0000"))
    );
}

#[test]
fn message_nesting_is_limited_to_100_levels() {
    let nested =
        |depth| r#"{"id":"a","child":"#.repeat(depth) + r#"{"id":"a"}"# + &"}".repeat(depth);
    let run = |depth| {
        let flags = "unix:unused --proto mapping.proto --call mapping.Mapping/Send --dry-run";
        TestDirectory::new().run(&format!("{flags} -d {}", nested(depth)))
    };
    assert_eq!(run(99).code, 0);
    let error = run(101).stderr;
    assert!(error.contains("--data, line 1") && error.contains("recursion limit"), "{error}");
}

#[cfg(target_os = "linux")]
#[test]
fn data_file_memory_is_proportional_to_size() {
    use std::sync::atomic::Ordering;

    use crate::support::{mock, wait_until};

    let line = "{\"text\": \"a note of an ordinary length\", \"count\": 7}\n";
    let peak_bytes = |lines| {
        let directory = TestDirectory::new();
        let (server, calls) = mock::start(Default::default(), mock::hang);
        directory.write("data", line.repeat(lines));
        let flags =
            TestDirectory::build_arguments(&server, "--call test.Shapes/Unary -D data -n 1 -q");
        let process = directory.spawn(&flags);
        wait_until(|| calls.load(Ordering::SeqCst) > 0);
        let status = std::fs::read_to_string(format!("/proc/{}/status", process.0.id())).unwrap();
        drop(server);
        process.wait_for_exit();
        let peak = status.split_once("VmHWM:").unwrap().1.split_whitespace().next().unwrap();
        peak.parse::<usize>().unwrap() * 1024
    };
    let growth = peak_bytes(100_000).saturating_sub(peak_bytes(1));
    assert!(growth < 8 * 100_000 * line.len(), "{growth}");
}

#[test]
fn scenario_methods_cycle_through_own_request_lists() {
    let directory = TestDirectory::new();
    let (server, shapes) = Shapes::start(Reflection::None);
    let call = |name| {
        let list: Vec<_> =
            (0..100).map(|index| format!("{{ text = '{name}{index:02}' }}")).collect();
        format!(
            "[[calls]]\ncall = 'test.Shapes/Unary'\nname = '{name}'\ndata = [{}]\n",
            list.join(",")
        )
    };
    directory.write("mix.toml", call("a") + &call("b"));
    for load in ["-c 5 --cpus 3", "-r 1000 --cpus 2"] {
        let report = directory.run_load(&server, &format!("--scenario mix.toml -n 100 {load}"), 0);
        let expected = report.measurements.methods.iter().flat_map(|(name, stats)| {
            (0..stats.calls.ok).map(move |index| format!("{name}{index:02}"))
        });
        assert_eq!(shapes.take_texts(), expected.collect::<Vec<_>>());
    }
}

#[test]
fn hex_in_bytes_field_gets_warning() {
    let directory = TestDirectory::new();
    let hex = "5b8efff798038103d269b633813fc60c";
    for (id, raw, warning_count) in [("a", hex, 1), (hex, "AAAAAAAAAAAAAAAA", 0), ("a", "1234", 0)]
    {
        let request = serde_json::json!({ "id": "a", "child": { "id": id, "raw": raw } });
        let output = directory.run(&format!(
            "a:1 --proto mapping.proto --call mapping.Mapping/Send --dry-run -d [{request},{request}]"
        ));
        assert!(output.stdout.contains(raw), "{}", output.stderr);
        let warning = "field raw looks like hex, but is read as base64";
        assert_eq!(output.stderr.matches(warning).count(), warning_count, "{}", output.stderr);
    }
}

#[test]
fn dry_run_prints_empty_any() {
    let nested = r#"{"@type":"x/google.protobuf.Any","value":{}}"#;
    let request = format!(r#"{{"anything":[{{}},{nested}],"id":"a"}}"#);
    let output = TestDirectory::new().run(&format!(
        "a:1 --proto mapping.proto --call mapping.Mapping/Send --dry-run -d {request}"
    ));
    assert!(
        output.stdout.contains(&format!("[{{}},{nested}]")),
        "{}{}",
        output.stdout,
        output.stderr
    );
}
