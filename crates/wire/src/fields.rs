//! Converts between HTTP/2 field blocks and [`HeaderMap`].

use bytes::BytesMut;
use http::{
    HeaderMap, HeaderName, HeaderValue,
    header::{CONTENT_TYPE, TE, USER_AGENT},
};
use raincheck_http2::{FieldBlock, OutgoingField};

/// Below the capacity of a `HeaderMap`. Only a raised limit on the header list lets a block reach it.
pub const MAX_FIELD_COUNT: usize = 16_384;

/// Copies the regular fields of `block`, and reserves `spare_capacity` further entries. The values
/// share one allocation, which the values that most gRPC calls have do not need.
pub fn build_header_map(block: FieldBlock<'_>, spare_capacity: usize) -> HeaderMap {
    let fields = || block.fields().take(MAX_FIELD_COUNT);
    let mut headers = HeaderMap::with_capacity(fields().count() + spare_capacity);
    let mut storage = None;
    for field in fields() {
        let Some(name) = parse_name(field.name) else { continue };
        let mut value = match field.value {
            b"application/grpc" => const { HeaderValue::from_static("application/grpc") },
            b"trailers" => const { HeaderValue::from_static("trailers") },
            b"0" => const { HeaderValue::from_static("0") },
            b"" => const { HeaderValue::from_static("") },
            other => {
                let storage = storage.get_or_insert_with(|| {
                    BytesMut::with_capacity(fields().map(|field| field.value.len()).sum())
                });
                storage.extend_from_slice(other);
                HeaderValue::from_maybe_shared(storage.split().freeze())
                    .expect("HTTP/2 validation rejects control characters")
            }
        };
        value.set_sensitive(field.is_sensitive);
        headers.append(name, value);
    }
    headers
}

/// The names that most gRPC calls have need neither validation nor an allocation.
fn parse_name(name: &[u8]) -> Option<HeaderName> {
    Some(match name {
        b"content-type" => CONTENT_TYPE,
        b"te" => TE,
        b"user-agent" => USER_AGENT,
        b"grpc-timeout" => const { HeaderName::from_static("grpc-timeout") },
        b"grpc-accept-encoding" => const { HeaderName::from_static("grpc-accept-encoding") },
        b"grpc-status" => const { HeaderName::from_static("grpc-status") },
        b"grpc-message" => const { HeaderName::from_static("grpc-message") },
        other => HeaderName::from_bytes(other).ok()?,
    })
}

/// Chooses how HPACK encodes a header. Only one whose value `is_repeated` in later blocks is indexed.
///
/// A credential is never indexed, because the size of a block would then reveal whether a guess in
/// another header matches it (RFC 7541, section 7.1).
pub fn to_outgoing_field<'a>(
    name: &'a HeaderName,
    value: &'a HeaderValue,
    is_repeated: bool,
) -> OutgoingField<'a> {
    let is_credential =
        matches!(name.as_str(), "authorization" | "proxy-authorization" | "cookie" | "set-cookie");
    if is_credential || value.is_sensitive() {
        OutgoingField::sensitive(name, value)
    } else if is_repeated {
        OutgoingField::indexed(name, value)
    } else {
        OutgoingField::literal(name, value)
    }
}

/// Whether HTTP/2 forbids the header (RFC 9113, section 8.2.2).
pub fn is_connection_specific(name: &HeaderName, value: &HeaderValue) -> bool {
    match name.as_str() {
        "connection" | "keep-alive" | "proxy-connection" | "transfer-encoding" | "upgrade" => true,
        "te" => value != "trailers",
        _ => false,
    }
}
