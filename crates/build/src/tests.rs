//! Tests the choice of methods and the reading of files. The server's tests run generated code.

use std::fs;

use super::{Builder, sources::compile_files};

const SOURCE: &str = r#"syntax = "proto3";
package shop;
import "google/protobuf/empty.proto";
// Café
service Shop {
  rpc Buy(google.protobuf.Empty) returns (google.protobuf.Empty);
  rpc Sell(google.protobuf.Empty) returns (google.protobuf.Empty);
  rpc Watch(google.protobuf.Empty) returns (stream google.protobuf.Empty);
}
"#;

fn compile_source(source: &[u8]) -> Result<Vec<u8>, super::Error> {
    let directory = tempfile::tempdir().unwrap();
    fs::write(directory.path().join("shop.proto"), source).unwrap();
    compile_files([directory.path().join("shop.proto")], [directory.path()])
}

/// Returns the methods that have a direct entry point, or `None` if there is no server.
fn list_direct_methods(mut builder: Builder) -> Option<Vec<&'static str>> {
    let directory = tempfile::tempdir().unwrap();
    builder.options = builder.options.out_dir(directory.path());
    builder
        .generate_code(&compile_source(SOURCE.as_bytes()).unwrap(), directory.path().into())
        .unwrap();
    let code = fs::read_to_string(directory.path().join("shop.rs")).unwrap();
    let (_, table) = code.split_once("GeneratedService")?;
    Some(
        ["Buy", "Sell", "Watch"]
            .into_iter()
            .filter(|name| table.contains(&format!("\"/shop.Shop/{name}\"")))
            .collect(),
    )
}

#[test]
fn only_unary_methods_with_the_prost_codec_are_direct_by_default() {
    let options = tonic_prost_build::configure;
    let with_codec = || Builder::new(options().codec_path("crate::JsonCodec"));
    assert_eq!(list_direct_methods(Builder::new(options())), Some(vec!["Buy", "Sell"]));
    assert_eq!(list_direct_methods(with_codec()), Some(vec![]));
    assert_eq!(
        list_direct_methods(with_codec().direct_methods(|name| name != "shop.Shop/Buy")),
        Some(vec!["Sell"])
    );
    assert_eq!(list_direct_methods(Builder::new(options().build_server(false))), None);
}

#[test]
fn source_may_have_a_byte_order_mark_or_a_latin1_comment() {
    let expected = compile_source(SOURCE.as_bytes()).unwrap();
    assert_eq!(compile_source(format!("\u{feff}{SOURCE}").as_bytes()).unwrap(), expected);
    let latin1: Vec<_> = SOURCE.chars().map(|character| character as u8).collect();
    assert!(compile_source(&latin1).is_ok());
}

#[test]
fn error_names_the_file_and_line() {
    let error = compile_source(SOURCE.replace("rpc Sell(google", "rpc Sell(goggle").as_bytes())
        .unwrap_err();
    assert!(format!("{error:?}").starts_with("shop.proto:7:"), "{error:?}");
}
