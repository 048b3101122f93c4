//! Estimates what a call costs, from the calls that have completed.

/// The cost of reading a call and writing its response, excluding its handler.
const BASE_COST_MICROS: f32 = 2.0;

/// The assumed cost until a call completes. A lower one would favour a burst of slow calls.
const UNKNOWN_COST_MICROS: f32 = 1000.0;

/// The cost is averaged over about this many calls.
const SMOOTHING_WINDOW_CALLS: u32 = 16;

#[derive(Clone, Copy)]
pub(super) enum Resource {
    /// Time on a handler thread.
    Thread,
    /// Time from the handler's start until it and its holds have ended.
    Backend,
}

/// The mean usage of `call_count` completed calls.
pub(super) struct MeanUsage {
    pub(super) call_count: u32,
    pub(super) thread_micros: f32,
    pub(super) latency_micros: f32,
}

pub(super) struct CallCost {
    /// Indexed by [`Resource`].
    micros: [f32; 2],
    /// The value of `micros` when a change was last reported.
    reported_micros: [f32; 2],
    /// The number of calls in the average. It is zero while the cost is only assumed.
    sample_count: u32,
}

impl Default for CallCost {
    fn default() -> Self {
        let micros = [UNKNOWN_COST_MICROS; 2];
        Self { micros, reported_micros: micros, sample_count: 0 }
    }
}

impl CallCost {
    /// Returns the same cost as an assumption, which the first sample replaces.
    pub(super) fn to_estimate(&self) -> Self {
        Self { micros: self.micros, reported_micros: self.micros, sample_count: 0 }
    }

    pub(super) fn get_micros(&self, resource: Resource) -> u32 {
        self.micros[resource as usize] as u32
    }

    /// Returns whether the cost has doubled or halved since this last returned `true`.
    pub(super) fn record_usage(&mut self, usage: &MeanUsage) -> bool {
        let sample_count = self.sample_count + usage.call_count;
        let weight = usage.call_count as f32 / sample_count as f32;
        self.sample_count = sample_count.min(SMOOTHING_WINDOW_CALLS);
        let samples = [usage.thread_micros, usage.latency_micros];
        for (micros, sample) in self.micros.iter_mut().zip(samples) {
            *micros += weight * (BASE_COST_MICROS + sample - *micros);
        }
        let mut pairs = self.micros.into_iter().zip(self.reported_micros);
        let has_changed =
            pairs.any(|(micros, reported)| micros.max(reported) > 2.0 * micros.min(reported));
        if has_changed {
            self.reported_micros = self.micros;
        }
        has_changed
    }
}
