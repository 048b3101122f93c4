//! Proof that a refusal responds to the client's own request.
//!
//! A service can run its handler, call another server and forward that server's status. It can also
//! copy its request's metadata to that call, so an echoed metadata entry alone would prove nothing.
//! The proof therefore uses the two headers that a proxy passes unchanged but a gRPC library writes
//! itself: the request's `user-agent` and the response's `content-type`. It adds no header to a
//! request, and HPACK indexes it once for each connection.

use std::hash::{BuildHasher, RandomState};

use http::{HeaderMap, HeaderName, HeaderValue, header::CONTENT_TYPE};

use super::headers::REFUSED;
use crate::lookup::find_header;

/// Echoes the [`HopId`] of a refused request.
const HOP_ID: HeaderName = HeaderName::from_static("raincheck-hop-id");

/// Precedes the identifier at the end of `user-agent`.
const PRODUCT_PREFIX: &[u8] = b" raincheck-hop/";

/// tonic replaces this with `application/grpc` when it forwards a status. That covers a tonic client
/// built directly on hyper, which leaves a copied `user-agent` unchanged.
const PROOF_CONTENT_TYPE: HeaderValue = HeaderValue::from_static("application/grpc+proto");

/// Identifies a client to the first gRPC server on its path: 16 hexadecimal digits, and no secret.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct HopId([u8; 16]);

impl HopId {
    /// Generates an identifier.
    pub fn random() -> Self {
        let digits = format!("{:016x}", RandomState::new().hash_one(()));
        Self(digits.into_bytes().try_into().expect("a u64 has 16 hexadecimal digits"))
    }

    /// Returns `user_agent` with this identifier as its last product token.
    pub fn append_to(self, user_agent: &HeaderValue) -> HeaderValue {
        let bytes = [user_agent.as_bytes(), PRODUCT_PREFIX, &self.0].concat();
        HeaderValue::from_bytes(bytes.trim_ascii_start()).expect("each part is a valid value")
    }

    /// Reads the identifier that ends `user_agent`. One that another token follows belongs to an
    /// earlier hop, and is ignored.
    pub fn from_user_agent(user_agent: &[u8]) -> Option<Self> {
        let (prefix, digits) = user_agent.split_last_chunk()?;
        let is_valid = prefix.ends_with(PRODUCT_PREFIX) && digits.iter().all(u8::is_ascii_hexdigit);
        is_valid.then_some(Self(*digits))
    }

    /// Adds the proof to the `headers` of a Trailers-Only response, if they hold a refusal.
    pub fn add_proof(self, headers: &mut HeaderMap) {
        if headers.contains_key(REFUSED) {
            let digits = HeaderValue::from_bytes(&self.0).expect("digits are a valid value");
            headers.insert(HOP_ID, digits);
            headers.insert(CONTENT_TYPE, PROOF_CONTENT_TYPE);
        }
    }

    /// Removes the proof from a response's `headers`, so that it cannot be forwarded. Unless it is
    /// valid for this identifier, removes [`REFUSED`] too.
    pub fn verify_refusal(self, headers: &mut HeaderMap) {
        if find_header(headers, &REFUSED).is_none() {
            return;
        }
        let is_proven = headers.remove(HOP_ID).is_some_and(|echo| echo.as_bytes() == self.0)
            && headers.get(CONTENT_TYPE) == Some(&PROOF_CONTENT_TYPE);
        if !is_proven {
            headers.remove(REFUSED);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_last_product_token_is_read() {
        let outer = HopId::random();
        let inner = HopId::random();
        assert_ne!(outer, inner);
        let sent = outer.append_to(&HeaderValue::from_static("app/1"));
        assert_eq!(HopId::from_user_agent(sent.as_bytes()), Some(outer));
        assert_eq!(HopId::from_user_agent(inner.append_to(&sent).as_bytes()), Some(inner));
        let forwarded = [sent.as_bytes(), b" tonic/0.14.12"].concat();
        for user_agent in [&forwarded[..], b"", b"app/1 raincheck-hop/not-hexadecimal!"] {
            assert_eq!(HopId::from_user_agent(user_agent), None);
        }
    }

    #[test]
    fn refusal_needs_complete_proof() {
        let hop_id = HopId::random();
        let is_trusted = |modify: fn(&mut HeaderMap)| {
            let mut headers = HeaderMap::from_iter([(REFUSED, HeaderValue::from_static("quota"))]);
            hop_id.add_proof(&mut headers);
            modify(&mut headers);
            hop_id.verify_refusal(&mut headers);
            assert!(!headers.contains_key(HOP_ID));
            headers.contains_key(REFUSED)
        };
        assert!(is_trusted(|_| {}));
        assert!(!is_trusted(|headers| _ = headers.remove(HOP_ID)));
        assert!(!is_trusted(|headers| HopId::random().add_proof(headers)));
        assert!(!is_trusted(|headers| {
            headers.insert(CONTENT_TYPE, HeaderValue::from_static("application/grpc"));
        }));
    }
}
