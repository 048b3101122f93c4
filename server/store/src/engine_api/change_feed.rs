//! Notifications from an engine to the store.

use std::sync::Arc;

use raincheck::Control;

use crate::{events::EventLog, watchers::WatchRegistry};

/// Receives an engine's notifications of other replicas' changes and of database outages.
pub struct ChangeFeed {
    pub(crate) watchers: Arc<WatchRegistry>,
    pub(crate) server: Control,
}

impl ChangeFeed {
    /// The revision up to which every change has been published.
    pub fn revision(&self) -> u64 {
        self.watchers.revision()
    }

    /// Whether any Wait or Watch call is pending, in which case the engine should poll frequently.
    pub fn has_waiters(&self) -> bool {
        self.watchers.has_waiters()
    }

    /// Publishes a durable batch. It is ignored unless it follows [`revision`](Self::revision).
    pub fn publish_changes(&self, events: EventLog) {
        raincheck::batch(|| self.watchers.publish_changes(events));
    }

    /// Reports that the store has reached `revision` through unknown changes. Wakes every waiter.
    pub fn skip_to(&self, revision: u64) {
        raincheck::batch(|| self.watchers.skip_to(revision));
    }

    /// Reports whether the database is available, which determines the server's readiness.
    pub fn set_available(&self, is_available: bool) {
        self.server.set_serving(is_available);
    }
}
