//! Generates code with protox, so that building needs no `protoc`.

use std::{env, error::Error, fs, path::PathBuf};

fn main() -> Result<(), Box<dyn Error>> {
    println!("cargo::rerun-if-changed=raincheck");
    let out_dir = PathBuf::from(env::var("OUT_DIR")?);
    for name in ["lab", "store"] {
        let mut compiler = protox::Compiler::new(["."])?;
        compiler.include_imports(true).include_source_info(true);
        compiler.open_file(format!("raincheck/{name}/v1/{name}.proto"))?;
        let descriptor_path = out_dir.join(format!("{name}.binpb"));
        fs::write(&descriptor_path, compiler.encode_file_descriptor_set())?;
        // For the build script of a crate that generates a server with its own codec.
        println!("cargo::metadata={name}_descriptor_set={}", descriptor_path.display());
        tonic_prost_build::configure().bytes(".").compile_fds(compiler.file_descriptor_set())?;
    }
    Ok(())
}
