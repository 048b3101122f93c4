//! tonic's TLS builder, repeated here because the fields of tonic's own types are private.

use std::{fmt, sync::Arc, time::Duration};

use raincheck_wire::tls::{
    TlsError, TrustStore, parse_certificates, parse_key,
    rustls::{self, KeyLogFile, server::WebPkiClientVerifier},
};

use super::tls::{Tls, build_config};

/// Replaces `tonic::transport::Identity` in a [`ServerTlsConfig`].
#[derive(Clone)]
pub struct Identity {
    chain: Vec<u8>,
    key: Vec<u8>,
}

impl Identity {
    /// A certificate chain and its private key, as PEM text.
    pub fn from_pem(chain: impl AsRef<[u8]>, key: impl AsRef<[u8]>) -> Self {
        Self::from_pem_vec(chain.as_ref().into(), key.as_ref().into())
    }

    /// Like [`from_pem`](Self::from_pem), without a copy.
    pub fn from_pem_vec(chain: Vec<u8>, key: Vec<u8>) -> Self {
        Self { chain, key }
    }
}

impl fmt::Debug for Identity {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Identity").finish_non_exhaustive()
    }
}

/// Replaces `tonic::transport::ServerTlsConfig`, whose settings only tonic can read. It has the same
/// methods.
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct ServerTlsConfig {
    identity: Option<Identity>,
    client_authorities: Option<Vec<u8>>,
    is_client_auth_optional: bool,
    ignores_client_order: bool,
    uses_key_log: bool,
    timeout: Option<Duration>,
}

impl ServerTlsConfig {
    /// A configuration that still needs an [`identity`](Self::identity).
    pub fn new() -> Self {
        Self::default()
    }

    /// Sets the server's certificate and key.
    pub fn identity(self, identity: Identity) -> Self {
        Self { identity: Some(identity), ..self }
    }

    /// Requires a client certificate that is signed by one of `authorities`, which is PEM text or
    /// tonic's `Certificate`.
    pub fn client_ca_root(self, authorities: impl AsRef<[u8]>) -> Self {
        Self { client_authorities: Some(authorities.as_ref().into()), ..self }
    }

    /// Lets a client connect without a certificate, despite [`client_ca_root`](Self::client_ca_root).
    pub fn client_auth_optional(self, is_optional: bool) -> Self {
        Self { is_client_auth_optional: is_optional, ..self }
    }

    /// Chooses the cipher suite by the server's preference instead of the client's.
    pub fn ignore_client_order(self, ignores_client_order: bool) -> Self {
        Self { ignores_client_order, ..self }
    }

    /// Writes session keys to the file that `SSLKEYLOGFILE` names.
    pub fn use_key_log(self) -> Self {
        Self { uses_key_log: true, ..self }
    }

    /// Closes a connection whose handshake takes longer than `timeout`. 10 s by default.
    pub fn timeout(self, timeout: Duration) -> Self {
        Self { timeout: Some(timeout), ..self }
    }

    /// Parses the certificates and the key, as for
    /// [`Control::set_tls_config`](crate::Control::set_tls_config).
    pub fn build(self) -> Result<Tls, TlsError> {
        let Identity { chain, key } = self
            .identity
            .ok_or_else(|| rustls::Error::General("ServerTlsConfig has no identity".into()))?;
        let verifier = match &self.client_authorities {
            None => WebPkiClientVerifier::no_client_auth(),
            Some(text) => TrustStore::from_certificates(parse_certificates(text)?)?
                .into_client_verifier(!self.is_client_auth_optional)?,
        };
        let mut config = build_config(parse_certificates(&chain)?, parse_key(&key)?, verifier)?;
        config.ignore_client_order = self.ignores_client_order;
        if self.uses_key_log {
            config.key_log = Arc::new(KeyLogFile::new());
        }
        let mut tls = Tls::from(config);
        tls.handshake_timeout = self.timeout;
        Ok(tls)
    }
}
