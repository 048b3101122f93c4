//! Authenticates calls by bearer token or client certificate.
//!
//! [`Credentials::authenticate`] is meant for a [`raincheck::Server::authenticate`] hook. It
//! returns the call's [`Principal`], whose permissions the service then checks.

mod credentials;
mod principal;

pub use crate::{credentials::Credentials, principal::Principal};
