//! Fetches a schema from a server through gRPC server reflection.

mod call;
mod client;
mod response;

pub(crate) use client::ReflectionClient;
pub(crate) use response::{decode_first_response, get_encoded_files, get_error};
