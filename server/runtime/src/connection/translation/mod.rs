//! Translates gRPC-Web and plain HTTP to and from calls, over either version of HTTP.
//!
//! This happens outside the user's layers, because the server ends some calls itself: by a refusal,
//! a deadline or a failed hold. A gRPC-Web call therefore reaches the layers as native gRPC, which
//! `tonic-web` passes on unchanged.

mod base64_body;
mod cors;
mod request;
mod response;
mod route_group;

pub(super) use self::{
    base64_body::{Base64Body, decode_base64},
    request::{BodyFormat, Rejection, Translation, check_origin, translate_request},
    response::{ResponseTranslator, Truncated},
};
