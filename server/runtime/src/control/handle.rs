//! [`Control`]: the user's handle to a server.

use std::{fmt, sync::Arc};

use super::{state::ServerState, stats::Stats};
use crate::{
    admission::Limits,
    config::Tls,
    error::Error,
    telemetry::{Histogram, Metric},
};

/// Inspects and reconfigures a server from any thread. See
/// [`Server::control`](crate::Server::control).
#[derive(Clone)]
pub struct Control(pub(crate) Arc<ServerState>);

impl Control {
    /// The current limits.
    pub fn limits(&self) -> Limits {
        self.0.admission().limits()
    }

    /// Changes the limits of a running server. Calls in flight continue, even above a lowered
    /// limit.
    pub fn set_limits(&self, limits: Limits) -> Result<(), Error> {
        self.0.validate_limits(&limits)?;
        if limits != self.limits() {
            tracing::debug!(?limits, "limits changed");
        }
        self.0.set_limits(limits);
        Ok(())
    }

    /// Uses `tls` for new connections, for example after a certificate is renewed.
    pub fn set_tls_config(&self, tls: impl Into<Tls>) {
        self.0.tls().set(tls.into());
    }

    /// Adds a histogram to the server's metrics, or returns the one that has this name.
    pub fn histogram(&self, metric: Metric) -> Histogram {
        self.0.metrics().register_histogram(metric)
    }

    /// Sets the health status of the whole server. While it is `false`, every service is reported
    /// as NOT_SERVING. Calls are still admitted.
    pub fn set_serving(&self, is_serving: bool) {
        self.set_service_serving("", is_serving);
    }

    /// Sets the health status of one service, given its full name.
    pub fn set_service_serving(&self, service: &str, is_serving: bool) {
        self.0.set_service_serving(service, is_serving);
    }

    /// Stops a server that cannot recover, so that its supervisor restarts it. Health changes to
    /// NOT_SERVING permanently, the server drains, and `serve` returns [`Error::Failed`].
    pub fn fail(&self, cause: impl Into<String>) {
        self.0.fail(cause.into());
    }

    /// Whether the health status of the whole server is SERVING.
    pub fn is_serving(&self) -> bool {
        self.0.is_serving()
    }

    /// Returns the server's current load.
    pub fn stats(&self) -> Stats {
        self.0.collect_stats()
    }
}

impl fmt::Debug for Control {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Control").field(&self.stats()).finish()
    }
}
