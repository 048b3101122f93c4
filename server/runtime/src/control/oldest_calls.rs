//! [`OldestCalls`]: the calls that have been in flight the longest.

use std::{sync::Arc, time::Instant};

use opentelemetry::TraceId;

use super::state::ServerState;
use crate::{
    registry::CallRegistryEntry,
    types::{CallSnapshot, Caller},
};

const MAX_LISTED: usize = 100;

/// Each list has the oldest call first.
pub(crate) struct OldestCalls {
    pub(crate) regular: Vec<ListedCall>,
    /// Listed separately, because they are expected to be old and would hide the stuck calls.
    pub(crate) long_lived: Vec<ListedCall>,
    /// The numbers of calls, including those that the lists omit.
    pub(crate) regular_count: usize,
    pub(crate) long_lived_count: usize,
    pub(crate) captured_at: Instant,
}

pub(crate) struct ListedCall {
    pub(crate) method: Arc<str>,
    pub(crate) caller: Caller,
    pub(crate) arrival: Instant,
    pub(crate) trace_id: Option<TraceId>,
    pub(crate) snapshot: CallSnapshot,
}

impl OldestCalls {
    pub(crate) fn capture(state: &ServerState) -> Self {
        let mut lists = [Vec::new(), Vec::new()];
        let mut counts = [0; 2];
        state.connections().visit_calls(|entry, snapshot| {
            counts[usize::from(snapshot.is_long_lived)] += 1;
            let list = &mut lists[usize::from(snapshot.is_long_lived)];
            list.push((entry, snapshot));
            if list.len() >= 4 * MAX_LISTED {
                retain_oldest(list);
            }
        });
        let captured_at = Instant::now();
        let resolve_call = |(entry, snapshot): (CallRegistryEntry, CallSnapshot)| {
            let (method, caller) = state.admission().resolve_names(entry.method, entry.caller);
            let trace_id = entry.call.trace.as_ref().and_then(|trace| trace.id());
            ListedCall { method, caller, arrival: entry.call.arrival, trace_id, snapshot }
        };
        let [regular, long_lived] = lists.map(|mut list| {
            retain_oldest(&mut list);
            list.into_iter().map(resolve_call).collect()
        });
        let [regular_count, long_lived_count] = counts;
        Self { regular, long_lived, regular_count, long_lived_count, captured_at }
    }
}

fn retain_oldest(list: &mut Vec<(CallRegistryEntry, CallSnapshot)>) {
    list.sort_by_key(|(entry, _)| entry.call.arrival);
    list.truncate(MAX_LISTED);
}
