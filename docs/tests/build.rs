//! Writes each fenced block to `OUT_DIR/blocks/PAGE-N.LANGUAGE`, counting by page and language.
//!
//! Doctests would need hidden lines around each fragment, which Markdown viewers show.

use std::{collections::HashMap, env, error::Error, fs, path::PathBuf};

fn main() -> Result<(), Box<dyn Error>> {
    println!("cargo::rerun-if-changed=../../README.md");
    println!("cargo::rerun-if-changed=../../docs");
    let output_directory = PathBuf::from(env::var("OUT_DIR")?);
    let blocks_directory = output_directory.join("blocks");
    if blocks_directory.exists() {
        fs::remove_dir_all(&blocks_directory)?;
    }
    fs::create_dir(&blocks_directory)?;

    let mut pages = vec![PathBuf::from("../../README.md")];
    for entry in fs::read_dir("../../docs")? {
        pages.push(entry?.path());
    }
    for page in pages.iter().filter(|page| page.extension() == Some("md".as_ref())) {
        let name = page.file_stem().ok_or("page path has no file stem")?.display();
        let text = fs::read_to_string(page)?;
        let mut counts = HashMap::new();
        for block in text.split("```").skip(1).step_by(2) {
            let (language, code) = block.split_once('\n').ok_or("fenced block has no newline")?;
            let number = counts.entry(language).and_modify(|count| *count += 1).or_insert(1);
            let code = match language {
                // `include!` takes items or one expression.
                "rust" if !code.contains("fn main(") && !code.starts_with("#[tokio::test") => {
                    format!("{{\n{code}}}")
                }
                "diff" => format!("{{\n{}\n}}", apply_diff(code)),
                _ => code.to_owned(),
            };
            fs::write(blocks_directory.join(format!("{name}-{number}.{language}")), code)?;
        }
    }

    Ok(raincheck_build::compile(["first-service-1.proto"], [&blocks_directory])?)
}

/// Returns the code that results from `diff`.
fn apply_diff(diff: &str) -> String {
    let retained_lines = diff.lines().filter(|line| !line.starts_with('-'));
    retained_lines.map(|line| line.trim_start_matches('+')).collect::<Vec<_>>().join("\n")
}
