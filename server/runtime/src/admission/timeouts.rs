//! Selects the server's timeouts for a method and for each of its calls.

use std::time::Duration;

use raincheck_wire::duration::MAX_DURATION;

use super::selector::MethodSelector;
use crate::types::{FallbackTimeout, HOLD_TIMEOUT, LimitClass, ServerTimeouts};

/// The values of `Server::timeout` and `Server::method_timeout`.
#[derive(Default)]
pub(crate) struct TimeoutSettings {
    pub(crate) server: Option<Duration>,
    pub(crate) methods: Vec<(MethodSelector, Duration)>,
}

impl TimeoutSettings {
    /// A method's timeout overrides its service's, which overrides the server's.
    pub(super) fn select_timeouts(&self, path: &str, class: LimitClass) -> ServerTimeouts {
        let matching = self.methods.iter().filter(|(selector, _)| selector.covers(path));
        let (response, fallback) = match matching.max_by_key(|(selector, _)| selector.name().len())
        {
            Some((_, timeout)) => (Some(*timeout), FallbackTimeout::None),
            None if class == LimitClass::LongLived => (None, FallbackTimeout::None),
            None => (self.server, FallbackTimeout::Hold),
        };
        let response = response.filter(|timeout| *timeout <= MAX_DURATION);
        ServerTimeouts { response, fallback, is_assumed: false }
    }
}

/// Computes the `timeout` of a permit.
#[derive(Clone, Copy)]
pub(super) struct TimeoutRule {
    pub(super) server_timeouts: ServerTimeouts,
    default: Duration,
}

impl TimeoutRule {
    pub(super) fn new(
        ServerTimeouts { response, fallback, .. }: ServerTimeouts,
        default_timeout: Option<Duration>,
        has_deadline: bool,
    ) -> Self {
        let (fallback, limit) = match (fallback, default_timeout) {
            _ if has_deadline => (FallbackTimeout::None, None),
            (FallbackTimeout::None, _) => (fallback, response),
            (_, None) => (fallback, response.filter(|timeout| *timeout <= HOLD_TIMEOUT)),
            (_, Some(_)) => (FallbackTimeout::Default, default_timeout),
        };
        let is_assumed = !has_deadline && limit.is_none();
        Self {
            server_timeouts: ServerTimeouts { response, fallback, is_assumed },
            default: limit.unwrap_or(HOLD_TIMEOUT),
        }
    }

    pub(super) fn apply(self, timeout: Option<Duration>) -> Duration {
        timeout.unwrap_or(self.default).min(self.server_timeouts.response.unwrap_or(MAX_DURATION))
    }
}
