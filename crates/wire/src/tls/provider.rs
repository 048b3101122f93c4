//! Finds the program's cryptography provider. The libraries enable none, since rustls panics in a
//! program that enables two and installs neither.

use std::sync::Arc;

use tokio_rustls::rustls::crypto::CryptoProvider;

use super::error::TlsError;

/// Returns the provider that the program has installed, or else one that it has enabled. Unlike the
/// builders of rustls, it installs none and does not panic.
pub fn find_crypto_provider() -> Result<Arc<CryptoProvider>, TlsError> {
    let installed = CryptoProvider::get_default().cloned();
    installed.or_else(|| enabled::build_provider().map(Arc::new)).ok_or(TlsError::NoProvider)
}

/// `cfg` cannot test another crate's features. A module that rustls has shadows its stand-in here.
#[allow(deprecated, unused_imports, clippy::useless_conversion, reason = "these vary by feature")]
mod enabled {
    use self::{disabled as aws_lc_rs, disabled as ring};
    use tokio_rustls::rustls::crypto::CryptoProvider;

    mod disabled {
        #[allow(dead_code, reason = "unused if both providers are enabled")]
        pub(super) fn default_provider() -> Option<tokio_rustls::rustls::crypto::CryptoProvider> {
            None
        }
    }

    pub(super) fn build_provider() -> Option<CryptoProvider> {
        use tokio_rustls::rustls::crypto::*;
        Option::from(aws_lc_rs::default_provider()).or_else(|| ring::default_provider().into())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn enabled_provider_is_found_and_not_installed() {
        assert!(!find_crypto_provider().unwrap().cipher_suites.is_empty());
        assert!(CryptoProvider::get_default().is_none());
    }
}
