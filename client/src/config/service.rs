//! gRPC's service config: timeouts, size limits and retry policies by method.

use std::time::Duration;

use foldhash::HashMap;

use super::policy::{Policy, Throttling};

/// Policies by method, as gRPC's service config describes them.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct ServiceConfig {
    /// Keyed by `package.Service/Method`, by `package.Service`, or by the empty name for the
    /// default.
    pub(super) methods: HashMap<String, MethodConfig>,
    pub(crate) throttling: Option<Throttling>,
}

/// The settings for calls to a method.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct MethodConfig {
    /// Without a policy, only attempts that are known not to have executed are retried.
    pub policy: Option<Policy>,
    /// The timeout across all attempts, unless the request has a shorter one.
    pub timeout: Option<Duration>,
    /// While every server is unavailable, calls wait for a connection instead of failing.
    pub wait_for_ready: bool,
    /// A larger request fails with `RESOURCE_EXHAUSTED`.
    pub max_request_message_bytes: Option<u32>,
    /// A larger response fails with `RESOURCE_EXHAUSTED`.
    pub max_response_message_bytes: Option<u32>,
}

/// A service config failed to parse or validate.
#[derive(Debug, thiserror::Error)]
#[error("invalid service config: {0}")]
pub struct ConfigError(pub(super) String);

impl ServiceConfig {
    /// Configures `package.Service/Method`, all of `package.Service` or, with an empty `name`,
    /// every method. Only the most specific entry applies; entries are not merged.
    #[must_use]
    pub fn method(mut self, name: &str, config: MethodConfig) -> Self {
        self.methods.insert(name.trim_matches('/').into(), config);
        self
    }

    /// Sets the retry budget for all retries and hedges.
    #[must_use]
    pub fn throttling(mut self, throttling: Throttling) -> Self {
        self.throttling = Some(throttling);
        self
    }

    pub(crate) fn default_method_mut(&mut self) -> &mut MethodConfig {
        self.methods.entry(String::new()).or_default()
    }

    #[cfg(feature = "store")]
    pub(crate) fn methods_mut(&mut self) -> impl Iterator<Item = &mut MethodConfig> {
        self.methods.values_mut()
    }

    pub(crate) fn find_method_config(&self, path: &str) -> Option<&MethodConfig> {
        let method = path.trim_start_matches('/');
        let service = || self.methods.get(method.rsplit_once('/')?.0);
        self.methods.get(method).or_else(service).or_else(|| self.methods.get(""))
    }

    pub(crate) fn validate(&self) -> Result<(), ConfigError> {
        for (name, config) in &self.methods {
            let name = if name.is_empty() { "every method" } else { name };
            let result = config.policy.as_ref().map_or(Ok(()), Policy::validate);
            result.map_err(|message| ConfigError(format!("for {name}, {message}")))?;
        }
        let result = self.throttling.map_or(Ok(()), Throttling::validate);
        result.map_err(ConfigError)
    }
}
