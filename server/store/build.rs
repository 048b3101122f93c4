//! Generates the store's server, for the messages of `raincheck-proto`.

use std::{env, error::Error, fs};

use raincheck_build::{Builder, tonic_prost_build};

/// The requests of these methods have no repeated field for `StoreCodec` to count.
const DIRECT_METHODS: [&str; 6] = ["/Get", "/Put", "/Delete", "/Increment", "/List", "/Wait"];

fn main() -> Result<(), Box<dyn Error>> {
    let descriptor_path = env::var("DEP_RAINCHECK_PROTO_STORE_DESCRIPTOR_SET")?;
    println!("cargo::rerun-if-changed={descriptor_path}");
    let options = tonic_prost_build::configure()
        .build_client(false)
        .codec_path("crate::codec::StoreCodec")
        .extern_path(".raincheck.store.v1", "::raincheck_proto::store");
    Builder::new(options)
        .direct_methods(|name| DIRECT_METHODS.iter().any(|method| name.ends_with(method)))
        .compile_descriptor_set(&fs::read(descriptor_path)?)?;
    Ok(())
}
