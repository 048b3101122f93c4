//! The names and encodings of the refusal, pushback and attempt count headers.

use std::time::Duration;

use http::{HeaderMap, HeaderName, HeaderValue};

/// Guarantees that the handler did not run for this attempt. Its value is the reason. A client
/// trusts it only after [`HopId::verify_refusal`](crate::refusal::HopId::verify_refusal).
pub const REFUSED: HeaderName = HeaderName::from_static("raincheck-refused");

/// Names the method that refused, as `package.Service/Method`. Unlike [`REFUSED`] it is forwarded
/// with a status, and proves nothing about the call that receives it.
pub const REFUSED_BY: HeaderName = HeaderName::from_static("raincheck-refused-by");

/// The refusal reason of a draining server. Another server may accept the call.
pub const SHUTTING_DOWN: &str = "shutting-down";

/// The delay before a retry in milliseconds, or a negative value to forbid one.
pub const PUSHBACK: HeaderName = HeaderName::from_static("grpc-retry-pushback-ms");

/// Counts the attempts that a client made before this one. Raincheck's clients count only those
/// that may have executed.
pub const PREVIOUS_ATTEMPTS: HeaderName = HeaderName::from_static("grpc-previous-rpc-attempts");

/// Counts the earlier attempts that are known not to have executed. It marks a request as a retry
/// for overload control, whereas [`PREVIOUS_ATTEMPTS`] also marks it as a possible duplicate.
pub const UNEXECUTED_ATTEMPTS: HeaderName =
    HeaderName::from_static("raincheck-unexecuted-attempts");

/// A server's instruction for the next attempt, as in gRFC A6.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Pushback {
    /// Retry after exactly this delay.
    After(Duration),
    /// Do not retry.
    Stop,
}

impl Pushback {
    /// Reads the pushback in `trailers`. A negative or invalid value means [`Pushback::Stop`].
    pub fn read(trailers: &HeaderMap) -> Option<Self> {
        Some(match parse_number(trailers.get(PUSHBACK)?) {
            Some(millis) => Self::After(Duration::from_millis(millis.into())),
            None => Self::Stop,
        })
    }
}

impl From<Pushback> for HeaderValue {
    /// Rounds up, so that a retry is never early.
    fn from(pushback: Pushback) -> Self {
        match pushback {
            Pushback::After(delay) => {
                i32::try_from(delay.as_nanos().div_ceil(1_000_000)).unwrap_or(i32::MAX).into()
            }
            Pushback::Stop => Self::from_static("-1"),
        }
    }
}

/// Reads [`PREVIOUS_ATTEMPTS`] from `headers`. An invalid value counts as 1.
pub fn read_previous_attempts(headers: &HeaderMap) -> u32 {
    headers.get(PREVIOUS_ATTEMPTS).map_or(0, |value| parse_number(value).unwrap_or(1))
}

/// Describes a request's `attempt_count` earlier attempts, of which `executed_count` may have
/// executed.
pub fn write_attempt_counts(headers: &mut HeaderMap, attempt_count: u32, executed_count: u32) {
    if executed_count > 0 {
        headers.insert(PREVIOUS_ATTEMPTS, executed_count.into());
    }
    if attempt_count > executed_count {
        headers.insert(UNEXECUTED_ATTEMPTS, (attempt_count - executed_count).into());
    }
}

fn parse_number(value: &HeaderValue) -> Option<u32> {
    value.to_str().ok()?.parse().ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read_pushback(value: &'static str) -> Option<Pushback> {
        Pushback::read(&HeaderMap::from_iter([(PUSHBACK, HeaderValue::from_static(value))]))
    }

    #[test]
    fn negative_or_invalid_pushback_means_stop() {
        assert_eq!(read_pushback("25"), Some(Pushback::After(Duration::from_millis(25))));
        for value in ["-1", "", "soon", "1.5"] {
            assert_eq!(read_pushback(value), Some(Pushback::Stop), "{value}");
        }
        assert_eq!(Pushback::read(&HeaderMap::new()), None);
    }

    #[test]
    fn pushback_is_rounded_up() {
        assert_eq!(HeaderValue::from(Pushback::After(Duration::from_micros(1001))), "2");
    }
}
