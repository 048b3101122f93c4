//! Builds a server from the other modules, accepts its connections and drains it.
//!
//! `builder.rs`, `grpc_web.rs`, `hooks.rs`, `middleware_settings.rs`, `tls.rs` and `transport.rs`
//! hold the builder methods. `serve.rs` starts the threads and runs the accept loop. `router.rs`
//! selects the service for a call.

mod builder;
mod connection_limit;
mod generated;
mod grpc_web;
mod health;
mod heap;
mod hooks;
mod middleware_settings;
mod reflection;
mod router;
mod serve;
mod tls;
mod tonic_middleware;
mod transport;

pub use serve::listen;

pub use self::{builder::Server, generated::GeneratedService, router::Router, tls::TlsSource};
