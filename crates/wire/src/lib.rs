//! gRPC wire formats, TLS, trace context and the client connector, shared by Raincheck's crates.

#[cfg(feature = "trace")]
pub mod baggage;
#[cfg(feature = "connect")]
pub mod connect;
pub mod deadline;
pub mod duration;
#[cfg(feature = "http2")]
pub mod fields;
#[cfg(feature = "frames")]
#[doc(hidden)]
pub mod frames;
pub mod framing;
pub mod idempotency;
pub mod lookup;
pub mod refusal;
#[cfg(feature = "status")]
pub mod response;
#[cfg(feature = "http2")]
pub mod socket_io;
#[cfg(feature = "status")]
pub mod status;
pub mod text;
pub mod timeout;
#[cfg(feature = "tls")]
pub mod tls;
pub mod token;
#[cfg(feature = "trace")]
pub mod trace;
