//! The server stub that `build.rs` generates.

#![expect(unreachable_pub, reason = "tonic generates public items")]

tonic::include_proto!("raincheck.store.v1");
