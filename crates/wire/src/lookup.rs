//! Finds a header in a response, where there are few.

use http::{HeaderMap, HeaderName, HeaderValue};

/// Returns the first value of `name`. Scanning a few entries is faster than hashing a name that the
/// `http` crate does not predefine.
#[inline]
pub fn find_header<'a>(headers: &'a HeaderMap, name: &HeaderName) -> Option<&'a HeaderValue> {
    let name = name.as_str();
    headers.iter().find(|(other, _)| other.as_str() == name).map(|(_, value)| value)
}
