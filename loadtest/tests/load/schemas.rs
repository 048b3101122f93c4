//! Loading the schema from files, descriptor sets and reflection.

use prost::Message;
use prost_types::FileDescriptorProto;
use raincheck_wire::framing::frame_message;

use crate::support::{
    PROTOS, TestDirectory, get_call_counts,
    mock::{self, Call, Limits},
    shapes::{Reflection, Shapes},
};

#[test]
fn reflection_v1_and_v1alpha_list_and_call_methods() {
    for version in [Reflection::V1, Reflection::V1Alpha] {
        let directory = TestDirectory::new();
        let (server, _) = Shapes::start(version);
        let listed = directory.run(&server.address).stdout;
        assert!(
            listed.contains(
                "test.Shapes/Upload  (stream test.TestMessage) returns (test.TestMessage)"
            ),
            "{listed}"
        );
        directory.run(&format!(
            "{} --call test.Shapes/Unary -d {{}} -n 3 --json report.json",
            server.address
        ));
        assert_eq!(get_call_counts(&directory.read_report()), [3, 3, 0, 0]);
        let error = directory.run(&format!("{} --call Shapes/Unary", server.address)).stderr;
        assert!(error.contains("did you mean test.Shapes/Unary?"), "{error}");
    }
    let (server, _) = Shapes::start(Reflection::None);
    let error = TestDirectory::new().run(&server.address).stderr;
    assert!(
        error.contains("pass --proto or --protoset: the server does not support reflection"),
        "{error}"
    );
}

fn encode_delimited(number: u32, content: &[u8]) -> Vec<u8> {
    let mut field = Vec::new();
    prost::encoding::bytes::encode(number, &content.to_vec(), &mut field);
    field
}

#[test]
fn reflection_tolerates_missing_duplicate_and_misnamed_imports() {
    let directory = TestDirectory::new();
    directory.write("main.proto", r#"syntax = "proto3"; import "types.proto"; import "google/protobuf/any.proto";
        service S { rpc M(Request) returns (Request); } message Request { Part part = 1; google.protobuf.Any any = 2; }"#);
    directory.write("types.proto", r#"syntax = "proto3"; message Part { int32 size = 1; }"#);
    directory.write("unrelated.proto", r#"syntax = "proto3"; message Extra { int32 size = 1; }"#);
    let files =
        protox::compile(["main.proto", "unrelated.proto"], [directory.path("")]).unwrap().file;
    let file = |name: &str| files.iter().find(|file| file.name() == name).unwrap().clone();
    let mut main = file("main.proto");
    main.dependency.push("only/for/options.proto".into());
    let misnamed =
        FileDescriptorProto { name: Some("other/types.proto".into()), ..file("types.proto") };
    let responses = [
        ("S", vec![main.clone(), main]),
        ("Part", vec![misnamed]),
        ("Extra", vec![file("unrelated.proto")]),
    ];

    let (server, _) = mock::start(Limits::default(), move |mut call: Call| {
        let responses = responses.clone();
        async move {
            let request = call.request.body_mut().data().await.unwrap().unwrap();
            let files = responses
                .iter()
                .find(|(symbol, _)| request[5..] == encode_delimited(4, symbol.as_bytes()));
            let files = files
                .iter()
                .flat_map(|(_, files)| files)
                .flat_map(|file| encode_delimited(1, &file.encode_to_vec()));
            let response = encode_delimited(4, &files.collect::<Vec<_>>());
            call.respond(&frame_message(&response, false), true);
        }
    });
    let data = r#"{"any":{"@type":"x/Extra","size":2},"part":{"size":1}}"#;
    let output = directory.run(&format!("{} --call S/M --dry-run -n 1 -d {data}", server.address));
    assert_eq!(
        output.stdout.trim(),
        format!(r#"{{"call":"S/M","data":{data}}}"#),
        "{}",
        output.stderr
    );
}

#[test]
fn descriptor_set_supports_editions() {
    let directory = TestDirectory::new();
    let mut file = protox::compile(["shapes.proto"], [PROTOS]).unwrap().file.remove(0);
    file.syntax = Some("editions".into());
    let mut message = file.message_type.remove(0);
    // `string text = 1 [features.field_presence = LEGACY_REQUIRED]`
    let text = [
        message.field.remove(0).encode_to_vec(),
        encode_delimited(8, &encode_delimited(21, &[8, 3])),
    ]
    .concat();
    let message = [message.encode_to_vec(), encode_delimited(2, &text)].concat();
    directory.write(
        "set",
        encode_delimited(1, &[file.encode_to_vec(), encode_delimited(4, &message)].concat()),
    );

    let run = |data: &str| {
        directory.run(&format!(
            "unix:unused --protoset set --call test.Shapes/Unary --dry-run -d {data}"
        ))
    };
    assert!(run(r#"{"text":"a","count":0}"#).stdout.contains(r#"{"count":0,"text":"a"}"#));
    assert!(run("{}").stderr.contains("the required field test.TestMessage.text is missing"));
}

#[test]
fn field_names_may_differ_only_in_underscores() {
    let directory = TestDirectory::new();
    let mut set = protox::compile(["shapes.proto"], [PROTOS]).unwrap();
    let text = &mut set.file[0].message_type[0].field[0];
    text.name = Some("_count".into());
    text.json_name = Some("Count".into());
    directory.write("set", set.encode_to_vec());
    let flags = r#"--protoset set --call test.Shapes/Unary --dry-run -d {"_count":"a","count":2}"#;
    let output = directory.run(&format!("unix:unused {flags}"));
    assert!(
        output.stdout.contains(r#"{"Count":"a","count":2}"#),
        "{}{}",
        output.stdout,
        output.stderr
    );
}

#[test]
fn imports_resolve_in_ancestors_and_import_paths() {
    let directory = TestDirectory::new();
    directory.write("api/a/v1/a.proto", r#"syntax = "proto3"; import "a/v1/b.proto"; import "c.proto"; service A { rpc M(B) returns (C); }"#);
    directory.write("api/a/v1/b.proto", "\u{feff}syntax = \"proto3\"; message B {}");
    directory.write("vendor/c.proto", r#"syntax = "proto3"; message C {}"#);
    let output =
        directory.run("--proto api/a/v1/a.proto --proto api/a/v1/b.proto --import-path vendor");
    assert_eq!(output.stdout, "A/M  (B) returns (C)\n", "{}", output.stderr);

    let error = directory.run("--proto api/a/v1/a.proto").stderr;
    for part in ["a.proto:1:", "import 'c.proto' not found", "api/a/v1, ", "--import-path"] {
        assert!(error.contains(part), "{error}");
    }
}

#[test]
fn reflection_reports_error_response() {
    for (code, expected) in [(7, "returned PERMISSION_DENIED: not for you"), (5, "lists S, but")] {
        let (server, _) = mock::start(Limits::default(), move |mut call: Call| async move {
            let request = call.request.body_mut().data().await.unwrap().unwrap();
            let response = match request[5..] == encode_delimited(7, b"*") {
                true => encode_delimited(6, &encode_delimited(1, &encode_delimited(1, b"S"))),
                false => encode_delimited(
                    7,
                    &[vec![8, code], encode_delimited(2, b"not for you")].concat(),
                ),
            };
            call.respond(&frame_message(&response, false), true);
        });
        let error = TestDirectory::new().run(&format!("{} --call S/M", server.address)).stderr;
        assert!(error.contains(expected) && error.contains("not for you"), "{error}");
    }
}

#[test]
fn files_may_define_identical_types() {
    let directory = TestDirectory::new();
    for (service, field) in [("A", "int32"), ("B", "int32"), ("C", "string")] {
        let service_text = format!("service {service} {{ rpc M(Id) returns (Id); }}");
        let text = format!("syntax = 'proto3'; message Id {{ {field} id = 1; }} {service_text}");
        directory.write(&format!("{service}.proto"), text);
    }
    let output = directory.run("--proto A.proto --proto B.proto");
    assert_eq!(
        output.stdout, "A/M  (Id) returns (Id)\nB/M  (Id) returns (Id)\n",
        "{}",
        output.stderr
    );
    let error = directory.run("--proto A.proto --proto C.proto").stderr;
    assert!(error.contains("A.proto and C.proto define Id differently"), "{error}");
}

#[test]
fn conflicting_nested_type_is_rejected() {
    let directory = TestDirectory::new();
    let write = |name: &str, values: &str, rest: &str| {
        let message = format!("message Id {{ enum Kind {{ {values} }} Kind kind = 1; }}");
        directory.write(name, format!("syntax = 'proto3'; {message} {rest}"));
    };
    write("a.proto", "READ = 0; DELETE = 1;", "service A { rpc M(Id) returns (Id); }");
    write("b.proto", "DELETE = 0; READ = 1;", "");
    let output = directory.run("--proto a.proto --proto b.proto");
    assert!(output.stderr.contains("define Id differently"), "{}", output.stderr);
}

#[test]
fn malformed_descriptors_do_not_panic() {
    let run = |corrupt: fn(&mut FileDescriptorProto)| {
        let directory = TestDirectory::new();
        let mut set = protox::compile(["mapping.proto"], [PROTOS]).unwrap();
        corrupt(set.file.last_mut().unwrap());
        directory.write("set", set.encode_to_vec());
        directory.run("--protoset set")
    };
    let error = run(|file| file.message_type[0].nested_type[0].field.truncate(1)).stderr;
    assert!(error.contains("ByNameEntry lacks a valid key or value"), "{error}");
    let error = run(|file| file.syntax = Some("proto4".into())).stderr;
    assert!(error.contains("unknown syntax \"proto4\""), "{error}");
    assert_eq!(
        run(|file| file.message_type[0].field[7].default_value = Some(r"\777".into())).code,
        0
    );
}

#[test]
fn comments_may_have_any_encoding() {
    let directory = TestDirectory::new();
    let source = directory.read("shapes.proto");
    directory
        .write("latin1.proto", [b"// caf\xe9\n/* \x93\xfa\x96{ */", source.as_bytes()].concat());
    let mut set = prost::Message::encode_to_vec(
        &protox::compile(["shapes.proto"], [crate::support::PROTOS]).unwrap(),
    );
    let comment_offset = set.windows(10).position(|bytes| bytes == b"One method").unwrap();
    set[comment_offset] = 0xe9;
    directory.write("latin1.binpb", set);
    for flag in ["--proto latin1.proto", "--protoset latin1.binpb"] {
        let output = directory.run(flag);
        assert!(output.stdout.contains("test.Shapes/Unary"), "{flag}: {}", output.stderr);
    }
}
