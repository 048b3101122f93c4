//! Sequences of steps, and requests that are filled from CSV rows.

use raincheck_loadtest::report::CHECK_FAILED;

use crate::support::{
    TestDirectory, get_call_counts,
    shapes::{Reflection, Shapes},
};

const SESSION: &str = r#"
[[calls]]
name = "session"
csv = "users.csv"

[[calls.steps]]
name = "login"
call = "test.Shapes/Unary"
data = { text = "token-of-{{row.user name}}", count = "{{row.age}}", code = "{{row.code}}" }
expect-status = ["OK", "NOT_FOUND"]
capture = { token = "response.text", next = "response.count + 1u", whole = "response" }

[[calls.steps]]
call = "test.Shapes/Download"
data = { text = "use {{vars.token}}", count = "{{vars.next}}" }
metadata = { x-token = "{{vars.token}}" }
check = "response.count == int(row.age) + 1"

[[calls.steps]]
name = "repeat"
call = "test.Shapes/Unary"
data = "{{vars.whole}}"
check = "response == vars.whole"
"#;

#[test]
fn response_field_feeds_later_steps() {
    let directory = TestDirectory::new();
    let (server, shapes) = Shapes::start(Reflection::None);
    directory.write("test/session.toml", SESSION);
    directory.write("test/users.csv", "user name,age,code\nann,1,\nbob,2,0.0\ncy,3,5\ndi,4,7\n");
    for load in ["-c 1", "-c 3 --cpus 2", "--rate 200"] {
        let flags = format!("--scenario test/session.toml -n 8 {load}");
        let report = directory.run_load(&server, &flags, 0);
        // An expected error and a failure both end the sequence.
        assert_eq!(get_call_counts(&report), [16, 14, 2, 0], "{load}");
        let methods = &report.measurements.methods;
        let names = ["session/login", "session/Download", "session/repeat"];
        assert_eq!(names.map(|name| methods[name].calls.planned), [8, 4, 4]);
        assert_eq!(methods["session/Download"].checks[0].passed, 10);
        let mut texts = shapes.take_texts();
        texts.retain(|text| text.ends_with("ann"));
        assert_eq!(texts, [&["token-of-ann"; 4][..], &["use token-of-ann"; 2]].concat());
        let headers = std::mem::take(&mut *shapes.headers.lock());
        let tokens = headers.iter().filter_map(|headers| headers.get("x-token"));
        assert_eq!(tokens.filter(|token| *token == "token-of-bob").count(), 2);
    }
    let output =
        directory.run("a:1 --proto shapes.proto --scenario test/session.toml --dry-run -n 1");
    assert_eq!(output.stdout.lines().count(), 3, "{}", output.stderr);
    assert!(output.stdout.contains("use {{vars.token}}"));
}

#[test]
fn each_step_has_own_timeout_and_random_values() {
    let directory = TestDirectory::new();
    let (server, shapes) = Shapes::start(Reflection::None);
    let format_step = |name| {
        format!(
            "[[calls.steps]]\nname = '{name}'\ncall = 'test.Shapes/Unary'\n\
             data = {{ text = '{{{{.UUID}}}} {{{{uuid}}}}', delay_millis = 400 }}\n"
        )
    };
    directory.write("steps.toml", format!("[[calls]]\n{}{}", format_step("a"), format_step("b")));
    directory.run_load(&server, "--scenario steps.toml -n 1 -t 20s", 0);
    let texts = shapes.take_texts();
    let [first, second] = [0, 1].map(|index| texts[index].split_once(' ').unwrap());
    assert!(first.0 == second.0 && first.1 != second.1, "{texts:?}");
    let timeout =
        raincheck_wire::timeout::parse(shapes.headers.lock()[1]["grpc-timeout"].as_bytes());
    assert!(timeout.unwrap().as_millis() > 19_600);
}

#[test]
fn failed_capture_ends_sequence() {
    let directory = TestDirectory::new();
    let (server, _) = Shapes::start(Reflection::None);
    directory.write(
        "steps.toml",
        r#"[[calls]]
        [[calls.steps]]
        call = "test.Shapes/Download"
        data = [{ count = 0 }, { count = 1 }, { count = 2 }]
        capture = { ratio = "6u / (response.count - 1u)" }
        [[calls.steps]]
        call = "test.Shapes/Unary"
        data = { count = "{{vars.ratio}}" }
        check = "response.count == 6""#,
    );
    let report = directory.run_load(&server, "--scenario steps.toml -n 3", 0);
    assert_eq!(get_call_counts(&report), [4, 2, 2, 0]);
    let messages = Vec::from_iter(report.total.errors[CHECK_FAILED].0.keys());
    assert!(messages[0].starts_with("cannot capture ratio: Division by zero"), "{messages:?}");
    assert_eq!(messages[1], "the response has no message to capture");
}

#[test]
fn each_entry_cycles_through_all_rows() {
    let directory = TestDirectory::new();
    let (server, shapes) = Shapes::start(Reflection::None);
    directory.write("ids.csv", "\u{feff}id\r\n0\r\n1\r\n2\r\n");
    let format_entry = |name| {
        format!(
            "[[calls]]\nname = '{name}'\ncall = 'test.Shapes/Unary'\ndata.text = '{name}{{{{row.id}}}}'\n"
        )
    };
    directory.write("mix.toml", format_entry("a") + &format_entry("b"));
    let report = directory.run_load(&server, "--scenario mix.toml --csv ids.csv -n 40 --cpus 2", 0);
    let list_texts = |name: &'static str| {
        let count = report.measurements.methods[name].calls.ok;
        (0..count).map(move |index| format!("{name}{}", index % 3))
    };
    let mut expected = Vec::from_iter(list_texts("a").chain(list_texts("b")));
    expected.sort();
    assert_eq!(shapes.take_texts(), expected);
}

#[test]
fn cell_in_metadata_is_redacted() {
    let directory = TestDirectory::new();
    let (server, _) = Shapes::start(Reflection::V1);
    directory.write("tokens.csv", "token\nsecret-token\n");
    let output = directory.run(&format!(
        r#"{} --call test.Shapes/Unary --csv tokens.csv -H 'x-token: Bearer {{{{row.token}}}}' -n 1
        -d '{{"code":16,"text":"bad {{{{row.token}}}}"}}'"#,
        server.address
    ));
    assert!(output.stdout.contains("bad [metadata]"), "{}{}", output.stdout, output.stderr);
}

#[test]
fn invalid_scenario_or_row_is_rejected_with_location() {
    let directory = TestDirectory::new();
    directory.write("users.csv", "name,age\nann,1\nzoë,x\n");
    let first_step = "[[calls.steps]]\ncall = 'test.Shapes/Download'\ncapture.whole = 'response'";
    for (keys, expected) in [
        ("data.count = '{{row.age}}'", "users.csv, line 3: field count: \"x\" does not fit"),
        ("data.count = '{{row.age}}.000'", "line 2: field count: \"1.000\" does not fit"),
        ("metadata.a = '{{row.name}}'", "users.csv, line 3: the value of a: not printable"),
        ("data.text = '{{row.nme}}'", "did you mean name?"),
        ("data.text = '{{vars.whol}}'", "did you mean whole?"),
        ("data.text = '{{vars.whole}}'", "vars.whole is a message"),
        ("check = 'response.txt == \"\"'", "steps.toml, line 6: the check"),
        ("check = 1", "steps.toml, line 8: expected a string or an array"),
        ("check = 'true'\nexpect-status = 'NOT_FOUND'", "add OK to expect-status"),
        ("expect-status = 'NOTFOUND'", "did you mean NOT_FOUND?"),
        ("capture.'a b' = 'response'", "a capture's name"),
        ("weight = 2", "belong to [[calls]]"),
    ] {
        let second_step = format!("[[calls.steps]]\ncall = 'test.Shapes/Unary'\n{keys}");
        directory.write(
            "steps.toml",
            format!("[[calls]]\ncsv = 'users.csv'\n{first_step}\n{second_step}"),
        );
        let output = directory.run("a:1 --proto shapes.proto --scenario steps.toml --dry-run");
        assert_eq!(output.code, 2, "{keys}");
        assert!(output.stderr.contains(expected), "{keys}: {}", output.stderr);
    }
}

#[test]
fn word_of_cell_in_metadata_is_redacted() {
    let directory = TestDirectory::new();
    let (server, _) = Shapes::start(Reflection::None);
    directory.write("tokens.csv", "header\nBearer secret-token\n");
    let flags = r#"--call test.Shapes/Unary --csv tokens.csv -H x-token:{{row.header}} -n 1
        -d '{"code":16,"text":"bad secret-token"}'"#;
    let report = directory.run_load(&server, flags, 1);
    assert_eq!(Vec::from_iter(report.total.errors["UNAUTHENTICATED"].0.keys()), ["bad [metadata]"]);
}

#[test]
fn encode_error_omits_captured_value() {
    let directory = TestDirectory::new();
    let (server, _) = Shapes::start(Reflection::None);
    directory.write(
        "steps.toml",
        r#"[[calls]]
        [[calls.steps]]
        call = "test.Shapes/Unary"
        data = { text = "secret" }
        capture = { token = "response.text" }
        [[calls.steps]]
        call = "test.Shapes/Download"
        data = { count = "{{vars.token}}" }"#,
    );
    let report = directory.run_load(&server, "--scenario steps.toml -n 1", 3);
    assert!(report.invalid[0].contains("field count: a captured value does not fit"));
    assert!(!directory.read("report.json").contains("secret"));
}

#[test]
fn space_before_quoted_cell_is_ignored() {
    let directory = TestDirectory::new();
    let (server, shapes) = Shapes::start(Reflection::None);
    for (rows, expected) in [
        ("id, name\n1, \"a, \"\"b\"\"\"\n2, c", ["a, \"b\"", "c"]),
        ("\"id\", \"name\"\r\n1, \" a\n b\"\r\n2, c\r\n", [" a\n b", "c"]),
        ("id,name\n1, \"a\"\n2, 5\" disk", [" 5\" disk", "a"]),
        ("sep=|\nid| name\n1| a,b||\n|\n2|\"é\"", ["a,b", "é"]),
    ] {
        directory.write("rows.csv", rows);
        let flags = r#"--call test.Shapes/Unary --csv rows.csv -n 2 -d {"text":"{{row.name}}"}"#;
        directory.run_load(&server, flags, 0);
        assert_eq!(shapes.take_texts(), expected);
    }
}
