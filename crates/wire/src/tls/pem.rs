//! Reads certificates and private keys from PEM files and PEM text.

use std::path::Path;

use tokio_rustls::rustls::pki_types::{
    CertificateDer, PrivateKeyDer,
    pem::{self, PemObject},
};

use super::error::{TlsError, build_file_error};

/// Reads every certificate in a PEM file, which must hold at least one.
pub fn read_certificates(path: &Path) -> Result<Vec<CertificateDer<'static>>, TlsError> {
    CertificateDer::pem_file_iter(path)
        .and_then(collect_certificates)
        .map_err(|error| build_file_error("certificate", path, error))
}

/// Reads the first private key in a PEM file.
pub fn read_key(path: &Path) -> Result<PrivateKeyDer<'static>, TlsError> {
    PrivateKeyDer::from_pem_file(path).map_err(|error| build_file_error("private key", path, error))
}

/// Parses every certificate in `text`, which must hold at least one.
pub fn parse_certificates(text: &[u8]) -> Result<Vec<CertificateDer<'static>>, TlsError> {
    collect_certificates(CertificateDer::pem_slice_iter(text))
        .map_err(|error| TlsError::Pem { content_kind: "certificate", reason: error.to_string() })
}

/// Parses the first private key in `text`.
pub fn parse_key(text: &[u8]) -> Result<PrivateKeyDer<'static>, TlsError> {
    PrivateKeyDer::from_pem_slice(text)
        .map_err(|error| TlsError::Pem { content_kind: "private key", reason: error.to_string() })
}

fn collect_certificates(
    certificates: impl Iterator<Item = Result<CertificateDer<'static>, pem::Error>>,
) -> Result<Vec<CertificateDer<'static>>, pem::Error> {
    let certificates = certificates.collect::<Result<Vec<_>, _>>()?;
    if certificates.is_empty() { Err(pem::Error::NoItemsFound) } else { Ok(certificates) }
}
