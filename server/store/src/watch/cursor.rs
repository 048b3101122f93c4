//! Turns the batches of a subscription into the messages of a Watch.

use bytes::{Buf, Bytes};
use raincheck_proto::store::{Event, EventKind, WatchResponse};
use raincheck_store_common::limits::MAX_MESSAGE_BYTES;

use crate::{
    engine_api::{ENTRY_OVERHEAD_BYTES, EventLog, EventRef},
    watchers::{Batches, HistoryGap, Subscription, Topic},
};

/// A message of this size ends with the current transaction.
const TARGET_MESSAGE_BYTES: usize = 64 << 10;

/// A transaction that would exceed this size continues in the next message.
const MAX_EVENT_BYTES: usize = MAX_MESSAGE_BYTES - 1024;

pub(super) struct EventCursor {
    subscription: Subscription,
    /// The events that the subscription has returned and no message has covered yet, with the oldest
    /// batch last.
    unread: Batches,
    /// The revision of the last event that was sent or skipped.
    revision: u64,
}

impl EventCursor {
    /// Fails if the history does not reach the subscription's revision.
    pub(super) fn new(subscription: Subscription) -> Result<Self, HistoryGap> {
        let mut cursor =
            Self { revision: subscription.revision(), subscription, unread: Batches::new() };
        cursor.read_batches()?;
        Ok(cursor)
    }

    /// Returns the next message. If it has no events, it only reports progress.
    pub(super) fn read_response(&mut self) -> Result<WatchResponse, HistoryGap> {
        if self.unread.is_empty() {
            self.read_batches()?;
        }
        let topic = self.subscription.topic();
        let mut response = WatchResponse::default();
        let mut message_bytes = 0;
        while let Some(EventLog { encoded, .. }) = self.unread.last_mut() {
            let mut remaining = &encoded[..];
            while let unread_bytes = remaining.len()
                && let Some(event) = EventRef::decode(&mut remaining)
            {
                let is_selected = event.revision > self.revision && topic.matches(&event);
                let event_bytes = match is_selected {
                    true => {
                        event.key.len().max(topic.key.len())
                            + event.value.len()
                            + ENTRY_OVERHEAD_BYTES
                    }
                    false => 0,
                };
                if event.starts_commit && message_bytes >= TARGET_MESSAGE_BYTES
                    || message_bytes + event_bytes > MAX_EVENT_BYTES
                {
                    response.has_more = !event.starts_commit;
                    response.revision = if response.has_more { 0 } else { self.revision };
                    encoded.advance(encoded.len() - unread_bytes);
                    return Ok(response);
                }
                message_bytes += event_bytes;
                self.revision = self.revision.max(event.revision);
                if is_selected {
                    response.events.push(create_event(topic, &event, encoded));
                }
            }
            self.unread.pop();
        }
        self.revision = self.subscription.revision();
        Ok(WatchResponse { revision: self.revision, ..response })
    }

    /// Waits until [`read_response`](Self::read_response) may have events. Safe to cancel.
    pub(super) async fn wait_for_events(&self) {
        if self.unread.is_empty() {
            self.subscription.wait_for_batches().await;
        }
    }

    fn read_batches(&mut self) -> Result<(), HistoryGap> {
        self.unread = self.subscription.read_batches()?;
        self.unread.reverse();
        Ok(())
    }
}

/// `encoded` is the buffer that `event` borrows from. A bulk delete is narrowed to `topic`.
fn create_event(topic: &Topic, event: &EventRef<'_>, encoded: &Bytes) -> Event {
    let kind = match event.kind {
        EventKind::DeletePrefix if !topic.is_prefix => EventKind::Delete,
        kind => kind,
    };
    let key = match event.key.len() < topic.key.len() {
        true => topic.key.clone(),
        false => String::from_utf8_lossy_owned(event.key.to_vec()),
    };
    Event {
        kind: kind.into(),
        key,
        value: encoded.slice_ref(event.value),
        revision: event.revision,
    }
}
