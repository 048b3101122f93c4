//! The header with which a client requests that a call take effect once, however often it is sent.

use http::{HeaderMap, HeaderName, HeaderValue};

/// Holds a key that is unique to one call, and the same in all its attempts.
pub const HEADER: HeaderName = HeaderName::from_static("idempotency-key");

/// The maximum length of a key.
pub const MAX_KEY_BYTES: usize = 256;

/// Why a key is rejected, with `INVALID_ARGUMENT`.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum InvalidKey {
    /// The key is empty or too long, or the header is repeated.
    #[error("idempotency-key must be one value of 1 to {MAX_KEY_BYTES} bytes")]
    Size,
    /// The key contains a character that a proxy might drop or change.
    #[error("an idempotency key must be printable ASCII without spaces")]
    InvalidCharacter,
}

/// Returns the key in a request's `headers`, if any.
pub fn read(headers: &HeaderMap) -> Result<Option<&HeaderValue>, InvalidKey> {
    let mut keys = headers.get_all(HEADER).into_iter();
    match (keys.next(), keys.next()) {
        (None, _) => Ok(None),
        (Some(key), None) if has_valid_length(key.as_bytes()) => Ok(Some(key)),
        _ => Err(InvalidKey::Size),
    }
}

/// Encodes `key` as the value of [`HEADER`].
pub fn encode(key: &str) -> Result<HeaderValue, InvalidKey> {
    if !has_valid_length(key.as_bytes()) {
        return Err(InvalidKey::Size);
    }
    if !key.bytes().all(|byte| byte.is_ascii_graphic()) {
        return Err(InvalidKey::InvalidCharacter);
    }
    let mut value = HeaderValue::from_str(key).map_err(|_| InvalidKey::InvalidCharacter)?;
    // Keeps the unique key out of HPACK's dynamic table, where it would evict headers that repeat.
    value.set_sensitive(true);
    Ok(value)
}

fn has_valid_length(key: &[u8]) -> bool {
    (1..=MAX_KEY_BYTES).contains(&key.len())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn build_headers(keys: &[&str]) -> HeaderMap {
        keys.iter().map(|key| (HEADER, key.parse().unwrap())).collect()
    }

    #[test]
    fn read_and_encode_accept_one_key_within_limit() {
        let longest_key = "k".repeat(256);
        let too_long = "k".repeat(257);
        assert_eq!(read(&build_headers(&[])), Ok(None));
        assert_eq!(read(&build_headers(&[&longest_key])), Ok(Some(&encode(&longest_key).unwrap())));
        assert_eq!(read(&build_headers(&["a", "b"])), Err(InvalidKey::Size));
        for key in ["", &too_long] {
            assert_eq!(read(&build_headers(&[key])), Err(InvalidKey::Size));
            assert_eq!(encode(key), Err(InvalidKey::Size));
        }
        assert_eq!(encode("two words"), Err(InvalidKey::InvalidCharacter));
    }
}
