//! The error of TLS configuration.

use std::path::{Path, PathBuf};

use tokio_rustls::rustls;

/// Why TLS could not be set up.
#[derive(Debug, thiserror::Error)]
pub enum TlsError {
    /// A PEM file is missing, unreadable or lacks the expected content.
    #[error("cannot read a PEM {content_kind} from {}: {reason}", path.display())]
    File {
        /// The expected content, such as `certificate`.
        content_kind: &'static str,
        /// The file's path.
        path: PathBuf,
        /// The underlying error.
        reason: String,
    },
    /// PEM text lacks the expected content.
    #[error("cannot parse a PEM {content_kind}: {reason}")]
    Pem {
        /// The expected content, such as `certificate`.
        content_kind: &'static str,
        /// The underlying error.
        reason: String,
    },
    /// The program has enabled no cryptography provider, or has enabled two and installed neither.
    #[error(
        "TLS needs a crypto provider: enable the feature tls-ring or tls-aws-lc of tonic, \
         or call rustls::crypto::CryptoProvider::install_default first"
    )]
    NoProvider,
    /// The system trusts no certificate authority.
    #[error("this system has no trusted certificate authorities; specify one in a PEM file")]
    NoRoots,
    /// rustls rejected the settings, for example a key that does not match the certificate.
    #[error("invalid TLS settings: {0}")]
    Settings(#[from] rustls::Error),
}

pub(super) fn build_file_error(
    content_kind: &'static str,
    path: &Path,
    error: impl ToString,
) -> TlsError {
    TlsError::File { content_kind, path: path.to_owned(), reason: error.to_string() }
}
