//! The usual build script of a tonic service, with protox in place of `protoc`.

use std::{env, error::Error, fs, path::Path};

fn main() -> Result<(), Box<dyn Error>> {
    println!("cargo::rerun-if-changed=examples.proto");
    let mut compiler = protox::Compiler::new(["."])?;
    compiler.open_file("examples.proto")?;
    let descriptors = Path::new(&env::var("OUT_DIR")?).join("examples.bin");
    fs::write(descriptors, compiler.encode_file_descriptor_set())?;
    Ok(tonic_prost_build::compile_fds(compiler.file_descriptor_set())?)
}
