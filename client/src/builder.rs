//! A channel's settings.

use std::{io, sync::Arc, time::Duration};

use http::uri::Authority;
use raincheck_wire::{
    connect::{Address, ConnectError, Connector, InvalidTarget, Options, Target, TlsOptions},
    token::{self, InvalidToken},
    trace::ShouldSample,
};
use tokio::{runtime::Handle, sync::Semaphore, task::JoinSet};

use crate::{
    body::ReplayBudget,
    call::ChannelState,
    channel::Channel,
    config::{ConfigError, HedgingPolicy, Policy, RetryPolicy, ServiceConfig, Throttling},
    pool::{Pool, PoolSettings, run_resolver},
    retry::RetryRules,
    telemetry::{Instruments, Telemetry},
};

/// Why a channel could not be built.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum BuildError {
    /// One of the targets cannot be parsed.
    #[error("invalid target {0:?}: {1}")]
    Target(String, InvalidTarget),
    /// A policy is out of range.
    #[error(transparent)]
    Config(#[from] ConfigError),
    /// The TLS options are invalid.
    #[error(transparent)]
    Tls(#[from] ConnectError),
    /// The bearer token is not a valid header value.
    #[error(transparent)]
    Token(#[from] InvalidToken),
    /// The named setting is zero.
    #[error("{0} must be above 0")]
    Zero(&'static str),
    /// A channel spawns tasks for its connections, so it needs a Tokio runtime.
    #[error("a channel must be built inside a Tokio runtime")]
    NoRuntime,
    /// The system's random number source failed, so idempotency keys cannot be generated.
    #[error("cannot generate idempotency keys: {0}")]
    Random(String),
}

/// Builds a [`Channel`].
#[must_use]
pub struct Builder {
    targets: String,
    config: ServiceConfig,
    /// Whether `config` came from `service_config`, as opposed to individual setters.
    has_service_config: bool,
    wait_for_ready: Option<bool>,
    pub(crate) timeout: Option<Duration>,
    attempt_limit: u32,
    max_in_flight: usize,
    replay_bytes_per_call: usize,
    replay_bytes: usize,
    connect: Options,
    pool: PoolSettings,
    token: Option<String>,
    telemetry: Telemetry,
}

impl Channel {
    /// Builds a channel with default settings. See [`Channel::builder`] for `targets`.
    pub fn new(targets: &str) -> Result<Self, BuildError> {
        Self::builder(targets).build()
    }

    /// Returns a builder for the comma-separated `targets`. Each is `HOST:PORT`,
    /// `http://HOST:PORT`, `https://HOST:PORT` or `unix:PATH`. Calls are balanced over all
    /// addresses of each host.
    pub fn builder(targets: &str) -> Builder {
        Builder::new(targets)
    }
}

impl Builder {
    fn new(targets: &str) -> Self {
        Self {
            targets: targets.into(),
            config: ServiceConfig::default(),
            has_service_config: false,
            wait_for_ready: None,
            timeout: None,
            attempt_limit: 5,
            max_in_flight: 10_000,
            // Large enough for gRPC's default maximum message size, 4 MiB.
            replay_bytes_per_call: 5 << 20,
            replay_bytes: 64 << 20,
            connect: Options::default(),
            pool: PoolSettings::default(),
            token: None,
            telemetry: Telemetry::default(),
        }
    }

    /// Sets all policies, replacing any set earlier.
    pub fn service_config(mut self, config: ServiceConfig) -> Self {
        self.config = config;
        self.has_service_config = true;
        self
    }

    /// Retries every method that has no config of its own. Its handler may then run more than once.
    /// Enables the default [`Throttling`] unless one is set.
    pub fn retry(self, policy: RetryPolicy) -> Self {
        self.with_default_policy(Policy::Retry(policy))
    }

    /// Hedges every method that has no config of its own. Its handler may then run more than once.
    /// Enables the default [`Throttling`] unless one is set.
    pub fn hedge(self, policy: HedgingPolicy) -> Self {
        self.with_default_policy(Policy::Hedge(policy))
    }

    fn with_default_policy(mut self, policy: Policy) -> Self {
        self.config.default_method_mut().policy = Some(policy);
        self.config.throttling.get_or_insert_default();
        self
    }

    /// Sets the retry budget for all retries and hedges.
    pub fn throttling(mut self, throttling: Throttling) -> Self {
        self.config.throttling = Some(throttling);
        self
    }

    /// While every server is unavailable, calls to methods without their own config wait instead of
    /// failing.
    pub fn wait_for_ready(mut self, should_wait: bool) -> Self {
        self.config.default_method_mut().wait_for_ready = should_wait;
        self.wait_for_ready = Some(should_wait);
        self
    }

    /// Fills unset options from `defaults`, unless [`service_config`](Self::service_config) was
    /// called.
    #[cfg(feature = "store")]
    pub(crate) fn with_default_service_config(self, mut defaults: ServiceConfig) -> Self {
        if self.has_service_config {
            return self;
        }
        let default_method = self.config.find_method_config("");
        for method in defaults.methods_mut() {
            method.policy =
                default_method.and_then(|config| config.policy.clone()).or(method.policy.take());
            method.wait_for_ready = self.wait_for_ready.unwrap_or(method.wait_for_ready);
        }
        *defaults.default_method_mut() = default_method.cloned().unwrap_or_default();
        defaults.throttling = self.config.throttling.or(defaults.throttling);
        self.service_config(defaults)
    }

    /// The timeout for calls that have none in their request or the service config.
    pub fn timeout(mut self, timeout: Duration) -> Self {
        self.timeout = Some(timeout);
        self
    }

    /// Caps every policy's attempts, at 5 by default. With 1, only transparent retries are made.
    pub fn attempt_limit(mut self, max_attempts: u32) -> Self {
        self.attempt_limit = max_attempts;
        self
    }

    /// Limits concurrent calls, to 10,000 by default. Further calls wait until their deadline.
    pub fn max_in_flight(mut self, max_calls: usize) -> Self {
        self.max_in_flight = max_calls.min(Semaphore::MAX_PERMITS);
        self
    }

    /// Limits the request bytes buffered for retries, for each call and in total: 5 MiB and 64 MiB
    /// by default. A call that exceeds either limit continues, but is not retried.
    pub fn replay_buffer(mut self, bytes_per_call: usize, total_bytes: usize) -> Self {
        self.replay_bytes_per_call = bytes_per_call;
        self.replay_bytes = total_bytes;
        self
    }

    /// Limits the connections to each server, to 8 by default. Another is opened only when all
    /// existing ones are at their stream limit.
    pub fn max_connections_per_server(mut self, max_connections: usize) -> Self {
        self.pool.max_connections = max_connections;
        self
    }

    /// How often targets are resolved again: every 10 s by default, and sooner after a connection
    /// failure.
    pub fn refresh_interval(mut self, interval: Duration) -> Self {
        self.pool.refresh_interval = interval;
        self
    }

    /// Resolves targets with `resolve` instead of the system's resolver.
    pub fn resolver<F>(mut self, resolve: impl Fn(Target) -> F + Send + Sync + 'static) -> Self
    where
        F: Future<Output = io::Result<Vec<Address>>> + Send + 'static,
    {
        self.pool.resolve = Box::new(move |target| Box::pin(resolve(target)));
        self
    }

    /// A connection whose calls receive no response for `interval` is pinged, and closed if the
    /// ping is not acknowledged within `timeout`: 10 s and 20 s by default. Idle connections are
    /// never pinged. On Linux, a connection is also closed when sent data is unacknowledged for
    /// `timeout`.
    pub fn keepalive(mut self, interval: Duration, timeout: Duration) -> Self {
        self.pool.keepalive_interval = interval;
        self.pool.keepalive_timeout = timeout;
        self
    }

    /// The timeout for connecting, including the TLS and HTTP/2 handshakes; 10 s by default.
    pub fn connect_timeout(mut self, timeout: Duration) -> Self {
        self.connect.timeout = timeout;
        self
    }

    /// Enables TLS. Without this, an `https` target uses TLS with the system's certificate
    /// authorities.
    pub fn tls(mut self, options: TlsOptions) -> Self {
        self.connect.tls = Some(options);
        self
    }

    /// Sends `authorization: Bearer TOKEN` with every call that has no `authorization` of its own.
    /// White space around the token is ignored. Off loopback it needs TLS; see
    /// [`allow_plaintext`](Self::allow_plaintext).
    pub fn bearer_token(mut self, token: impl Into<String>) -> Self {
        self.token = Some(token.into());
        self
    }

    /// Permits an `authorization` header without TLS to any address, for a service mesh that
    /// encrypts connections.
    ///
    /// By default a call with that header, from [`bearer_token`](Self::bearer_token) or its own
    /// metadata, needs TLS, a loopback address or a Unix socket. Otherwise it is not sent, and fails
    /// with `UNAUTHENTICATED`.
    pub fn allow_plaintext(mut self, is_allowed: bool) -> Self {
        self.connect.allow_plaintext = is_allowed;
        self
    }

    /// Starts a trace for each call that is outside any trace and that `sampler` selects.
    ///
    /// A call inside a trace needs no setting: the context is propagated, and if it is sampled, the
    /// call and each attempt get a `tracing` span.
    pub fn trace(mut self, sampler: impl Into<Box<dyn ShouldSample>>) -> Self {
        self.telemetry.sampler = Some(sampler.into());
        self
    }

    /// Records `rpc.client.call.duration` and `raincheck.client.retries` with `meter`.
    pub fn meter(mut self, meter: opentelemetry::metrics::Meter) -> Self {
        self.telemetry.instruments = Some(Instruments::new(&meter));
        self
    }

    /// Overrides each target's `:authority`.
    pub fn authority(mut self, authority: Authority) -> Self {
        self.connect.authority = Some(authority);
        self
    }

    /// Validates the settings and starts connecting in the background.
    pub fn build(self) -> Result<Channel, BuildError> {
        self.validate()?;
        let build_connector = |text: &str| {
            let target = text.parse().map_err(|error| BuildError::Target(text.into(), error))?;
            Ok::<_, BuildError>(Connector::new(target, self.build_connect_options())?)
        };
        let connectors = self.targets.split(',').map(str::trim).map(build_connector);
        let connectors = connectors.collect::<Result<Vec<_>, _>>()?;
        let authorization = self.token.as_deref().map(token::encode_bearer_header).transpose()?;
        Handle::try_current().map_err(|_| BuildError::NoRuntime)?;

        let telemetry = self.telemetry.with_targets(&connectors);
        let pool = Arc::new(Pool::new(self.pool, connectors.len()));
        let resolvers = connectors.into_iter().enumerate();
        let resolvers =
            resolvers.map(|(index, connector)| run_resolver(pool.clone(), index, connector));
        let mut tasks = JoinSet::from_iter(resolvers);
        tasks.spawn(pool.clone().run_wait_queue());
        Ok(Channel(Arc::new(ChannelState {
            retry_rules: RetryRules::new(self.config.throttling, self.attempt_limit),
            config: self.config,
            default_timeout: self.timeout,
            in_flight_permits: Arc::new(Semaphore::new(self.max_in_flight)),
            replay_budget: Arc::new(ReplayBudget::new(
                self.replay_bytes_per_call,
                self.replay_bytes,
            )),
            _pool_tasks: tasks,
            pool,
            authorization,
            telemetry,
            call_count: 0.into(),
            attempt_count: 0.into(),
        })))
    }

    fn build_connect_options(&self) -> Options {
        Options { ack_timeout: Some(self.pool.keepalive_timeout), ..self.connect.clone() }
    }

    fn validate(&self) -> Result<(), BuildError> {
        let settings = [
            ("attempt_limit", self.attempt_limit == 0),
            ("max_in_flight", self.max_in_flight == 0),
            ("max_connections_per_server", self.pool.max_connections == 0),
            ("refresh_interval", self.pool.refresh_interval.is_zero()),
            ("keepalive", self.pool.keepalive_interval.min(self.pool.keepalive_timeout).is_zero()),
            ("connect_timeout", self.connect.timeout.is_zero()),
        ];
        match settings.into_iter().find(|(_, is_zero)| *is_zero) {
            Some((name, _)) => Err(BuildError::Zero(name)),
            None => Ok(self.config.validate()?),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn keepalive_timeout_sets_ack_timeout() {
        let interval = Duration::from_secs(1);
        let timeout = Duration::from_secs(2);
        let builder = Builder::new("");
        assert_eq!(builder.build_connect_options().ack_timeout, Some(Duration::from_secs(20)));
        assert_eq!(
            builder.keepalive(interval, timeout).build_connect_options().ack_timeout,
            Some(timeout)
        );
    }
}
