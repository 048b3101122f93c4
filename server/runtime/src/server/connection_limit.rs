//! Enforces the limit on connections.
//!
//! Opening a connection needs no credentials. At the limit, a new connection therefore evicts the
//! oldest unused one: one on which no call has been admitted, other than to a built-in service.

use std::{
    collections::VecDeque,
    sync::Arc,
    time::{Duration, Instant},
};

use tonic::transport::server::Connected;

use crate::{
    config::{FileDescriptorGuard, has_free_descriptor},
    connection::{AssignedConnection, CONNECTION_LOG_TARGET, ConnectionContext, Io, IoThreads},
};

/// Time for a handshake and a first call, so that the connections in a burst do not evict each
/// other.
const MIN_EVICTION_AGE: Duration = Duration::from_secs(1);

const WARNING_INTERVAL: Duration = Duration::from_secs(60);

#[derive(Default)]
pub(super) struct ConnectionLimiter {
    /// Oldest first. Those that have been used or closed are removed lazily.
    candidates: VecDeque<AssignedConnection>,
    warned_at: Option<Instant>,
}

impl ConnectionLimiter {
    /// Serves `socket`, or closes it if the limit is reached and no connection can be evicted.
    pub(super) async fn admit_connection(
        &mut self,
        socket: impl Io + Connected,
        io_threads: &IoThreads,
        context: &Arc<ConnectionContext>,
    ) {
        // Only this task increments the count, so it cannot rise after this check.
        let connection_count = context.connections.open_count();
        let max_connections = context.admission.max_connections();
        let is_at_file_limit = !has_free_descriptor();
        if is_at_file_limit {
            self.warn_of_file_limit(connection_count, max_connections);
        }
        let is_full = is_at_file_limit || connection_count >= max_connections;
        if is_full && !self.evict_connection().await {
            tracing::debug!(target: CONNECTION_LOG_TARGET, connection_count, max_connections, "closed a new connection at the connection limit");
            return;
        }
        if self.candidates.len() > 2 * connection_count {
            self.candidates.retain(|connection| connection.get_age_if_unused().is_some());
        }
        let file_descriptor = FileDescriptorGuard::for_connection();
        self.candidates.push_back(io_threads.assign_connection(socket, context, file_descriptor));
    }

    /// Returns whether a connection was evicted. Waits until its file descriptor is closed.
    async fn evict_connection(&mut self) -> bool {
        while let Some(connection) = self.candidates.front_mut() {
            match connection.get_age_if_unused() {
                None => drop(self.candidates.pop_front()),
                Some(age) if age < MIN_EVICTION_AGE => break,
                Some(age) => {
                    connection.evict().await;
                    tracing::debug!(target: CONNECTION_LOG_TARGET, ?age, "evicted an unused connection");
                    self.candidates.pop_front();
                    return true;
                }
            }
        }
        false
    }

    fn warn_of_file_limit(&mut self, connections: usize, max_connections: usize) {
        if self.warned_at.is_none_or(|time| time.elapsed() >= WARNING_INTERVAL) {
            self.warned_at = Some(Instant::now());
            tracing::warn!(
                connections,
                max_connections,
                "closing connections: the limit on open files (RLIMIT_NOFILE) allows no more"
            );
        }
    }
}
