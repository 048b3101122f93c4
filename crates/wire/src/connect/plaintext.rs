//! Which connections may carry an `authorization` header.

use std::net::{IpAddr, SocketAddr};

/// A connection has no TLS and its peer, at this address, is not on loopback.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error(
    "refusing to send an authorization header in plain text to {0}, which is not a loopback \
     address; use TLS, or set --allow-plaintext (allow_plaintext in the channel's builder) if a \
     service mesh encrypts the connection"
)]
pub struct PlaintextError(SocketAddr);

/// Checks a connection whose TCP peer is `peer_address`, which is `None` for a Unix socket.
pub(super) fn check_confidentiality(
    peer_address: Option<SocketAddr>,
    is_encrypted: bool,
) -> Result<(), PlaintextError> {
    let is_remote = |ip: IpAddr| !ip.to_canonical().is_loopback();
    match peer_address {
        Some(address) if !is_encrypted && is_remote(address.ip()) => Err(PlaintextError(address)),
        _ => Ok(()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_tls_loopback_and_unix_sockets_are_confidential() {
        assert_eq!(check_confidentiality(None, false), Ok(()));
        for (address, is_loopback) in [
            ("127.0.0.1:1", true),
            ("127.8.9.10:1", true),
            ("[::1]:1", true),
            ("[::ffff:127.0.0.1]:1", true),
            ("10.0.0.1:1", false),
            ("[::ffff:10.0.0.1]:1", false),
            ("[fe80::1]:1", false),
            ("[2001:db8::1]:1", false),
        ] {
            let peer_address = Some(address.parse().unwrap());
            assert_eq!(
                check_confidentiality(peer_address, false).is_ok(),
                is_loopback,
                "{address}"
            );
            assert_eq!(check_confidentiality(peer_address, true), Ok(()), "{address}");
        }
    }
}
