//! TLS and mTLS, by rustls.

use std::{path::Path, sync::Arc, time::Duration};

use parking_lot::Mutex;
use raincheck_wire::tls::{
    ALPN_H2, TlsError, TrustStore, find_crypto_provider, read_certificates, read_key, rustls,
};
use rustls::{
    ServerConfig,
    pki_types::{CertificateDer, PrivateKeyDer},
    server::{WebPkiClientVerifier, danger::ClientCertVerifier},
};

const ALPN_HTTP1: &[u8] = b"http/1.1";

/// A server's TLS configuration. See [`Server::tls_config`](crate::Server::tls_config).
#[derive(Clone, Debug)]
pub struct Tls {
    http2_config: Arc<ServerConfig>,
    /// The same, except that it also offers HTTP/1.1.
    http1_config: Arc<ServerConfig>,
    pub(crate) handshake_timeout: Option<Duration>,
}

/// Whether clients present certificates, and the PEM file of the authorities that sign them. The
/// file may also contain a client's own certificate, such as a self-signed one.
#[derive(Clone, Copy, Debug)]
pub enum ClientCertificates<'a> {
    /// No client certificate is requested.
    Ignored,
    /// A client may connect without a certificate, for example with a token or for a health check.
    Optional(&'a Path),
    /// The handshake fails without a client certificate.
    Required(&'a Path),
}

impl Tls {
    /// Reads a certificate chain and its key.
    pub fn from_pem_files(
        certificate: &Path,
        key: &Path,
        clients: ClientCertificates<'_>,
    ) -> Result<Self, TlsError> {
        let load_verifier =
            |path, is_required| TrustStore::from_pem_file(path)?.into_client_verifier(is_required);
        let verifier = match clients {
            ClientCertificates::Ignored => WebPkiClientVerifier::no_client_auth(),
            ClientCertificates::Optional(path) => load_verifier(path, false)?,
            ClientCertificates::Required(path) => load_verifier(path, true)?,
        };
        Ok(build_config(read_certificates(certificate)?, read_key(key)?, verifier)?.into())
    }

    pub(crate) fn into_config(self, accepts_http1: bool) -> Arc<ServerConfig> {
        if accepts_http1 { self.http1_config } else { self.http2_config }
    }
}

pub(super) fn build_config(
    chain: Vec<CertificateDer<'static>>,
    key: PrivateKeyDer<'static>,
    verifier: Arc<dyn ClientCertVerifier>,
) -> Result<ServerConfig, TlsError> {
    Ok(ServerConfig::builder_with_provider(find_crypto_provider()?)
        .with_safe_default_protocol_versions()?
        .with_client_cert_verifier(verifier)
        .with_single_cert(chain, key)?)
}

impl From<ServerConfig> for Tls {
    fn from(mut config: ServerConfig) -> Self {
        config.alpn_protocols = vec![ALPN_H2.into()];
        let http2_config = Arc::new(config.clone());
        config.alpn_protocols.push(ALPN_HTTP1.into());
        Self { http2_config, http1_config: Arc::new(config), handshake_timeout: None }
    }
}

/// The TLS configuration for new connections, which can be replaced while the server runs.
#[derive(Default)]
pub(crate) struct SharedTlsConfig(Mutex<Option<Tls>>);

impl SharedTlsConfig {
    /// Returns `None` if the server accepts plaintext.
    pub(crate) fn get(&self) -> Option<Tls> {
        self.0.lock().clone()
    }

    pub(crate) fn set(&self, tls: Tls) {
        *self.0.lock() = Some(tls);
    }
}
