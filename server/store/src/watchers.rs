//! The subscriptions of Wait and Watch calls.
//!
//! A subscription has no queue. It is a position in the shared history, so a slow one costs no
//! memory and delays no other. One that has read everything parks on its topic, and then costs
//! nothing until that topic changes.

mod history;
#[cfg(test)]
mod tests;
mod topics;

use std::sync::Arc;

use parking_lot::Mutex;
use tonic::Status;

pub(crate) use self::{history::Batches, topics::Topic};
use self::{
    history::History,
    topics::{Topics, Trigger},
};
use crate::events::EventLog;

#[derive(Default)]
pub(crate) struct WatchRegistry(Mutex<RegistryState>);

#[derive(Default)]
struct RegistryState {
    topics: Topics,
    history: History,
    /// Incremented when the store is rewound.
    rewind_count: u64,
}

/// The changes after `revision` are unknown.
#[derive(Debug, PartialEq)]
pub(crate) struct HistoryGap {
    pub(crate) revision: u64,
    pub(crate) start_revision: u64,
}

impl From<HistoryGap> for Status {
    fn from(HistoryGap { revision, start_revision }: HistoryGap) -> Self {
        let cause = match revision < start_revision {
            true => "",
            false => ": the store never had that revision, or lost it in a restore",
        };
        Self::out_of_range(format!(
            "revision {revision} is not in the store's history, which starts at revision \
             {start_revision}{cause}; watch again with a snapshot"
        ))
    }
}

impl WatchRegistry {
    /// Adds a durable and readable batch to the history, and wakes its subscribers. An out-of-order
    /// batch is ignored: the engine's change feed has already published it, or will after the other
    /// replica's batch that precedes it.
    pub(crate) fn publish_changes(&self, batch: EventLog) {
        if batch.encoded.is_empty() {
            return;
        }
        let state = &mut *self.0.lock();
        if batch.previous_revision != state.history.revision() {
            return;
        }
        if !state.topics.is_empty() {
            state
                .topics
                .remove_matching(batch.iter(), |trigger| trigger.fire(batch.previous_revision));
        }
        state.history.push_batch(batch);
    }

    /// Moves to `revision` without knowing which keys changed, and so wakes every subscriber.
    pub(crate) fn skip_to(&self, revision: u64) {
        let state = &mut *self.0.lock();
        let previous_revision =
            std::mem::replace(&mut state.history, History::new(revision)).revision();
        state.rewind_count += u64::from(revision < previous_revision);
        state.topics.remove_under_prefix(b"", |trigger| trigger.fire(previous_revision));
    }

    pub(crate) fn has_waiters(&self) -> bool {
        !self.0.lock().topics.is_empty()
    }

    /// The revision up to which every change has been published.
    pub(crate) fn revision(&self) -> u64 {
        self.0.lock().history.revision()
    }

    /// Subscribes to the changes to `topic` after `revision`, which the engine must have reached.
    pub(crate) fn subscribe(self: &Arc<Self>, topic: Topic, revision: u64) -> Subscription {
        let rewind_count = self.0.lock().rewind_count;
        Subscription {
            registry: self.clone(),
            topic,
            revision,
            rewind_count,
            position: Position::Reading,
        }
    }

    /// The error for a `revision` that the engine has not reached.
    pub(crate) fn create_gap(&self, revision: u64) -> HistoryGap {
        HistoryGap { revision, start_revision: self.0.lock().history.start_revision() }
    }
}

pub(crate) struct Subscription {
    registry: Arc<WatchRegistry>,
    topic: Topic,
    revision: u64,
    rewind_count: u64,
    position: Position,
}

enum Position {
    /// The history may have unread batches.
    Reading,
    /// It has read the entire history, and waits for a change to its topic.
    Parked(Arc<Trigger>),
    /// Its revision is from another replica, and it waits for this one to catch up.
    Ahead(Arc<Trigger>),
}

impl Subscription {
    pub(crate) fn topic(&self) -> &Topic {
        &self.topic
    }

    /// Every matching change up to this revision has been read.
    pub(crate) fn revision(&self) -> u64 {
        self.revision
    }

    /// Whether the last read reached the end of the history.
    pub(crate) fn is_caught_up(&self) -> bool {
        matches!(self.position, Position::Parked(_))
    }

    /// Returns the next batches that may match the topic, and advances past them. The first may
    /// also have events from before [`revision`](Self::revision).
    pub(crate) fn read_batches(&mut self) -> Result<Batches, HistoryGap> {
        let RegistryState { topics, history, rewind_count } = &mut *self.registry.0.lock();
        if let Position::Parked(trigger) = &self.position {
            self.revision = trigger.unchanged_revision().unwrap_or(history.revision());
        }
        let gap = HistoryGap { revision: self.revision, start_revision: history.start_revision() };
        if *rewind_count != self.rewind_count {
            return Err(gap);
        }
        if self.revision > history.revision() {
            self.position = Position::Ahead(topics.get_or_create_trigger(&create_root_topic()));
            return Ok(Batches::new());
        }
        let batches = history.read_after(self.revision).ok_or(gap)?;
        self.revision = batches.last().map_or(self.revision, |batch| batch.revision);
        self.position = match self.revision == history.revision() {
            true => Position::Parked(topics.get_or_create_trigger(&self.topic)),
            false => Position::Reading,
        };
        Ok(batches)
    }

    /// Waits until [`read_batches`](Self::read_batches) may have more to return. Safe to cancel.
    pub(crate) async fn wait_for_batches(&self) {
        match &self.position {
            Position::Reading => tokio::task::coop::consume_budget().await,
            Position::Parked(trigger) | Position::Ahead(trigger) => {
                trigger.wait_until_fired().await
            }
        }
    }
}

impl Drop for Subscription {
    fn drop(&mut self) {
        let topics = &mut self.registry.0.lock().topics;
        match std::mem::replace(&mut self.position, Position::Reading) {
            Position::Reading => {}
            Position::Parked(trigger) => topics.release_trigger(&self.topic, trigger),
            Position::Ahead(trigger) => topics.release_trigger(&create_root_topic(), trigger),
        }
    }
}

/// The topic that matches every change.
fn create_root_topic() -> Topic {
    Topic { key: String::new(), is_prefix: true }
}
