//! Generates the lab's server, for the messages of `raincheck-proto`.

use std::{env, error::Error, fs};

use raincheck_build::{Builder, tonic_prost_build};

fn main() -> Result<(), Box<dyn Error>> {
    let descriptor_path = env::var("DEP_RAINCHECK_PROTO_LAB_DESCRIPTOR_SET")?;
    println!("cargo::rerun-if-changed={descriptor_path}");
    let options = tonic_prost_build::configure()
        .build_client(false)
        .extern_path(".raincheck.lab.v1", "::raincheck_proto::lab");
    Ok(Builder::new(options).compile_descriptor_set(&fs::read(descriptor_path)?)?)
}
