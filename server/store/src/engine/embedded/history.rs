//! Recovers the watch history from the journals, which already hold each batch's keys and values.
//!
//! A batch adds only an outline of its events, in which a put that the batch stores has no key or
//! value. The outline is in the value of `REVISION_KEY`, so compaction discards it.

use std::{collections::VecDeque, io, path::PathBuf};

use bytes::Buf;
use foldhash::{HashMap, HashMapExt};
use lsm_tree::ValueType;
use prost::Message;
use raincheck_proto::store::EventKind;

use super::{
    inspect::journal::{Batch, Segment, parse_segments, read_journal},
    layout::{ENTRIES_ID, HEADER_BYTES, PAST_UTF8, REVISION_KEY, decode, decode_value_revision},
};
use crate::engine_api::{EventLog, EventRef, MAX_HISTORY_BYTES, WriteSet};

/// Its tag is not one of `Watermark`'s, so either decodes from their concatenation.
#[derive(Message)]
struct Outline {
    /// The encoded events, without the puts that are stored and start a transaction. Those are the
    /// revisions that this field omits.
    #[prost(bytes = "vec", tag = "14")]
    events: Vec<u8>,
    /// 0 if the batch has no events, or was not written by a transaction.
    #[prost(uint64, tag = "15")]
    first_revision: u64,
}

pub(super) fn encode_outline(changes: &WriteSet) -> Vec<u8> {
    let mut outline = Outline::default();
    let puts = changes.entries.iter().filter(|change| change.value.is_some());
    let mut stored_revisions = puts.map(|change| change.revision).peekable();
    outline.first_revision = changes.events.iter().next().map_or(0, |event| event.revision);
    for event in changes.events.iter() {
        match stored_revisions.next_if_eq(&event.revision) {
            Some(_) if event.starts_commit => {}
            Some(_) => EventRef { key: &[], value: &[], ..event }.encode(&mut outline.events),
            None => event.encode(&mut outline.events),
        }
    }
    outline.encode_to_vec()
}

/// Returns the last consecutive batches of the journals at `paths`, within the history's limit.
pub(super) fn recover_history(paths: &[PathBuf]) -> io::Result<VecDeque<EventLog>> {
    let mut history = VecDeque::<EventLog>::new();
    let mut size_bytes = 0;
    for path in paths {
        for segment in parse_segments(&read_journal(path)?, None) {
            let Segment::Intact(batch) = segment else { break };
            let Some(events) = recover_events(&batch) else { continue };
            if history.back().is_some_and(|last| last.revision != events.previous_revision) {
                history.clear();
                size_bytes = 0;
            }
            size_bytes += events.size_bytes();
            while size_bytes > MAX_HISTORY_BYTES
                && let Some(evicted) = history.pop_front()
            {
                size_bytes -= evicted.size_bytes();
            }
            history.push_back(events);
        }
    }
    Ok(history)
}

fn recover_events(batch: &Batch<'_>) -> Option<EventLog> {
    let mut entries = HashMap::with_capacity(batch.items.len());
    let mut separated_values = HashMap::new();
    let mut last = None;
    for item in batch.items.iter().filter(|item| item.value_type == ValueType::Value) {
        if item.keyspace_id != ENTRIES_ID {
            separated_values
                .extend(decode_value_revision(item.key).map(|revision| (revision, item)));
        } else if item.key == REVISION_KEY {
            last = Some(decode((*item.decompress_value().ok()?).into()).ok()?);
        } else if item.key < PAST_UTF8 {
            let encoded = item.decompress_value().ok()?;
            entries.insert((&*encoded).try_get_u64().ok()?, (item.key, encoded));
        }
    }
    let last = last?;
    let outline = Outline::decode(last.value).ok().filter(|outline| outline.first_revision > 0)?;
    let mut remaining = &outline.events[..];
    let mut outlined = std::iter::from_fn(|| EventRef::decode(&mut remaining)).peekable();
    let mut encoded = Vec::new();
    for revision in outline.first_revision..=last.revision {
        let event = outlined.next_if(|event| event.revision == revision).unwrap_or(EventRef {
            kind: EventKind::Put,
            starts_commit: true,
            revision,
            key: &[],
            value: &[],
        });
        if !event.key.is_empty() {
            event.encode(&mut encoded);
            continue;
        }
        let (key, entry) = entries.get(&revision)?;
        let value = match separated_values.get(&revision) {
            Some(item) => item.decompress_value().ok()?,
            None => entry.get(HEADER_BYTES..)?.into(),
        };
        EventRef { key, value: &value, ..event }.encode(&mut encoded);
    }
    let previous_revision = batch.previous.as_ref()?.revision;
    Some(EventLog {
        previous_revision,
        revision: last.revision,
        encoded: encoded.into_boxed_slice().into(),
    })
}
