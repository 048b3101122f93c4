//! The list of a server's connections.

use std::{
    net::SocketAddr,
    sync::{
        Arc, Weak,
        atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed},
    },
    time::Instant,
};

use parking_lot::Mutex;
use slab::Slab;

use super::call_registry::{CallRegistry, CallRegistryEntry};
use crate::{memory::ConnectionBudget, types::CallSnapshot};

/// What the rest of the server needs from a connection, independent of its transport.
pub(crate) trait RegisteredConnection: Send + Sync {
    fn info(&self) -> &ConnectionInfo;

    /// Wakes the connection, so that it reads the new server phase.
    fn notify_phase_change(self: Arc<Self>);
}

pub(crate) struct ConnectionInfo {
    pub(crate) peer: String,
    pub(crate) opened_at: Instant,
    pub(crate) memory_budget: Arc<ConnectionBudget>,
    pub(crate) calls: CallRegistry,
    is_used: AtomicBool,
}

impl ConnectionInfo {
    /// `peer` is `None` for a Unix socket.
    pub(crate) fn new(peer: Option<SocketAddr>, memory_budget: Arc<ConnectionBudget>) -> Self {
        Self {
            peer: peer.map_or_else(|| "local".into(), |address| address.to_string()),
            opened_at: crate::clock::now(),
            memory_budget,
            calls: CallRegistry::default(),
            is_used: AtomicBool::new(false),
        }
    }

    /// Whether a call to one of the user's services has been admitted.
    pub(crate) fn is_used(&self) -> bool {
        self.is_used.load(Relaxed)
    }

    pub(crate) fn mark_used(&self) {
        // Loading first avoids a write to the cache line for every call.
        if !self.is_used() {
            self.is_used.store(true, Relaxed);
        }
    }
}

/// A closed connection stays listed until its last call is complete, but is not counted as open.
#[derive(Default)]
pub(crate) struct ConnectionRegistry {
    open_count: AtomicUsize,
    connections: Mutex<Slab<Weak<dyn RegisteredConnection>>>,
}

impl ConnectionRegistry {
    /// Adds the connection that `create` builds from its key. The connection must call
    /// [`record_close`](Self::record_close) when its socket closes, and
    /// [`unregister`](Self::unregister) when it is dropped.
    pub(crate) fn register<C: RegisteredConnection + 'static>(
        &self,
        create: impl FnOnce(usize) -> C,
    ) -> Arc<C> {
        self.open_count.fetch_add(1, Relaxed);
        let mut connections = self.connections.lock();
        let connection = Arc::new(create(connections.vacant_key()));
        connections.insert(Arc::<C>::downgrade(&connection));
        connection
    }

    pub(crate) fn record_close(&self) {
        self.open_count.fetch_sub(1, Relaxed);
    }

    pub(crate) fn unregister(&self, key: usize) {
        self.connections.lock().remove(key);
    }

    pub(crate) fn open_count(&self) -> usize {
        self.open_count.load(Relaxed)
    }

    pub(crate) fn list_connections(&self) -> Vec<Arc<dyn RegisteredConnection>> {
        self.connections.lock().iter().filter_map(|(_, connection)| connection.upgrade()).collect()
    }

    /// Visits every call in flight. A connection's list is locked only while it is copied.
    pub(crate) fn visit_calls(&self, mut visit: impl FnMut(CallRegistryEntry, CallSnapshot)) {
        for connection in self.list_connections() {
            let entries: Vec<_> =
                connection.info().calls.lock().iter().map(|(_, entry)| entry.clone()).collect();
            for entry in entries {
                if let Some(snapshot) = entry.call.capture_snapshot() {
                    visit(entry, snapshot);
                }
            }
        }
    }
}
