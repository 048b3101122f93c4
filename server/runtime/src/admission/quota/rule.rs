//! The definition of a quota, and its text syntax.

use std::{fmt, num::NonZeroU32, str::FromStr, time::Duration};

use raincheck_wire::duration;

use crate::{admission::selector::MethodSelector, types::Caller};

/// A rate that each caller may not exceed.
///
/// ```
/// # use raincheck::Quota;
/// let quota: Quota = "rate=100/s,burst=20,method=shop.Orders/Place".parse()?;
/// # Ok::<(), raincheck::InvalidQuota>(())
/// ```
///
/// | Key | Meaning |
/// |---|---|
/// | `rate` | Calls per period: `100/s`, `5000/10m`, `1000000/day`. Required |
/// | `kind` | `token-bucket` (the default), `leaky-bucket`, `fixed-window` or `sliding-window` |
/// | `burst` | The size of a token bucket. One period's calls by default |
/// | `method` | A method or a whole service. By default all calls count together |
/// | `caller` | One caller, for whom this replaces the general quotas on the same `method` |
///
/// A call must pass every quota that covers it, and counts against them only if it is admitted.
#[derive(Clone, Debug, PartialEq)]
pub struct Quota {
    pub(super) calls: NonZeroU32,
    pub(super) period: Duration,
    pub(super) kind: QuotaKind,
    pub(super) method: Option<MethodSelector>,
    pub(super) caller: Option<Caller>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum QuotaKind {
    /// A leaky bucket is a token bucket with a `burst` of one: calls must be evenly spaced.
    TokenBucket {
        burst: NonZeroU32,
    },
    FixedWindow,
    SlidingWindow,
}

/// An error from parsing a [`Quota`].
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
#[error("{0}")]
pub struct InvalidQuota(String);

fn fail_parse<T>(message: impl Into<String>) -> Result<T, InvalidQuota> {
    Err(InvalidQuota(message.into()))
}

impl Quota {
    pub(crate) fn selector(&self) -> Option<&MethodSelector> {
        self.method.as_ref()
    }
}

impl FromStr for Quota {
    type Err = InvalidQuota;

    fn from_str(text: &str) -> Result<Self, InvalidQuota> {
        let [mut rate, mut kind, mut burst, mut method, mut caller] = [None; 5];
        for part in text.split(',') {
            let (key, value) = part.split_once('=').unwrap_or((part, ""));
            let key = key.trim();
            let value = value.trim();
            let field = match key {
                "rate" => &mut rate,
                "kind" => &mut kind,
                "burst" => &mut burst,
                "method" => &mut method,
                "caller" => &mut caller,
                _ => {
                    return fail_parse(format!(
                        "{key:?} is not one of rate, kind, burst, method and caller"
                    ));
                }
            };
            if value.trim_matches('/').is_empty() || field.replace(value).is_some() {
                return fail_parse(format!("{key} needs exactly one value"));
            }
        }
        let Some((calls, period)) = rate.and_then(parse_rate) else {
            return fail_parse(format!(
                "rate must be calls per period of up to a year, as in rate=100/s or rate=5000/10m, got {:?}",
                rate.unwrap_or_default()
            ));
        };
        let kind = match (kind.unwrap_or("token-bucket"), burst) {
            ("token-bucket", None) => QuotaKind::TokenBucket { burst: calls },
            ("token-bucket", Some(burst)) => match burst.parse::<NonZeroU32>() {
                Ok(burst)
                    if (period / calls.get()).saturating_mul(burst.get())
                        <= duration::MAX_DURATION =>
                {
                    QuotaKind::TokenBucket { burst }
                }
                _ => {
                    return fail_parse(format!(
                        "burst must be a positive integer of at most a year's calls, got {burst:?}"
                    ));
                }
            },
            ("leaky-bucket", None) => QuotaKind::TokenBucket { burst: NonZeroU32::MIN },
            ("fixed-window", None) => QuotaKind::FixedWindow,
            ("sliding-window", None) => QuotaKind::SlidingWindow,
            (kind @ ("leaky-bucket" | "fixed-window" | "sliding-window"), Some(_)) => {
                return fail_parse(format!("only a token-bucket has a burst, but kind is {kind}"));
            }
            (kind, _) => {
                return fail_parse(format!(
                    "kind must be token-bucket, leaky-bucket, fixed-window or sliding-window, got {kind:?}"
                ));
            }
        };
        Ok(Self {
            calls,
            period,
            kind,
            method: method.map(MethodSelector::new),
            caller: caller.map(Caller::new),
        })
    }
}

impl fmt::Display for Quota {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "rate={}/{}", self.calls, humantime::format_duration(self.period))?;
        match self.kind {
            QuotaKind::TokenBucket { burst } => write!(f, ",burst={burst}")?,
            QuotaKind::FixedWindow => f.write_str(",kind=fixed-window")?,
            QuotaKind::SlidingWindow => f.write_str(",kind=sliding-window")?,
        }
        self.method.iter().try_for_each(|method| write!(f, ",method={}", method.0))?;
        self.caller.iter().try_for_each(|caller| write!(f, ",caller={caller}"))
    }
}

fn parse_rate(rate: &str) -> Option<(NonZeroU32, Duration)> {
    let (calls, period) = rate.split_once('/')?;
    let period = period.trim();
    let implicit_count =
        if period.starts_with(|first: char| first.is_ascii_digit()) { "" } else { "1" };
    let period = duration::parse(&format!("{implicit_count}{period}")).ok()?;
    let calls: NonZeroU32 = calls.trim().parse().ok()?;
    (!(period / calls.get()).is_zero()).then_some((calls, period))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn quota_parses_every_key() {
        let quota: Quota = " rate = 5/10m, burst=2,method=/a.B/C,caller=ann".parse().unwrap();
        assert_eq!((quota.calls.get(), quota.period.as_secs()), (5, 600));
        assert_eq!(quota.kind, QuotaKind::TokenBucket { burst: NonZeroU32::new(2).unwrap() });
        assert_eq!(quota.method, Some(MethodSelector::new("a.B/C")));
        assert_eq!(quota.caller, Some(Caller::new("ann")));
        assert_eq!(quota.to_string().parse(), Ok(quota));
    }

    #[test]
    fn quota_error_names_invalid_key() {
        for (text, expected) in [
            ("", "not one of"),
            ("rat=1/s", "\"rat\""),
            ("method=a.B", "rate must"),
            ("rate=0/s", "rate must"),
            ("rate=5", "rate must"),
            ("rate=5/0s", "rate must"),
            ("rate=5/9years", "rate must"),
            ("rate=1/s,rate=2/s", "exactly one"),
            ("rate=1/s,caller=", "exactly one"),
            ("rate=1/s,method=//", "exactly one"),
            ("rate=1/s,burst=0", "burst must"),
            ("rate=1/day,burst=4000000000", "burst must"),
            ("rate=1/s,kind=fixed-window,burst=2", "only a token-bucket"),
            ("rate=1/s,kind=bucket", "kind must"),
        ] {
            let error = text.parse::<Quota>().unwrap_err().to_string();
            assert!(error.contains(expected), "{text}: {error}");
        }
    }
}
