//! Certificates, keys and certificate verification for rustls.

mod error;
mod pem;
mod provider;
mod verify;

pub use tokio_rustls::rustls;

pub use self::{
    error::TlsError,
    pem::{parse_certificates, parse_key, read_certificates, read_key},
    provider::find_crypto_provider,
    verify::TrustStore,
};

/// The ALPN protocol identifier of HTTP/2.
pub const ALPN_H2: &[u8] = b"h2";
