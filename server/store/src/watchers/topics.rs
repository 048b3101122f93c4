//! The keys and prefixes on which subscriptions are parked.
//!
//! Matching a change costs one lookup for its key and one per distinct length of watched prefix,
//! regardless of the number of subscriptions.

use std::{
    collections::BTreeMap,
    sync::{Arc, OnceLock},
};

use foldhash::HashMap;
use raincheck_proto::store::EventKind;
use tokio::sync::Notify;

use crate::events::EventRef;

/// A watched key or prefix.
#[derive(Clone, Debug, Default)]
pub(crate) struct Topic {
    pub(crate) key: String,
    pub(crate) is_prefix: bool,
}

impl Topic {
    pub(crate) fn matches(&self, event: &EventRef<'_>) -> bool {
        let key = self.key.as_bytes();
        let is_direct_match =
            if self.is_prefix { event.key.starts_with(key) } else { event.key == key };
        is_direct_match || event.kind == EventKind::DeletePrefix && key.starts_with(event.key)
    }
}

/// Fires once, at the next change to a topic. All of the topic's parked subscriptions share it.
#[derive(Default)]
pub(super) struct Trigger {
    /// Set when it fires. The topic did not change up to this revision.
    unchanged_revision: OnceLock<u64>,
    notify: Notify,
}

impl Trigger {
    pub(super) fn unchanged_revision(&self) -> Option<u64> {
        self.unchanged_revision.get().copied()
    }

    pub(super) fn fire(&self, unchanged_revision: u64) {
        let _ = self.unchanged_revision.set(unchanged_revision);
        self.notify.notify_waiters();
    }

    pub(super) async fn wait_until_fired(&self) {
        let notified = self.notify.notified();
        if self.unchanged_revision.get().is_none() {
            notified.await;
        }
    }
}

#[derive(Default)]
pub(super) struct Topics {
    keys: HashMap<Box<[u8]>, Arc<Trigger>>,
    /// By the length of the prefix. No map is empty.
    prefixes: BTreeMap<usize, HashMap<Box<[u8]>, Arc<Trigger>>>,
}

impl Topics {
    pub(super) fn is_empty(&self) -> bool {
        self.keys.is_empty() && self.prefixes.is_empty()
    }

    pub(super) fn get_or_create_trigger(&mut self, topic: &Topic) -> Arc<Trigger> {
        let triggers = self.get_triggers(topic);
        match triggers.get(topic.key.as_bytes()) {
            Some(trigger) => trigger.clone(),
            None => triggers.entry(topic.key.as_bytes().into()).or_default().clone(),
        }
    }

    /// Removes `topic` if `trigger` was its last subscription.
    pub(super) fn release_trigger(&mut self, topic: &Topic, trigger: Arc<Trigger>) {
        drop(trigger);
        let triggers = self.get_triggers(topic);
        let key = topic.key.as_bytes();
        if triggers.get(key).is_some_and(|trigger| Arc::strong_count(trigger) == 1) {
            triggers.remove(key);
        }
        self.remove_empty_maps();
    }

    /// Removes the topics that `events` match, and passes their triggers to `fire`.
    pub(super) fn remove_matching<'a>(
        &mut self,
        events: impl Iterator<Item = EventRef<'a>>,
        mut fire: impl FnMut(Arc<Trigger>),
    ) {
        for event in events {
            self.keys.remove(event.key).into_iter().for_each(&mut fire);
            for (&length, triggers) in self.prefixes.range_mut(..=event.key.len()) {
                triggers.remove(&event.key[..length]).into_iter().for_each(&mut fire);
            }
            if event.kind == EventKind::DeletePrefix {
                self.remove_under_prefix(event.key, &mut fire);
            }
        }
        self.remove_empty_maps();
    }

    /// Removes the topics that start with `prefix`, and passes their triggers to `fire`.
    pub(super) fn remove_under_prefix(&mut self, prefix: &[u8], fire: impl FnMut(Arc<Trigger>)) {
        let maps = self.prefixes.values_mut().chain([&mut self.keys]);
        let removed =
            maps.flat_map(|triggers| triggers.extract_if(|key, _| key.starts_with(prefix)));
        removed.map(|(_, trigger)| trigger).for_each(fire);
        self.remove_empty_maps();
    }

    fn get_triggers(&mut self, topic: &Topic) -> &mut HashMap<Box<[u8]>, Arc<Trigger>> {
        match topic.is_prefix {
            true => self.prefixes.entry(topic.key.len()).or_default(),
            false => &mut self.keys,
        }
    }

    fn remove_empty_maps(&mut self) {
        self.prefixes.retain(|_, triggers| !triggers.is_empty());
    }
}
