use std::{fs, path::PathBuf, sync::Arc, time::SystemTime};

use parking_lot::Mutex;

use crate::tls::{
    self, TlsError, TrustStore,
    rustls::{
        ClientConfig, DigitallySignedStruct, Error, SignatureScheme,
        client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier},
        crypto::{WebPkiSupportedAlgorithms, verify_tls12_signature, verify_tls13_signature},
        pki_types::{CertificateDer, ServerName, UnixTime},
    },
};

/// A client's TLS settings. The default trusts the system's certificate authorities.
///
/// A file that changes is read again for the next connection.
#[derive(Clone, Debug, Default)]
pub struct TlsOptions {
    /// A PEM file of certificate authorities to trust instead of the system's. It may contain the
    /// server's own certificate, such as a self-signed one.
    pub authorities: Option<PathBuf>,
    /// The PEM files of the client's certificate chain and private key, for mutual TLS.
    pub identity: Option<(PathBuf, PathBuf)>,
    /// The name to verify in the server's certificate, instead of the authority's host.
    pub server_name: Option<String>,
    /// Accepts any certificate, so anyone on the network path can impersonate the server.
    pub skip_verify: bool,
}

impl TlsOptions {
    /// Reads the files and builds a configuration that offers HTTP/2 by ALPN.
    pub fn config(&self) -> Result<ClientConfig, TlsError> {
        let provider = tls::find_crypto_provider()?;
        let algorithms = provider.signature_verification_algorithms;
        let builder =
            ClientConfig::builder_with_provider(provider).with_safe_default_protocol_versions()?;
        let verifier: Arc<dyn ServerCertVerifier> = match &self.authorities {
            _ if self.skip_verify => Arc::new(NoCertificateVerifier(algorithms)),
            Some(path) => TrustStore::from_pem_file(path)?.into_server_verifier()?,
            None => TrustStore::from_system()?.into_server_verifier()?,
        };
        let builder = builder.dangerous().with_custom_certificate_verifier(verifier);
        let mut config = match &self.identity {
            Some((chain, key)) => builder
                .with_client_auth_cert(tls::read_certificates(chain)?, tls::read_key(key)?)?,
            None => builder.with_no_client_auth(),
        };
        config.alpn_protocols = vec![tls::ALPN_H2.into()];
        Ok(config)
    }

    fn modification_times(&self) -> Vec<Option<SystemTime>> {
        let identity = self.identity.iter().flat_map(|(chain, key)| [chain, key]);
        let files = self.authorities.iter().chain(identity);
        files.map(|path| fs::metadata(path).and_then(|file| file.modified()).ok()).collect()
    }
}

/// A configuration that is reloaded when its files change, so that certificates can be rotated.
pub struct ReloadingTlsConfig {
    options: TlsOptions,
    loaded: Mutex<(Vec<Option<SystemTime>>, Arc<ClientConfig>)>,
}

impl ReloadingTlsConfig {
    /// Reads the files that `options` names.
    pub fn new(options: TlsOptions) -> Result<Self, TlsError> {
        let loaded = Mutex::new((options.modification_times(), Arc::new(options.config()?)));
        Ok(Self { options, loaded })
    }

    /// Returns the configuration, reloading it if a file has changed. The last valid one is
    /// retained while the files are invalid, as when a certificate has been replaced but its key
    /// has not.
    pub fn current(&self) -> Arc<ClientConfig> {
        let mut loaded = self.loaded.lock();
        let times = self.options.modification_times();
        if times != loaded.0
            && let Ok(config) = self.options.config()
        {
            *loaded = (times, Arc::new(config));
        }
        loaded.1.clone()
    }
}

#[derive(Debug)]
struct NoCertificateVerifier(WebPkiSupportedAlgorithms);

impl ServerCertVerifier for NoCertificateVerifier {
    fn verify_server_cert(
        &self,
        _: &CertificateDer<'_>,
        _: &[CertificateDer<'_>],
        _: &ServerName<'_>,
        _: &[u8],
        _: UnixTime,
    ) -> Result<ServerCertVerified, Error> {
        Ok(ServerCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        verify_tls12_signature(message, certificate, signature, &self.0)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        verify_tls13_signature(message, certificate, signature, &self.0)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.0.supported_schemes()
    }
}
