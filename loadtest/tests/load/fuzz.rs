//! Substituting extreme values for each number of a valid input causes no panic.

use std::panic::catch_unwind;

use prost::Message;
use raincheck_loadtest::fuzz;
use raincheck_wire::framing::frame_message;

use crate::support::{
    PROTOS, TestDirectory,
    shapes::{Reflection, Shapes},
};

const EXTREMES: [&str; 7] =
    ["0", "-1", "NaN", "1e308", "1e-308", "9223372036854775807", "18446744073709551615"];

fn assert_no_panic_on_extremes(parse: fn(&[u8]), text: &str) {
    assert_no_panic(&EXTREMES, parse, text);
}

fn assert_no_panic(extremes: &[&str], parse: fn(&[u8]), text: &str) {
    let is_digit = |character: char| character.is_ascii_digit();
    let starts = text.match_indices(is_digit).filter(|(at, _)| !text[..*at].ends_with(is_digit));
    for (start, _) in starts {
        for extreme in extremes {
            let input =
                [&text[..start], extreme, text[start..].trim_start_matches(is_digit)].concat();
            assert!(catch_unwind(|| parse(input.as_bytes())).is_ok(), "{input}");
        }
    }
}

#[test]
fn extreme_flags_do_not_panic() {
    for line in [
        "--stages=1..2:3s,4:5h --warmup=1s --arrivals=burst:2 -n9",
        "-r1 -n2 -t3s --threshold=p99<5ms,errors<1%,goodput>1 --trace-sample=1%",
        "--load-schedule=line --load-start=1 --load-step=1 --load-end=9 -n5",
        "--concurrency-schedule=step --concurrency-start=1 --concurrency-step-duration=1s -z9s",
        "--load-schedule=step --load-step=1 --load-step-duration=1s -n5 --skipFirst=1 -c2",
        "--stages=1:1s1000000000ns --threshold=max<1s1000000000ns -t1s1000000000ns",
    ] {
        assert_no_panic_on_extremes(fuzz::flags, &line.replace(' ', "\n"));
    }
}

#[test]
fn extreme_requests_and_scenarios_do_not_panic() {
    assert_no_panic_on_extremes(fuzz::requests, &TestDirectory::new().read("mapping.template"));
    let rest = r#"{"id": "{{zipf 9 1}}{{randomString 2}}", "lasts": "{{randomFloat 1 2}}s"}"#;
    assert_no_panic_on_extremes(fuzz::requests, rest);
    let scenario = "[[calls]]\ncall = 'test.Shapes/Chat'\nweight = 1\ndata = { count = 1 }
        stream-call-count = 1\nstream-interval = '1s1000000000ns'\nstream-call-duration = '1s'
        check = ['[1][0] / 1 > response.code % 2', 'response.text.substring(0, 1) in [\"\"]']";
    assert_no_panic_on_extremes(fuzz::scenario, scenario);
}

#[test]
fn extreme_reports_do_not_panic() {
    let directory = TestDirectory::new();
    let (server, _) = Shapes::start(Reflection::None);
    directory.run_load(&server, r#"--call test.Shapes/Unary -d {"code":5} -n 1 --interval 1h"#, 1);
    let mut report: serde_json::Value =
        serde_json::from_str(&directory.read("report.json")).unwrap();
    shrink_histograms(&mut report);
    assert_no_panic(&["0", "18446744073709551615"], fuzz::report, &report.to_string());
}

/// Replaces each histogram with a single bucket, which is the fastest to parse.
fn shrink_histograms(value: &mut serde_json::Value) {
    if value.get("histogram").is_some() {
        *value = serde_json::json!({ "histogram": "1:1" });
    } else if let Some(items) = value.as_array_mut() {
        items.iter_mut().for_each(shrink_histograms);
    } else if let Some(fields) = value.as_object_mut() {
        fields.values_mut().for_each(shrink_histograms);
    }
}

#[test]
fn corrupt_descriptors_do_not_panic() {
    let mut set = protox::compile(["mapping.proto"], [PROTOS]).unwrap();
    set.file.retain(|file| file.name() == "mapping.proto");
    set.file[0].source_code_info = None;
    let encoded = set.encode_to_vec();
    for at in (0..encoded.len()).filter(|at| encoded[*at] < 20).step_by(3) {
        let mut set = encoded.clone();
        set[at] ^= 1;
        let mut message = Vec::new();
        prost::encoding::bytes::encode(4, &set, &mut message);
        let body = [vec![7], frame_message(&message, false)].concat();
        assert!(catch_unwind(|| (fuzz::descriptors(&set), fuzz::responses(&body))).is_ok(), "{at}");
    }
}
