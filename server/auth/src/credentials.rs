//! Maps a call's bearer token or client certificate to its principal.

use std::collections::HashMap;

use anyhow::bail;
use http::{HeaderValue, header::AUTHORIZATION, request::Parts};
use raincheck::rustls::pki_types::CertificateDer;
use ring::digest::{SHA256, digest};
use tonic::{
    Status,
    transport::server::{TcpConnectInfo, TlsConnectInfo, UdsConnectInfo},
};
use webpki::EndEntityCert;

use crate::principal::Principal;

/// The tokens and certificate names that a server accepts, each with its principal.
pub struct Credentials {
    /// Keyed by SHA-256 digest, so that lookup timing does not reveal a matching token prefix.
    tokens: HashMap<[u8; 32], Principal>,
    /// Keyed by subject alternative name.
    certificates: HashMap<String, Principal>,
    trusts_every_certificate: bool,
}

impl Credentials {
    /// With `trusts_every_certificate`, any verified client certificate has all permissions.
    pub fn new(trusts_every_certificate: bool) -> Self {
        Self { tokens: HashMap::new(), certificates: HashMap::new(), trusts_every_certificate }
    }

    /// Registers a token. Fails if `text` is not a valid token, or is already registered.
    pub fn add_token(&mut self, text: &str, principal: &Principal) -> anyhow::Result<()> {
        let token = raincheck_wire::token::parse(text)?;
        if let Some(other) = self.tokens.insert(hash_token(token.as_bytes()), principal.clone()) {
            bail!("{} has the same token", other.caller());
        }
        Ok(())
    }

    /// Registers `name`, a URI or DNS subject alternative name. Fails if it is already registered.
    pub fn add_certificate(&mut self, name: &str, principal: &Principal) -> anyhow::Result<()> {
        if let Some(other) = self.certificates.insert(name.into(), principal.clone()) {
            bail!("{} has the same certificate", other.caller());
        }
        Ok(())
    }

    /// Returns the principal of a request. A token takes precedence over a client certificate,
    /// which may belong to a proxy that serves many callers.
    pub fn authenticate(&self, parts: &Parts) -> Result<Principal, Status> {
        if let Some(header) = parts.headers.get(AUTHORIZATION) {
            return self.authenticate_token(header);
        }
        let extensions = &parts.extensions;
        let chain = (extensions.get().and_then(TlsConnectInfo::<TcpConnectInfo>::peer_certs))
            .or_else(|| extensions.get().and_then(TlsConnectInfo::<UdsConnectInfo>::peer_certs));
        match chain.as_ref().and_then(|chain| chain.first()) {
            Some(certificate) => self.authenticate_certificate(certificate),
            None => Err(Status::unauthenticated(
                "this server needs a bearer token or a client certificate",
            )),
        }
    }

    fn authenticate_token(&self, header: &HeaderValue) -> Result<Principal, Status> {
        let token = match header.as_bytes().split_at_checked("Bearer ".len()) {
            Some((scheme, token)) if scheme.eq_ignore_ascii_case(b"Bearer ") => token.trim_ascii(),
            _ => return Err(Status::unauthenticated("authorization must be \"Bearer TOKEN\"")),
        };
        let principal = self.tokens.get(&hash_token(token)).cloned();
        principal.ok_or_else(|| Status::unauthenticated("this server does not know the token"))
    }

    /// The TLS handshake has already verified `certificate`.
    fn authenticate_certificate(
        &self,
        certificate: &CertificateDer<'_>,
    ) -> Result<Principal, Status> {
        let certificate = EndEntityCert::try_from(certificate)
            .map_err(|_| Status::unauthenticated("the client certificate cannot be read"))?;
        let names = || certificate.valid_uri_names().chain(certificate.valid_dns_names());
        let Some(first_name) = names().next() else {
            return Err(Status::unauthenticated(
                "the client certificate has no URI or DNS name among its subject alternative names",
            ));
        };
        if self.trusts_every_certificate {
            return Ok(Principal::with_all_permissions(first_name));
        }
        names().find_map(|name| self.certificates.get(name).cloned()).ok_or_else(|| {
            Status::unauthenticated(format!("no principal has the certificate {first_name:?}"))
        })
    }
}

fn hash_token(token: &[u8]) -> [u8; 32] {
    digest(&SHA256, token).as_ref().try_into().expect("SHA-256 gives 32 bytes")
}
