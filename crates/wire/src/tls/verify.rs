//! Certificate verification: a chain to a trusted authority, or an exact match of a trusted
//! certificate.
//!
//! `openssl req -x509` marks its self-signed certificate `CA:TRUE`, which webpki rejects in an
//! end-entity certificate. An exact match needs no chain, since the handshake proves possession of
//! the private key. Its validity period, extended key usage and server name are still checked.

use std::{path::Path, sync::Arc};

use tokio_rustls::rustls::{
    CertificateError, DigitallySignedStruct, DistinguishedName, Error, OtherError, RootCertStore,
    SignatureScheme,
    client::{
        WebPkiServerVerifier,
        danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier},
        verify_server_name,
    },
    pki_types::{CertificateDer, ServerName, UnixTime},
    server::{
        ParsedCertificate, VerifierBuilderError, WebPkiClientVerifier,
        danger::{ClientCertVerified, ClientCertVerifier},
    },
};
use x509_cert::{
    Certificate, TbsCertificate,
    der::{
        Decode,
        oid::{
            ObjectIdentifier,
            db::rfc5280::{ID_KP_CLIENT_AUTH, ID_KP_SERVER_AUTH},
        },
    },
    ext::pkix::{ExtendedKeyUsage, SubjectAltName},
};

use super::{
    error::{TlsError, build_file_error},
    pem::read_certificates,
    provider::find_crypto_provider,
};

/// The certificates that a peer's certificate must chain to, or be one of.
#[derive(Debug)]
pub struct TrustStore {
    roots: Arc<RootCertStore>,
    certificates: Vec<CertificateDer<'static>>,
}

impl TrustStore {
    /// Trusts the certificates in the PEM file at `path`, and no others.
    pub fn from_pem_file(path: &Path) -> Result<Self, TlsError> {
        Self::from_certificates(read_certificates(path)?)
            .map_err(|error| build_file_error("certificate", path, error))
    }

    /// Trusts `certificates`, and no others.
    pub fn from_certificates(certificates: Vec<CertificateDer<'static>>) -> Result<Self, Error> {
        let mut roots = RootCertStore::empty();
        certificates.iter().try_for_each(|certificate| roots.add(certificate.clone()))?;
        Ok(Self { roots: roots.into(), certificates })
    }

    /// Trusts the system's certificates.
    #[cfg(feature = "connect")]
    pub fn from_system() -> Result<Self, TlsError> {
        let certificates = rustls_native_certs::load_native_certs().certs;
        let mut roots = RootCertStore::empty();
        roots.add_parsable_certificates(certificates.iter().cloned());
        if roots.is_empty() {
            return Err(TlsError::NoRoots);
        }
        Ok(Self { roots: roots.into(), certificates })
    }

    /// A verifier of server certificates.
    pub fn into_server_verifier(self) -> Result<Arc<dyn ServerCertVerifier>, TlsError> {
        let builder = WebPkiServerVerifier::builder_with_provider(
            self.roots.clone(),
            find_crypto_provider()?,
        );
        let chain_verifier = builder.build().map_err(convert_builder_error)?;
        Ok(Arc::new(Verifier { chain_verifier, trust_store: self }))
    }

    /// A verifier of client certificates. If `is_required`, a handshake without one fails.
    pub fn into_client_verifier(
        self,
        is_required: bool,
    ) -> Result<Arc<dyn ClientCertVerifier>, TlsError> {
        let builder = WebPkiClientVerifier::builder_with_provider(
            self.roots.clone(),
            find_crypto_provider()?,
        );
        let builder = if is_required { builder } else { builder.allow_unauthenticated() };
        let chain_verifier = builder.build().map_err(convert_builder_error)?;
        Ok(Arc::new(Verifier { chain_verifier, trust_store: self }))
    }

    /// Verifies an `end_entity` whose chain failed with `chain_error`, and returns it decoded.
    fn verify_exact_match(
        &self,
        end_entity: &CertificateDer<'_>,
        chain_error: Error,
        purpose: ObjectIdentifier,
        now: UnixTime,
    ) -> Result<Certificate, Error> {
        if !self.certificates.iter().any(|trusted| trusted == end_entity) {
            return Err(explain_chain_error(chain_error));
        }
        // Rejects unknown critical extensions.
        ParsedCertificate::try_from(end_entity)?;
        let certificate = Certificate::from_der(end_entity).map_err(convert_decode_error)?;
        check_validity(certificate.tbs_certificate(), now)?;
        check_purpose(certificate.tbs_certificate(), purpose)?;
        Ok(certificate)
    }
}

fn check_validity(certificate: &TbsCertificate, time: UnixTime) -> Result<(), CertificateError> {
    let validity = certificate.validity();
    let not_before = UnixTime::since_unix_epoch(validity.not_before.to_unix_duration());
    let not_after = UnixTime::since_unix_epoch(validity.not_after.to_unix_duration());
    if time < not_before {
        Err(CertificateError::NotValidYetContext { time, not_before })
    } else if time > not_after {
        Err(CertificateError::ExpiredContext { time, not_after })
    } else {
        Ok(())
    }
}

fn check_purpose(
    certificate: &TbsCertificate,
    purpose: ObjectIdentifier,
) -> Result<(), CertificateError> {
    match certificate.get_extension().map_err(convert_decode_error)? {
        Some((_, ExtendedKeyUsage(purposes))) if !purposes.contains(&purpose) => {
            Err(CertificateError::InvalidPurpose)
        }
        _ => Ok(()),
    }
}

/// Without subject alternative names the common name applies, as in libpq and gRPC's C core.
/// `openssl req -x509` adds none by default.
fn check_server_name(
    end_entity: &CertificateDer<'_>,
    certificate: &TbsCertificate,
    server_name: &ServerName<'_>,
) -> Result<(), Error> {
    if certificate.get_extension::<SubjectAltName>().map_err(convert_decode_error)?.is_some() {
        return verify_server_name(&ParsedCertificate::try_from(end_entity)?, server_name);
    }
    let common_name = certificate.subject().common_name().map_err(convert_decode_error)?;
    let common_name = common_name.map(|name| name.value().into_owned());
    if common_name.as_ref().is_some_and(|name| name.eq_ignore_ascii_case(&server_name.to_str())) {
        return Ok(());
    }
    let expected = server_name.to_owned();
    let presented = Vec::from_iter(common_name);
    Err(CertificateError::NotValidForNameContext { expected, presented }.into())
}

#[derive(Debug, thiserror::Error)]
#[error(
    "the peer's certificate is marked CA:TRUE and is not itself among the trusted certificates; \
     trust that certificate, or reissue it with basicConstraints=CA:FALSE"
)]
struct UntrustedCaCertificate;

/// Replaces webpki's `CaUsedAsEndEntity`, which names no remedy.
fn explain_chain_error(error: Error) -> Error {
    match &error {
        Error::InvalidCertificate(CertificateError::Other(OtherError(cause)))
            if matches!(cause.downcast_ref(), Some(webpki::Error::CaUsedAsEndEntity)) =>
        {
            Error::Other(OtherError(Arc::new(UntrustedCaCertificate)))
        }
        _ => error,
    }
}

fn convert_decode_error(_: x509_cert::der::Error) -> CertificateError {
    CertificateError::BadEncoding
}

fn convert_builder_error(error: VerifierBuilderError) -> Error {
    Error::General(error.to_string())
}

#[derive(Debug)]
struct Verifier<V: ?Sized> {
    chain_verifier: Arc<V>,
    trust_store: TrustStore,
}

/// Implements the methods that both verifier traits share by delegating to `chain_verifier`.
macro_rules! delegate_signature_verification {
    () => {
        delegate_signature_verification!(verify_tls12_signature);
        delegate_signature_verification!(verify_tls13_signature);

        fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
            self.chain_verifier.supported_verify_schemes()
        }
    };
    ($method:ident) => {
        fn $method(
            &self,
            message: &[u8],
            certificate: &CertificateDer<'_>,
            signature: &DigitallySignedStruct,
        ) -> Result<HandshakeSignatureValid, Error> {
            self.chain_verifier.$method(message, certificate, signature)
        }
    };
}

impl ServerCertVerifier for Verifier<WebPkiServerVerifier> {
    fn verify_server_cert(
        &self,
        end_entity: &CertificateDer<'_>,
        intermediates: &[CertificateDer<'_>],
        server_name: &ServerName<'_>,
        ocsp_response: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, Error> {
        self.chain_verifier
            .verify_server_cert(end_entity, intermediates, server_name, ocsp_response, now)
            .or_else(|error| {
                let certificate = self.trust_store.verify_exact_match(
                    end_entity,
                    error,
                    ID_KP_SERVER_AUTH,
                    now,
                )?;
                check_server_name(end_entity, certificate.tbs_certificate(), server_name)?;
                Ok(ServerCertVerified::assertion())
            })
    }

    delegate_signature_verification!();
}

impl ClientCertVerifier for Verifier<dyn ClientCertVerifier> {
    fn client_auth_mandatory(&self) -> bool {
        self.chain_verifier.client_auth_mandatory()
    }

    fn root_hint_subjects(&self) -> &[DistinguishedName] {
        self.chain_verifier.root_hint_subjects()
    }

    fn verify_client_cert(
        &self,
        end_entity: &CertificateDer<'_>,
        intermediates: &[CertificateDer<'_>],
        now: UnixTime,
    ) -> Result<ClientCertVerified, Error> {
        self.chain_verifier.verify_client_cert(end_entity, intermediates, now).or_else(|error| {
            self.trust_store.verify_exact_match(end_entity, error, ID_KP_CLIENT_AUTH, now)?;
            Ok(ClientCertVerified::assertion())
        })
    }

    delegate_signature_verification!();
}
