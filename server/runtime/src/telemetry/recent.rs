//! What one I/O thread has recorded since its metrics were last added to the totals.

use std::{sync::Arc, time::Instant};

use super::{
    history::HistoryBucket,
    io_event::IoEvent,
    method_metrics::{MethodMetrics, OtelExport},
    method_window::MethodSample,
    outcome::CallOutcome,
};
use crate::types::{MethodId, RefusalReason};

#[derive(Default)]
pub(super) struct Counters {
    pub(super) refusals: [u64; RefusalReason::ALL.len()],
    pub(super) retries: u64,
    pub(super) inline_calls: u64,
    pub(super) io_events: [u64; IoEvent::NAMES.len()],
}

#[derive(Default)]
pub(super) struct RecentMetrics {
    pub(super) export: Option<OtelExport>,
    /// Indexed by [`MethodId`]. Only an id that is a label has an entry, and such an id is never
    /// reused.
    pub(super) methods: Vec<Option<(MethodMetrics, MethodSample)>>,
    pub(super) counters: Counters,
    pub(super) bucket: HistoryBucket,
    /// The end of the second that `bucket` counts. `None` if it is empty.
    pub(super) bucket_end: Option<Instant>,
}

impl Counters {
    pub(super) fn add(&mut self, other: &Self) {
        let own = self.refusals.iter_mut().chain(&mut self.io_events);
        own.zip(other.refusals.iter().chain(&other.io_events))
            .for_each(|(own, added)| *own += added);
        self.retries += other.retries;
        self.inline_calls += other.inline_calls;
    }
}

impl RecentMetrics {
    /// `resolve_label` is called only for a method that has no entry.
    pub(super) fn record(
        &mut self,
        outcome: &CallOutcome,
        resolve_label: impl FnOnce(&CallOutcome) -> (MethodId, Arc<str>),
    ) {
        self.bucket.record_outcome(outcome);
        self.counters.retries += u64::from(outcome.is_retry);
        self.counters.inline_calls += u64::from(outcome.is_inline);
        outcome.refusal.inspect(|reason| self.counters.refusals[*reason as usize] += 1);
        let export = self.export.as_ref();
        let (method, sample) = match self.methods.get_mut(outcome.method.index()) {
            Some(Some(entry)) => entry,
            _ => {
                let (label, name) = resolve_label(outcome);
                self.methods.resize_with(self.methods.len().max(label.index() + 1), || None);
                self.methods[label.index()].get_or_insert_with(|| {
                    (MethodMetrics::new(name, export), MethodSample::default())
                })
            }
        };
        let phase_seconds = outcome.phases.map(|phases| phases.0.map(|time| time.as_secs_f64()));
        method.record(outcome.code, phase_seconds.as_ref(), export);
        sample.record(outcome.code, outcome.refusal, phase_seconds.as_ref());
    }
}
