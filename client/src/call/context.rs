//! The state that all of a channel's calls share.

use std::{
    sync::{Arc, atomic::AtomicU64},
    time::Duration,
};

use tokio::{sync::Semaphore, task::JoinSet};

use crate::{
    body::ReplayBudget, config::ServiceConfig, pool::Pool, retry::RetryRules, telemetry::Telemetry,
};

pub(crate) struct ChannelState {
    pub(crate) config: ServiceConfig,
    pub(crate) retry_rules: RetryRules,
    pub(crate) default_timeout: Option<Duration>,
    pub(crate) in_flight_permits: Arc<Semaphore>,
    pub(crate) replay_budget: Arc<ReplayBudget>,
    pub(crate) pool: Arc<Pool>,
    pub(crate) authorization: Option<http::HeaderValue>,
    pub(crate) telemetry: Telemetry,
    pub(crate) call_count: AtomicU64,
    pub(crate) attempt_count: AtomicU64,
    /// Dropping these tasks stops name resolution and reconnection.
    pub(crate) _pool_tasks: JoinSet<()>,
}
