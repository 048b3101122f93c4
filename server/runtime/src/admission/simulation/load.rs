//! The calls of a simulation, and the summary of their results.

use std::{ops::Range, time::Instant};

use crate::types::{AdmissionPermit, HOLD_TIMEOUT};

/// A client. Times are in seconds throughout.
#[derive(Clone, Copy, PartialEq)]
pub(super) struct Source {
    /// `None` for a client that cycles through `name_count` names.
    pub(super) caller: Option<&'static str>,
    pub(super) name_count: usize,
    pub(super) address: &'static str,
    pub(super) path: &'static str,
    pub(super) timeout: Option<f64>,
}

impl Source {
    pub(super) fn new(caller: &'static str, timeout: impl Into<Option<f64>>) -> Self {
        Self {
            caller: Some(caller),
            name_count: 1,
            address: "10.0.0.1",
            path: "/sim.Service/Call",
            timeout: timeout.into(),
        }
    }

    pub(super) fn timeout_seconds(&self) -> f64 {
        self.timeout.unwrap_or(HOLD_TIMEOUT.as_secs_f64())
    }
}

/// The time that one call spends in each stage, in this order.
#[derive(Clone, Copy, Default)]
pub(super) struct CallCost {
    pub(super) handler: f64,
    /// Independent of other calls.
    pub(super) wait: f64,
    pub(super) backend: f64,
}

/// Takes the arrival time and a random number between 0 and 1.
pub(super) type CostFunction<'a> = &'a dyn Fn(f64, f64) -> CallCost;

pub(super) fn handler(handler: f64) -> impl Fn(f64, f64) -> CallCost {
    move |_, _| CallCost { handler, ..CallCost::default() }
}

pub(super) fn backend(backend: f64) -> impl Fn(f64, f64) -> CallCost {
    move |_, _| CallCost { backend, ..CallCost::default() }
}

pub(super) struct CallRecord {
    pub(super) source: Source,
    pub(super) sent: f64,
    pub(super) cost: CallCost,
    pub(super) permit: Option<AdmissionPermit>,
    pub(super) started: Option<Instant>,
    pub(super) is_refused: bool,
    pub(super) latency: f64,
}

impl CallRecord {
    pub(super) fn is_on_time(&self) -> bool {
        !self.is_refused && self.latency < self.source.timeout_seconds()
    }
}

/// The results of the calls that were sent in a time range. Counts are per second.
#[derive(Debug)]
pub(super) struct Summary {
    pub(super) sent: f64,
    pub(super) on_time: f64,
    pub(super) refused: f64,
    pub(super) late: f64,
    pub(super) p99_seconds: f64,
}

pub(super) struct Load {
    pub(super) calls: Vec<CallRecord>,
    random: fastrand::Rng,
}

impl Load {
    pub(super) fn new() -> Self {
        Self { calls: Vec::new(), random: fastrand::Rng::with_seed(11) }
    }

    pub(super) fn add_call(
        &mut self,
        source: Source,
        sent: f64,
        cost: impl Fn(f64, f64) -> CallCost,
    ) {
        self.calls.push(CallRecord {
            source,
            sent,
            cost: cost(sent, self.random.f64()),
            permit: None,
            started: None,
            is_refused: false,
            latency: f64::INFINITY,
        });
    }

    /// Adds Poisson arrivals.
    pub(super) fn add_calls(
        &mut self,
        source: Source,
        rate: f64,
        time_range: Range<f64>,
        cost: impl Fn(f64, f64) -> CallCost,
    ) {
        let mut time = time_range.start;
        while time < time_range.end {
            self.add_call(source, time, &cost);
            time -= (1.0 - self.random.f64()).ln() / rate;
        }
    }

    /// Returns the index and time of each call, in order of arrival.
    pub(super) fn sort_calls(&mut self) -> Vec<(usize, f64)> {
        self.calls.sort_by(|first, second| first.sent.total_cmp(&second.sent));
        self.calls.iter().map(|call| call.sent).enumerate().collect()
    }

    pub(super) fn summarize(&self, source: Source, time_range: Range<f64>) -> Summary {
        let sent = self
            .calls
            .iter()
            .filter(|call| time_range.contains(&call.sent) && call.source == source);
        let admitted = sent.clone().filter(|call| !call.is_refused);
        let mut latencies: Vec<_> = admitted.clone().map(|call| call.latency).collect();
        latencies.sort_by(f64::total_cmp);
        let rate = |count: usize| count as f64 / (time_range.end - time_range.start);
        let summary = Summary {
            sent: rate(sent.clone().count()),
            on_time: rate(admitted.clone().filter(|call| call.is_on_time()).count()),
            refused: rate(sent.filter(|call| call.is_refused).count()),
            late: rate(admitted.filter(|call| !call.is_on_time()).count()),
            p99_seconds: latencies.get(latencies.len() * 99 / 100).copied().unwrap_or_default(),
        };
        assert!(summary.sent > 0.0, "no call was sent in {time_range:?}");
        summary
    }
}

macro_rules! assert_summary {
    ($summary:ident = $source:expr; $condition:expr) => {{
        let $summary = $source;
        assert!($condition, "{:?}", $summary);
    }};
}
pub(super) use assert_summary;
