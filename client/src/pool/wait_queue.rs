//! The calls that wait for a stream, in order of arrival.

use std::collections::BTreeMap;

use smallvec::SmallVec;
use tokio::sync::oneshot;

use super::connection::{EndpointId, StreamPermit};

/// A stream, or the cause of an outage.
pub(super) type AcquireResult = Result<StreamPermit, String>;

struct Waiter {
    tried_endpoints: SmallVec<EndpointId, 2>,
    wait_for_ready: bool,
    sender: oneshot::Sender<AcquireResult>,
}

/// `max_in_flight` limits its length, since a call removes its entry when it stops waiting.
#[derive(Default)]
pub(super) struct WaitQueue {
    waiters: BTreeMap<u64, Waiter>,
    next_key: u64,
}

impl WaitQueue {
    pub(super) fn is_empty(&self) -> bool {
        self.waiters.is_empty()
    }

    /// Returns the key for [`remove`](Self::remove), and the receiver of the result.
    pub(super) fn push(
        &mut self,
        tried_endpoints: &[EndpointId],
        wait_for_ready: bool,
    ) -> (u64, oneshot::Receiver<AcquireResult>) {
        let (sender, receiver) = oneshot::channel();
        let tried_endpoints = tried_endpoints.iter().copied().collect();
        self.next_key += 1;
        self.waiters.insert(self.next_key, Waiter { tried_endpoints, wait_for_ready, sender });
        (self.next_key, receiver)
    }

    pub(super) fn remove(&mut self, key: u64) {
        self.waiters.remove(&key);
    }

    /// Gives each waiter a stream, until `acquire` finds none for a waiter's tried endpoints.
    pub(super) fn assign_streams(
        &mut self,
        mut acquire: impl FnMut(&[EndpointId]) -> Option<StreamPermit>,
    ) {
        while let Some(first) = self.waiters.first_entry()
            && let Some(permit) = acquire(&first.get().tried_endpoints)
        {
            let _ = first.remove().sender.send(Ok(permit));
        }
    }

    /// Fails the waiters that have not set `wait_for_ready`.
    pub(super) fn report_outage(&mut self, cause: &str) {
        for (_, waiter) in self.waiters.extract_if(.., |_, waiter| !waiter.wait_for_ready) {
            let _ = waiter.sender.send(Err(cause.into()));
        }
    }
}
