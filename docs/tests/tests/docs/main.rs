//! Tests of the README and the docs. `.ci/checks/doc-blocks.sh` runs their shell and TOML blocks.

mod batching;
mod fragments;
mod links;
mod testing;

use std::fs;

#[test]
fn every_rust_block_is_compiled_or_quotes_an_example() {
    let including_sources = concat!(
        include_str!("batching.rs"),
        include_str!("fragments.rs"),
        include_str!("testing.rs"),
        include_str!("../../examples/first-service.rs"),
        include_str!("../../examples/first-call.rs"),
        // The build script, which .ci/checks/packages.sh runs.
        "first-service-1.rust",
    );
    let strip_whitespace = |text: &str| text.split_whitespace().collect::<String>();
    let examples = strip_whitespace(concat!(
        include_str!("../../../../server/examples/ledger/main.rs"),
        include_str!("../../../../server/store/examples/recipes.rs"),
    ));
    for entry in fs::read_dir(concat!(env!("OUT_DIR"), "/blocks")).unwrap() {
        let path = entry.unwrap().path();
        let name = path.file_name().unwrap().to_str().unwrap();
        if name.ends_with(".rust") || name.ends_with(".diff") {
            let block = strip_whitespace(&fs::read_to_string(&path).unwrap());
            let is_quoted = examples.contains(&block[1..block.len() - 1]);
            assert!(is_quoted || including_sources.contains(name), "add {name} to fragments.rs");
        }
    }
}
