//! Invalid input is rejected before any load, with its location and a hint.

use std::sync::atomic::Ordering;

use crate::support::{
    TestDirectory,
    mock::{self, Limits},
};

const SEND: &str = "--call mapping.Mapping/Send";

#[test]
fn invalid_input_is_reported_before_sending() {
    let directory = TestDirectory::new();
    let (server, calls) = mock::start(Limits::default(), mock::hang);
    directory.write("late.jsonl", "{\"id\":\"a\"}\n\n{\"id\":\"a\",\"child\":{\"colur\":1}}\n");
    directory.write("broken.json", "{\n\"id\": \"a\",\n}");
    directory.write("latin1.json", b"{\"id\":\"\xe9\"}");
    directory.write("empty.json", "\n");
    directory.write("typo.toml", "[[calls]]\ncall = 'a/b'\nwieght = 1\n");
    directory.write("weight.toml", "\n[[calls]]\ncall = 'a/b'\nweight = -1\n");
    directory.write("twice.toml", "[[calls]]\ncall = 'a/b'\n[[calls]]\ncall = 'a.b'\n");
    directory
        .write("alias.toml", "[[calls]]\ncall = 'a.b'\n[[calls]]\ncall = 'a/c'\nname = 'a/b'\n");
    directory.write("input.toml", "[[calls]]\ncall = 'a/b'\ndata-file = 'mapping.json'\n");
    directory.write("nameless.toml", "[[calls]]\ncall = 'a/b'\nname = ''\n");
    directory.write("bad.proto", "syntax = \"proto3\";\nmessage A { strin a = 1; }");
    directory.write("new.proto", "edition = \"2023\";");
    directory.write("report.json", "kept");

    let with_call = [
        ("-D late.jsonl", &["late.jsonl, line 3", "child", "did you mean colour?"][..]),
        ("-D broken.json", &["broken.json", "line 3"]),
        ("-D latin1.json", &["latin1.json is not UTF-8"]),
        ("-D empty.json", &["contains no request"]),
        ("-D absent.json", &["cannot read absent.json"]),
        ("-D report.json", &["also an input"]),
        ("--cacert report.json", &["also an input"]),
        ("--cert report.json --key bad.proto", &["also an input"]),
        ("--cert bad.proto --key report.json", &["also an input"]),
        (r#"-d '{"id":"a","right":{{randomFloat 0 10}}}'"#, &["does not fit int32"]),
        ("-r 5 --arrivals burst:18446744073709551615", &["size from 1"]),
        ("-z '18446744073709551615s 1000000000ns'", &["--duration"]),
        ("-d {}", &["required field mapping.Everything.id"]),
        (r#"-d {"raw":"plain!"}"#, &["field raw", "base64"]),
        (r#"-d {"colour":"GREN"}"#, &["field colour", "did you mean GREEN?"]),
        (r#"-d {"numbers":[1,"x"]}"#, &["field numbers[1]", "int32"]),
        (r#"-d {"left":"{{uuid}}","right":1}"#, &["oneof 'choice'"]),
        (r#"-d {"id":"{{uid}}"}"#, &["field id", "did you mean uuid?"]),
        (
            r#"-d '{"id":"a","right":{{randomInt 0 2147483649}}}'"#,
            &["field right", "does not fit int32"],
        ),
        (r#"-d {"id":"a","time":"{{uuid}}"}"#, &["--data, line 1"]),
        (r#"-d {"anything":[{"@type":"x/Absent"}]}"#, &["Absent"]),
        (r#"-d '{"time":"2027-01-01 00:00:00Z"}'"#, &["field time", "write it like"]),
        ("-H 'a b: c'", &["--header", "only letters"]),
        ("-H 'a: secret\r\nb: c'", &["not printable ASCII"]),
        ("-H 'a-bin: secret!'", &["base64"]),
        ("-H grpc-timeout:1S", &["use --timeout"]),
        ("-m [1]", &["write an object"]),
        ("--rate 0", &["--rate", "zero"]),
        ("-r NaN", &["--rate"]),
        ("-r 5 --stages 1:1s", &["--rate and --stages"]),
        ("-n 5 --skipFirst 5", &["leaves none"]),
        ("--check response.colur==1", &["the check", "did you mean colour?"]),
        ("--check row.a==1", &["pass --csv"]),
        ("--csv report.json", &["also an input"]),
        ("--csv empty.json", &["needs a header"]),
        ("--find-capacity --threshold goodput>9", &["goodput alone"]),
        (
            "-n 9 --concurrency-schedule line --concurrency-start 1 --concurrency-end 0.2 --concurrency-step -1",
            &["without a caller"],
        ),
        ("-z 10", &["unit"]),
        ("--arrivals poisson", &["need a --rate"]),
        ("--find-capacity", &["--threshold"]),
        ("--threshold Sned:p99<1s", &["mapping.Mapping/Send"]),
        ("--html absent/report.html", &["cannot write absent/report.html"]),
        ("--cacert bad.proto", &["cannot read a PEM certificate from bad.proto"]),
        ("--tls --skipTLS --connect-timeout 5s", &["TLS"]),
    ];
    let without_call = [
        ("--call mapping.Mapping/Sned", &["did you mean mapping.Mapping/Send?"][..]),
        ("--scenario typo.toml", &["typo.toml, line 3", "wieght", "weight"]),
        ("--scenario weight.toml", &["weight.toml, line 2", "greater than 0"]),
        ("--scenario twice.toml", &["twice.toml, line 3", "own name"]),
        ("--scenario alias.toml", &["alias.toml, line 3", "a/b appears twice"]),
        ("--scenario input.toml --html mapping.json", &["mapping.json is also an input"]),
        ("--scenario nameless.toml", &["nameless.toml, line 1", "name is empty"]),
        ("--proto bad.proto", &["bad.proto:2:", "strin"]),
        ("--proto new.proto", &["editions", "reflection", "--protoset"]),
        ("--threshold p99<1s", &["without --call"]),
    ];
    let with_call = with_call.map(|(flags, parts)| (format!("{SEND} {flags}"), parts));
    for (flags, parts) in
        with_call.into_iter().chain(without_call.map(|(flags, parts)| (flags.into(), parts)))
    {
        let output = directory
            .run(&format!("{} --proto mapping.proto --json report.json {flags}", server.address));
        assert_eq!(output.code, 2, "{flags}: {}", output.stderr);
        assert!(
            parts.iter().all(|part| output.stderr.contains(part)),
            "{flags}: {}",
            output.stderr
        );
        assert!(!output.stderr.contains("secret"), "{}", output.stderr);
    }
    assert_eq!(calls.load(Ordering::SeqCst), 0);
    assert_eq!(directory.read("report.json"), "kept");
}

#[test]
fn unreachable_server_is_setup_error() {
    let directory = TestDirectory::new();
    let output =
        directory.run(&format!("unix:absent --proto mapping.proto {SEND} --json report.json"));
    assert_eq!(output.code, 2);
    assert!(output.stderr.contains("cannot connect to unix:absent"), "{}", output.stderr);
    assert!(!directory.path("report.json").exists());
}
