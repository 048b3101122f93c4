//! The settings for name resolution and connections.

use std::{io, pin::Pin, time::Duration};

use raincheck_wire::connect::{Address, Target};

type ResolveFuture = Pin<Box<dyn Future<Output = io::Result<Vec<Address>>> + Send>>;

pub(crate) struct PoolSettings {
    pub(crate) max_connections: usize,
    pub(crate) refresh_interval: Duration,
    pub(crate) keepalive_interval: Duration,
    pub(crate) keepalive_timeout: Duration,
    pub(crate) resolve: Box<dyn Fn(Target) -> ResolveFuture + Send + Sync>,
}

impl Default for PoolSettings {
    fn default() -> Self {
        Self {
            max_connections: 8,
            refresh_interval: Duration::from_secs(10),
            keepalive_interval: Duration::from_secs(10),
            keepalive_timeout: Duration::from_secs(20),
            resolve: Box::new(|target| Box::pin(async move { target.resolve().await })),
        }
    }
}
