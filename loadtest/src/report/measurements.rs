use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};

use super::{
    generator::GeneratorStats,
    stats::{Stats, add_saturating},
    timeline::Timeline,
    traced::TracedCall,
};
use crate::load::{Nanos, to_seconds};

/// The measurements that can be merged across threads and machines.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Measurements {
    /// The duration over which calls were scheduled.
    pub load_s: f64,
    /// `load_s`, or the time until the last OK response if longer. The denominator of goodput.
    pub duration_s: f64,
    /// `load_s`, or the time until the last stream message if longer. The denominator of message
    /// rates.
    pub streaming_s: f64,
    /// The most attempts sent in any 10 ms, summed over threads and machines.
    pub peak_sent_in_10ms: u64,
    /// The time of the server's last response, if it was unresponsive from then until the end.
    #[serde(default)]
    pub unresponsive_from_s: Option<f64>,
    /// The load generator's own statistics.
    pub generator: GeneratorStats,
    /// The statistics of each method, by name.
    pub methods: BTreeMap<String, Stats>,
    /// The name in `methods` of the last step of each sequence that was scheduled.
    #[serde(default, skip_serializing_if = "BTreeSet::is_empty")]
    pub last_steps: BTreeSet<String>,
    /// The run over time.
    pub timeline: Timeline,
    /// The slowest of the calls that were traced, slowest first.
    #[serde(default)]
    pub slowest_traced: Vec<TracedCall>,
}

impl Measurements {
    /// Adds `other`, which started `offset` later.
    pub(crate) fn add(&mut self, other: &Self, offset: Nanos) {
        self.load_s = self.load_s.max(to_seconds(offset) + other.load_s);
        self.duration_s = self.duration_s.max(to_seconds(offset) + other.duration_s);
        self.streaming_s = self.streaming_s.max(to_seconds(offset) + other.streaming_s);
        add_saturating(&mut self.peak_sent_in_10ms, other.peak_sent_in_10ms);
        // The server is unresponsive only if it is so to every thread.
        let other_from_s = other.unresponsive_from_s.map(|from_s| to_seconds(offset) + from_s);
        self.unresponsive_from_s = match self.generator.threads {
            0 => other_from_s,
            _ => self.unresponsive_from_s.zip(other_from_s).map(|(own, other)| own.max(other)),
        };
        self.generator.add(&other.generator);
        self.timeline.add(&other.timeline, offset);
        other
            .slowest_traced
            .iter()
            .for_each(|call| call.clone().insert_into_slowest(&mut self.slowest_traced));
        self.last_steps.extend(other.last_steps.iter().cloned());
        for (name, stats) in &other.methods {
            self.methods.entry(name.clone()).or_default().add(stats);
        }
    }
}
