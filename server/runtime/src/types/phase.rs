//! The lifecycle of a server.

use std::sync::atomic::{AtomicU8, Ordering};

use tokio::sync::Notify;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum ServerPhase {
    Serving,
    /// Connections send GOAWAY, and calls in flight may finish.
    Draining,
    /// The grace period has expired, and the remaining calls are aborted.
    Closing,
}

/// Starts at [`ServerPhase::Serving`].
#[derive(Default)]
pub(crate) struct AtomicServerPhase {
    phase: AtomicU8,
    changed: Notify,
}

impl AtomicServerPhase {
    pub(crate) fn get(&self) -> ServerPhase {
        const PHASES: [ServerPhase; 3] =
            [ServerPhase::Serving, ServerPhase::Draining, ServerPhase::Closing];
        PHASES[usize::from(self.phase.load(Ordering::Acquire))]
    }

    pub(crate) fn set(&self, phase: ServerPhase) {
        self.phase.store(phase as u8, Ordering::Release);
        self.changed.notify_waiters();
    }

    /// Waits until the phase is no longer `Serving`.
    pub(crate) async fn wait_for_drain(&self) {
        let changed = self.changed.notified();
        if self.get() == ServerPhase::Serving {
            changed.await;
        }
    }
}
