//! Messages, clients and servers generated from Raincheck's `.proto` files.

/// The package `raincheck.lab.v1`: calls that cost whatever the caller asks for.
pub mod lab {
    tonic::include_proto!("raincheck.lab.v1");

    /// The encoded descriptors of this package, for reflection.
    pub const FILE_DESCRIPTOR_SET: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/lab.binpb"));
}

/// The package `raincheck.store.v1`: the durable key-value store.
pub mod store {
    tonic::include_proto!("raincheck.store.v1");

    /// The encoded descriptors of this package, for reflection.
    pub const FILE_DESCRIPTOR_SET: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/store.binpb"));
}
