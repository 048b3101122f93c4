//! The endpoint against hand-built frames, against abusive peers, and against the `h2` crate.
//!
//! `.ci/checks/http2.sh` adds a conformance suite and the HPACK data of other encoders.

mod abuse;
mod client;
#[path = "../../examples/echo/service.rs"]
mod echo;
mod h2_peer;
mod raw_peer;
mod server;
