//! Generates the test service.

fn main() -> Result<(), Box<dyn std::error::Error>> {
    println!("cargo::rerun-if-changed=testing.proto");
    Ok(tonic_prost_build::compile_fds(protox::compile(["testing.proto"], ["."])?)?)
}
