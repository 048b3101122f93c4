//! Computes the target number of active handler threads: P × (1 + blocked time ÷ CPU time) on P
//! cores.

use std::time::Duration;

/// The time constant of the moving averages.
const SMOOTHING_WINDOW: Duration = Duration::from_millis(50);

/// Counted as CPU time, so that a few microseconds of noise on an idle server add no threads.
const PRIOR_CPU_SECONDS: f64 = 0.002;

/// The size of the handler pool.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Handlers {
    /// As many threads as keep the cores busy, based on how long handlers block and compute.
    /// Threads start when calls wait for them, and exit after ten idle seconds.
    Auto {
        /// The maximum number of threads. `None` means 128 per core, up to 1,024.
        max: Option<usize>,
    },
    /// Always this many threads.
    Fixed(usize),
}

impl Default for Handlers {
    fn default() -> Self {
        Self::Auto { max: None }
    }
}

/// Totals over all handler threads since the last sample.
#[derive(Clone, Copy, Default)]
pub(super) struct Sample {
    pub(super) cpu_seconds: f64,
    /// Time neither idle, running nor waiting for a core. The kernel reports a run-queue wait only
    /// when it ends, so after a long one this can be too high in one sample and negative in the
    /// next.
    pub(super) blocked_seconds: f64,
    /// Threads that have been in one call for a long time.
    pub(super) stuck_count: usize,
}

pub(super) struct PoolSizer {
    pub(super) min: usize,
    pub(super) max: usize,
    cpu_seconds: f64,
    blocked_seconds: f64,
}

impl PoolSizer {
    pub(super) fn new(handlers: Handlers, cores: usize) -> Self {
        let (min, max) = match handlers {
            Handlers::Fixed(threads) => (threads, threads),
            Handlers::Auto { max } => {
                let max = max.unwrap_or((128 * cores).min(1024));
                (cores.min(max), max)
            }
        };
        Self { min, max, cpu_seconds: 0.0, blocked_seconds: 0.0 }
    }

    pub(super) fn blocked_per_cpu(&self) -> f64 {
        self.blocked_seconds / (self.cpu_seconds + PRIOR_CPU_SECONDS)
    }

    pub(super) fn compute_target(&mut self, sample: Sample, elapsed: Duration) -> usize {
        // A sample that spans a long time is itself mostly outside the window, so it gets less
        // weight.
        let age = elapsed.div_duration_f64(SMOOTHING_WINDOW).max(1e-6);
        let old_weight = (-age).exp();
        let new_weight = (1.0 - (-age).exp()) / age;
        self.cpu_seconds = self.cpu_seconds * old_weight + sample.cpu_seconds * new_weight;
        self.blocked_seconds =
            (self.blocked_seconds * old_weight + sample.blocked_seconds * new_weight).max(0.0);
        let by_formula = (self.min as f64 * (1.0 + self.blocked_per_cpu()) + 0.75) as usize;
        // The formula counts a handler that spins forever as useful work, so add threads for those.
        by_formula.max(self.min + sample.stuck_count.min(self.min)).min(self.max)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Simulates a saturating load for `seconds`, and returns the final target.
    fn simulate_load(sizer: &mut PoolSizer, cpu: f64, blocked: f64, seconds: u32) -> usize {
        let mut threads = sizer.min;
        for _ in 0..seconds * 100 {
            let calls = 0.01 * (threads as f64 / (cpu + blocked)).min(sizer.min as f64 / cpu);
            let sample = Sample {
                cpu_seconds: calls * cpu,
                blocked_seconds: calls * blocked,
                stuck_count: 0,
            };
            threads = sizer.compute_target(sample, Duration::from_millis(10));
        }
        threads
    }

    #[test]
    fn sizer_tracks_blocked_ratio_without_drift() {
        let mut sizer = PoolSizer::new(Handlers::default(), 4);
        assert_eq!(simulate_load(&mut sizer, 0.001, 0.0, 300), 4);
        assert_eq!(simulate_load(&mut sizer, 0.001, 0.009, 1), 40);
        assert_eq!(simulate_load(&mut sizer, 0.001, 0.009, 300), 40);
        assert_eq!(simulate_load(&mut sizer, 0.001, 0.001, 1), 8);
        assert_eq!(simulate_load(&mut sizer, 0.001, 0.0, 1), 4);
    }

    #[test]
    fn sizer_respects_maximum_and_fixed_size() {
        assert_eq!(simulate_load(&mut PoolSizer::new(Handlers::default(), 1), 1e-5, 0.01, 5), 128);
        assert_eq!(simulate_load(&mut PoolSizer::new(Handlers::Fixed(3), 8), 1e-5, 0.01, 5), 3);
    }

    #[test]
    fn sizer_adds_limited_threads_for_stuck_handlers() {
        let mut sizer = PoolSizer::new(Handlers::default(), 2);
        let spinning =
            |stuck_count| Sample { cpu_seconds: 0.02, blocked_seconds: 0.0, stuck_count };
        assert_eq!(sizer.compute_target(spinning(1), Duration::from_millis(10)), 3);
        assert_eq!(sizer.compute_target(spinning(9), Duration::from_millis(10)), 4);
    }
}
