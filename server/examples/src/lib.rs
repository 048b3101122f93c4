//! The code that tonic generates for the examples.
#![allow(missing_docs)]

tonic::include_proto!("examples");

pub const FILE_DESCRIPTOR_SET: &[u8] = tonic::include_file_descriptor_set!("examples");
