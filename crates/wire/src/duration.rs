//! Parses human-readable durations, such as `1m30s`.

use std::time::Duration;

/// The longest accepted duration. Adding it to an `Instant` cannot overflow.
pub const MAX_DURATION: Duration = Duration::from_secs(366 * 24 * 3600);

/// `humantime` panics on a sum of exactly 2^64 seconds, which takes more digits than this to write.
const MAX_DIGITS: usize = 15;

/// Why a duration failed to parse.
#[derive(Debug, thiserror::Error)]
pub enum InvalidDuration {
    /// The text is not a sequence of numbers with units.
    #[error(transparent)]
    Syntax(#[from] humantime::DurationError),
    /// The text has too many digits.
    #[error("duration {0:?} exceeds the maximum of {MAX_DIGITS} digits")]
    TooManyDigits(String),
    /// The duration exceeds [`MAX_DURATION`].
    #[error("duration {0:?} exceeds the maximum of 366 days")]
    TooLong(String),
    /// The duration is zero, and must be positive.
    #[error("duration must be longer than zero")]
    Zero,
}

/// Parses a duration of at most [`MAX_DURATION`].
pub fn parse(text: &str) -> Result<Duration, InvalidDuration> {
    if text.bytes().filter(u8::is_ascii_digit).count() > MAX_DIGITS {
        return Err(InvalidDuration::TooManyDigits(text.into()));
    }
    let duration = humantime::parse_duration(text)?;
    if duration > MAX_DURATION { Err(InvalidDuration::TooLong(text.into())) } else { Ok(duration) }
}

/// Like [`parse`], but rejects zero.
pub fn parse_positive(text: &str) -> Result<Duration, InvalidDuration> {
    Some(parse(text)?).filter(|duration| !duration.is_zero()).ok_or(InvalidDuration::Zero)
}

#[cfg(test)]
#[test]
fn parse_rejects_overflowing_durations() {
    assert_eq!(parse("1m30s").unwrap(), Duration::from_secs(90));
    for text in ["18446744073709551615s 1000000000ns", "500000000000y", "367days"] {
        assert!(parse(text).is_err(), "{text}");
    }
}
