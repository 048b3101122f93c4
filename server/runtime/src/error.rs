//! The error of starting or running a server.

use std::{io, net::SocketAddr};

/// Why a server could not start or keep serving.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// A setting has an invalid value.
    #[error("{0}")]
    InvalidSetting(String),
    /// The address could not be listened on.
    #[error("cannot listen on {0}")]
    Listen(SocketAddr, #[source] io::Error),
    /// The server's threads could not be started.
    #[error("cannot start the server's threads")]
    Threads(#[source] io::Error),
    /// The protobuf descriptors for reflection could not be decoded.
    #[error("cannot decode the protobuf descriptors for reflection")]
    Reflection(#[from] tonic_reflection::server::Error),
    /// The cause that was passed to [`Control::fail`](crate::Control::fail).
    #[error("{0}")]
    Failed(String),
}
