//! gRPC status codes: their names, and mappings from trailers and HTTP statuses.
//!
//! The mappings are those of gRPC's HTTP/2 protocol document.

use std::borrow::Cow;

use http::{HeaderMap, HeaderName, StatusCode};
pub use tonic::Code;

use crate::lookup::find_header;

/// The trailer that holds a call's status code.
pub const STATUS: HeaderName = HeaderName::from_static("grpc-status");

/// The trailer that holds a call's status message, percent-encoded.
pub const MESSAGE: HeaderName = HeaderName::from_static("grpc-message");

/// The name of each status code, indexed by its number.
pub const CODE_NAMES: [&str; 17] = [
    "OK",
    "CANCELLED",
    "UNKNOWN",
    "INVALID_ARGUMENT",
    "DEADLINE_EXCEEDED",
    "NOT_FOUND",
    "ALREADY_EXISTS",
    "PERMISSION_DENIED",
    "RESOURCE_EXHAUSTED",
    "FAILED_PRECONDITION",
    "ABORTED",
    "OUT_OF_RANGE",
    "UNIMPLEMENTED",
    "INTERNAL",
    "UNAVAILABLE",
    "DATA_LOSS",
    "UNAUTHENTICATED",
];

/// Returns the name that the specification and service configs use, such as `NOT_FOUND`.
/// [`Code`]'s `Display` prints a description instead.
pub fn code_name(code: Code) -> &'static str {
    CODE_NAMES[code as usize]
}

/// Returns the code called `name`, ignoring letter case.
pub fn parse_code_name(name: &str) -> Option<Code> {
    let index = CODE_NAMES.iter().position(|known_name| known_name.eq_ignore_ascii_case(name))?;
    Some(Code::from_i32(index as i32))
}

/// Reads `grpc-status` from trailers, or from the headers of a Trailers-Only response. An invalid
/// value reads as `UNKNOWN`.
pub fn read_code(trailers: &HeaderMap) -> Option<Code> {
    Some(Code::from_bytes(find_header(trailers, &STATUS)?.as_bytes()))
}

/// Returns the code for a response without `grpc-status`, such as a proxy's error page.
pub fn map_http_status(status: StatusCode) -> Code {
    match status.as_u16() {
        400 => Code::Internal,
        401 => Code::Unauthenticated,
        403 => Code::PermissionDenied,
        404 => Code::Unimplemented,
        429 | 502..=504 => Code::Unavailable,
        _ => Code::Unknown,
    }
}

/// Reads and decodes `grpc-message`. The server chooses the text, so escape it before display.
pub fn read_message(trailers: &HeaderMap) -> Cow<'_, str> {
    let encoded = find_header(trailers, &MESSAGE).map_or(&[][..], |value| value.as_bytes());
    percent_encoding::percent_decode(encoded).decode_utf8_lossy()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn build_trailers(name: HeaderName, value: &str) -> HeaderMap {
        HeaderMap::from_iter([(name, value.parse().unwrap())])
    }

    #[test]
    fn every_code_round_trips() {
        for (number, name) in CODE_NAMES.into_iter().enumerate() {
            let code = read_code(&build_trailers(STATUS, &number.to_string())).unwrap();
            assert_eq!(code as usize, number);
            assert_eq!(code_name(code), name);
            assert_eq!(name.replace('_', ""), format!("{code:?}").to_uppercase());
            assert_eq!(parse_code_name(name), Some(code));
        }
    }

    #[test]
    fn invalid_code_reads_as_unknown() {
        for value in ["", "17", "-1", "ok", "100"] {
            assert_eq!(read_code(&build_trailers(STATUS, value)), Some(Code::Unknown));
        }
        assert_eq!(read_code(&HeaderMap::new()), None);
    }

    #[test]
    fn read_message_preserves_invalid_escapes() {
        assert_eq!(read_message(&build_trailers(MESSAGE, "caf%C3%A9 100%")), "café 100%");
    }
}
