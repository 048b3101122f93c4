//! The `grpc-timeout` header: at most eight digits, then a unit.

use std::time::Duration;

use http::{HeaderName, HeaderValue};

/// The header's name.
pub const HEADER: HeaderName = HeaderName::from_static("grpc-timeout");

const MAX_DIGITS: usize = 8;
const MAX_AMOUNT: u128 = 99_999_999;

const UNITS: [(u8, Duration); 6] = [
    (b'n', Duration::from_nanos(1)),
    (b'u', Duration::from_micros(1)),
    (b'm', Duration::from_millis(1)),
    (b'S', Duration::from_secs(1)),
    (b'M', Duration::from_secs(60)),
    (b'H', Duration::from_secs(3600)),
];

/// A `grpc-timeout` value with invalid syntax.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
#[error("grpc-timeout must be 1 to 8 digits followed by one of H, M, S, m, u and n")]
pub struct InvalidTimeout;

/// Parses the header's `value`.
pub fn parse(value: &[u8]) -> Result<Duration, InvalidTimeout> {
    let (letter, digits) = value.split_last().ok_or(InvalidTimeout)?;
    if !(1..=MAX_DIGITS).contains(&digits.len()) || !digits.iter().all(u8::is_ascii_digit) {
        return Err(InvalidTimeout);
    }
    let (_, unit) =
        UNITS.iter().find(|(unit_letter, _)| unit_letter == letter).ok_or(InvalidTimeout)?;
    Ok(*unit * digits.iter().fold(0, |amount, digit| amount * 10 + u32::from(digit - b'0')))
}

/// Encodes `timeout` in the finest unit that fits, rounded up so that the server's deadline is
/// never earlier than the client's.
pub fn encode(timeout: Duration) -> HeaderValue {
    let (amount, letter) = UNITS
        .iter()
        .map(|(letter, unit)| (timeout.as_nanos().div_ceil(unit.as_nanos()), *letter))
        .find(|(amount, _)| *amount <= MAX_AMOUNT)
        .unwrap_or((MAX_AMOUNT, b'H'));
    HeaderValue::try_from(format!("{amount}{}", char::from(letter)))
        .expect("digits and a letter are a valid header value")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn parse_accepts_every_unit() {
        for (text, nanos) in
            [("7n", 7), ("7u", 7_000), ("7m", 7_000_000), ("07S", 7_000_000_000), ("0H", 0)]
        {
            assert_eq!(parse(text.as_bytes()), Ok(Duration::from_nanos(nanos)), "{text}");
        }
        assert_eq!(parse(b"2M"), Ok(Duration::from_secs(120)));
        assert_eq!(parse(b"99999999H"), Ok(Duration::from_secs(99_999_999 * 3600)));
    }

    #[test]
    fn parse_rejects_invalid_values() {
        for text in ["", "S", "5", "5s", "+5S", "-5S", "1.5S", " 5S", "123456789S", "५S"] {
            assert_eq!(parse(text.as_bytes()), Err(InvalidTimeout), "{text}");
        }
    }

    #[test]
    fn encode_rounds_up_in_finest_unit() {
        assert_eq!(encode(Duration::from_millis(5)), "5000000n");
        assert_eq!(encode(Duration::from_nanos(100_000_001)), "100001u");
        assert_eq!(encode(Duration::MAX), "99999999H");
    }
}
