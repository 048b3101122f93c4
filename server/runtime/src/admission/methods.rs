//! The method table: each method's options and calls in flight.
//!
//! A tonic service does not list its methods, so methods without a protobuf descriptor are learned
//! from arriving calls. Clients can send arbitrary paths, so the table has a maximum size, and a
//! name is retained and used as a metric label only once the method is verified to exist.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use foldhash::HashMap;
use raincheck_wire::trace::OTHER_METHOD;
use slab::Slab;

use super::{
    backlog::{Backlog, BacklogAction},
    builtin,
    concurrency_limit::AdaptiveConcurrencyLimit,
    cost::CallCost,
    limit_change::{LimitChange, LimitChangeTracker},
    selector::MethodSelector,
    timeouts::TimeoutSettings,
};
use crate::types::{ExecutorKind, HTTP_SERVICE, LimitClass, MethodId, ServerTimeouts};

const MAX_METHODS: usize = 1024;
/// A catch-all route verifies any path, so route groups may take only part of the table.
const MAX_HTTP_LABELS: usize = 64;
const MAX_PATH_BYTES: usize = 256;
const EVICTION_INTERVAL: Duration = Duration::from_secs(1);

/// Represents every method that does not fit in the table.
const OVERFLOW_METHOD: MethodId = MethodId(0);

/// An option that changes how a method's calls are run. See [`Server::mark`](crate::Server::mark).
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Mark {
    /// The handler never blocks and uses little CPU, so it always runs on the I/O thread, where
    /// others run only while they prove short. Admission still applies.
    Inline,
    /// A long poll or an endless stream. It counts against `max_long_lived`, is exempt from latency
    /// control and from the server's timeouts, and is terminated when draining starts. A stream
    /// without this mark counts against the same limit, but gets the drain's grace period.
    LongLived,
    /// A health check or heartbeat. It has reserved capacity and a dedicated handler thread, so
    /// that overload does not trigger a failover.
    Critical,
}

pub(super) struct Method {
    pub(super) class: LimitClass,
    pub(super) executor: ExecutorKind,
    /// Set even if `class` is `LongLived`.
    pub(super) is_critical: bool,
    pub(super) is_builtin: bool,
    pub(super) timeouts: ServerTimeouts,
    /// The cost over all of its flows.
    pub(super) cost: CallCost,
    /// Created when a call first has to wait for `concurrency_limit`.
    pub(super) backlog: Option<Box<Backlog>>,
    pub(super) concurrency_limit: AdaptiveConcurrencyLimit,
    limit_tracker: LimitChangeTracker,
    /// Calls in flight, excluding long-lived ones.
    pub(super) in_flight: u32,
    pub(super) long_lived: u32,
    name: Arc<str>,
    is_verified: bool,
}

pub(crate) struct MethodTable {
    method_options: Vec<(MethodSelector, Mark)>,
    timeouts: TimeoutSettings,
    ids: HashMap<Box<str>, MethodId>,
    methods: Slab<Method>,
    http_label_count: usize,
    next_eviction_at: Instant,
}

impl MethodTable {
    pub(crate) fn new(
        method_options: Vec<(MethodSelector, Mark)>,
        timeouts: TimeoutSettings,
        verified_paths: &[String],
        now: Instant,
    ) -> Self {
        let mut table = Self {
            method_options,
            timeouts,
            ids: HashMap::default(),
            methods: Slab::new(),
            http_label_count: 0,
            next_eviction_at: now,
        };
        table.methods.insert(Method::new(OTHER_METHOD, |_| false, &table.timeouts));
        for path in verified_paths {
            let id = table.find_or_insert(path, now);
            table.resolve_label(id, true);
        }
        table
    }

    /// Returns the label under which metrics count a call to `id`, after marking the method as
    /// verified if `is_verified`. The id of a label is never reused for another method.
    pub(crate) fn resolve_label(&mut self, id: MethodId, is_verified: bool) -> MethodId {
        let Some(method) = self.methods.get_mut(id.index()) else { return OVERFLOW_METHOD };
        if is_verified && !method.is_verified {
            let is_http =
                method.name.split_once('/').is_some_and(|(service, _)| service == HTTP_SERVICE);
            method.is_verified = !is_http || self.http_label_count < MAX_HTTP_LABELS;
            self.http_label_count += usize::from(is_http && method.is_verified);
        }
        if method.is_verified { id } else { OVERFLOW_METHOD }
    }

    pub(super) fn find_label(&mut self, path: &str) -> MethodId {
        self.ids.get(path).copied().map_or(OVERFLOW_METHOD, |id| self.resolve_label(id, false))
    }

    pub(crate) fn name(&self, id: MethodId) -> Arc<str> {
        self.methods
            .get(id.index())
            .map_or_else(|| OTHER_METHOD.into(), |method| method.name.clone())
    }

    pub(super) fn has_backlog(&self, id: MethodId) -> bool {
        let backlog = self.methods.get(id.index()).and_then(|method| method.backlog.as_ref());
        backlog.is_some_and(|backlog| backlog.has_calls())
    }

    /// Returns the engaged adaptive concurrency limits of verified methods.
    pub(super) fn list_limits(&self, now: Instant) -> Vec<(Arc<str>, f64)> {
        let verified =
            self.methods.iter().map(|(_, method)| method).filter(|method| method.is_verified);
        verified
            .filter_map(|method| {
                Some((method.name.clone(), method.concurrency_limit.limit(now)?.into()))
            })
            .collect()
    }

    pub(super) fn find_or_insert(&mut self, path: &str, now: Instant) -> MethodId {
        if let Some(id) = self.ids.get(path) {
            return *id;
        }
        if self.ids.len() >= MAX_METHODS && now >= self.next_eviction_at {
            self.next_eviction_at = now + EVICTION_INTERVAL;
            self.evict_unverified();
        }
        // A method that is selected by its full name gets an entry even if the table is full.
        let is_named = || {
            let marked = self.method_options.iter().map(|(selector, _)| selector);
            let timed = self.timeouts.methods.iter().map(|(selector, _)| selector);
            marked.chain(timed).any(|selector| path.get(1..) == Some(&selector.0))
        };
        if (self.ids.len() >= MAX_METHODS || path.len() > MAX_PATH_BYTES) && !is_named() {
            return OVERFLOW_METHOD;
        }
        let has_mark = |expected| {
            self.method_options
                .iter()
                .any(|(selector, mark)| *mark == expected && selector.covers(path))
        };
        let id = MethodId(self.methods.insert(Method::new(path, has_mark, &self.timeouts)) as u32);
        self.ids.insert(path.into(), id);
        id
    }

    pub(super) fn get_mut(&mut self, id: MethodId) -> &mut Method {
        &mut self.methods[id.0 as usize]
    }

    pub(super) fn iter_mut(&mut self) -> impl Iterator<Item = &mut Method> {
        self.methods.iter_mut().map(|(_, method)| method)
    }

    fn evict_unverified(&mut self) {
        self.ids.retain(|_, MethodId(index)| {
            let method = &self.methods[*index as usize];
            let is_retained = method.is_verified || method.in_flight + method.long_lived > 0;
            if !is_retained {
                self.methods.remove(*index as usize);
            }
            is_retained
        });
    }
}

impl Method {
    fn new(path: &str, has_mark: impl Fn(Mark) -> bool, timeouts: &TimeoutSettings) -> Self {
        let name = path.strip_prefix('/').unwrap_or(path);
        let class = match (has_mark(Mark::LongLived), has_mark(Mark::Critical)) {
            (true, _) => LimitClass::LongLived,
            (_, true) => LimitClass::Critical,
            _ => LimitClass::Regular,
        };
        let executor = match (has_mark(Mark::Inline), has_mark(Mark::Critical)) {
            (true, _) => ExecutorKind::Inline,
            (_, true) => ExecutorKind::Critical,
            _ => ExecutorKind::Pool,
        };
        let concurrency_limit = AdaptiveConcurrencyLimit::default();
        Self {
            class,
            executor,
            is_critical: has_mark(Mark::Critical),
            is_builtin: builtin::is_builtin(name),
            timeouts: timeouts.select_timeouts(path, class),
            cost: CallCost::default(),
            backlog: None,
            concurrency_limit,
            limit_tracker: LimitChangeTracker::default(),
            in_flight: 0,
            long_lived: 0,
            name: name.into(),
            is_verified: false,
        }
    }

    pub(super) fn check_limit_change(&mut self, now: Instant) -> Option<LimitChange> {
        let read_limit = || self.concurrency_limit.limit(now).map(f64::from);
        let (previous_limit, limit) = self.limit_tracker.check_change(read_limit, now)?;
        let method = if self.is_verified { self.name.clone() } else { OTHER_METHOD.into() };
        Some(LimitChange { method, previous_limit, limit })
    }

    /// Calls in flight that count against the concurrency limit.
    pub(super) fn count_active_calls(&self) -> u32 {
        self.in_flight - self.backlog.as_ref().map_or(0, |backlog| backlog.inactive_count())
    }

    /// Returns the number of calls that may start now, or `None` if there is no limit.
    pub(super) fn count_free_slots(&self, now: Instant) -> Option<u32> {
        Some(self.concurrency_limit.limit(now)?.saturating_sub(self.count_active_calls()))
    }

    /// Starts calls from the backlog, as far as the concurrency limit allows.
    pub(super) fn start_waiting_calls(&mut self, actions: &mut Vec<BacklogAction>, now: Instant) {
        let Some(backlog) = self.backlog.as_mut().filter(|backlog| backlog.has_calls()) else {
            return;
        };
        let active_count = self.in_flight - backlog.inactive_count();
        let limit = self.concurrency_limit.limit(now).unwrap_or(u32::MAX);
        self.concurrency_limit.record_backlog(backlog.inactive_count(), now);
        backlog.start_calls(active_count..limit, actions, now);
    }

    pub(super) fn record_backlog_refusal(&mut self, timeout: Option<Duration>, now: Instant) {
        self.concurrency_limit.record_refusal(now);
        self.backlog.get_or_insert_default().standing_queue.record_refusal(timeout, now);
    }

    pub(super) fn call_count_mut(&mut self, class: LimitClass) -> &mut u32 {
        if class == LimitClass::LongLived { &mut self.long_lived } else { &mut self.in_flight }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn method_table_limits_unknown_names_and_retains_verified() {
        let now = Instant::now();
        let mut methods = MethodTable::new(
            vec![(MethodSelector::new("a.B/Beat"), Mark::Critical)],
            TimeoutSettings::default(),
            &["/a.B/Real".into()],
            now,
        );
        let verified = methods.find_or_insert("/a.B/Real", now);
        for index in 0..10 * MAX_METHODS {
            methods.find_or_insert(&format!("/a.B/Unknown{index}"), now);
        }
        assert_eq!(methods.ids.len(), MAX_METHODS);
        assert_eq!(methods.find_label("/a.B/Unknown1").0, OVERFLOW_METHOD.0);
        let heartbeat = methods.find_or_insert("/a.B/Beat", now);
        assert_eq!(methods.get_mut(heartbeat).executor, ExecutorKind::Critical);

        let later = now + EVICTION_INTERVAL;
        assert_ne!(methods.find_or_insert("/a.B/Late", later).0, OVERFLOW_METHOD.0);
        assert_eq!(methods.find_or_insert("/a.B/Real", later).0, verified.0);
    }
}
