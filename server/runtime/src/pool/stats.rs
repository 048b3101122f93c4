//! Measures the CPU time and blocked time of handler threads, from which the pool is sized.

use std::time::{Duration, Instant};

use parking_lot::Mutex;

use super::{
    sizing::{PoolSizer, Sample},
    state::{PoolState, Worker},
};

/// A worker that has run one call for this long counts as stuck.
const STUCK_THRESHOLD: Duration = Duration::from_millis(50);

/// Without scheduler statistics, a call that runs this long is presumed to be blocked.
const PRESUMED_BLOCKED_THRESHOLD: Duration = Duration::from_millis(2);

pub(super) struct PoolSampler {
    pub(super) sizer: PoolSizer,
    pub(super) sampled_at: Instant,
    cores: usize,
    total: Sample,
    /// The maximum of `total.blocked_seconds`, which can decrease because run-queue waits are
    /// reported late. The exported counter must be monotonic.
    max_blocked_seconds: f64,
}

/// The pool as shown in `/status.json`. The field names are part of that format.
#[derive(serde::Serialize)]
pub(crate) struct PoolStats {
    pub(crate) threads: usize,
    pub(crate) target: usize,
    pub(crate) max_threads: usize,
    cores: usize,
    pub(crate) cpu_seconds: f64,
    pub(crate) blocked_seconds: f64,
    blocked_per_cpu: f64,
}

impl PoolSampler {
    pub(super) fn new(sizer: PoolSizer, cores: usize) -> Self {
        Self {
            sizer,
            sampled_at: Instant::now(),
            cores,
            total: Sample::default(),
            max_blocked_seconds: 0.0,
        }
    }

    /// Samples the workers, and returns how many threads should be active concurrently.
    pub(super) fn update_target(&mut self, state: &Mutex<PoolState>) -> usize {
        let (sample, now) = sample_workers(state);
        self.total.cpu_seconds += sample.cpu_seconds;
        self.total.blocked_seconds += sample.blocked_seconds;
        self.max_blocked_seconds = self.max_blocked_seconds.max(self.total.blocked_seconds);
        self.sizer.compute_target(sample, now - std::mem::replace(&mut self.sampled_at, now))
    }

    pub(super) fn collect_stats(&mut self, state: &Mutex<PoolState>) -> PoolStats {
        self.update_target(state);
        let state = state.lock();
        PoolStats {
            threads: state.workers.len(),
            target: state.target,
            max_threads: self.sizer.max,
            cores: self.cores,
            cpu_seconds: self.total.cpu_seconds,
            blocked_seconds: self.max_blocked_seconds,
            blocked_per_cpu: self.sizer.blocked_per_cpu(),
        }
    }
}

/// The thread clocks are files, so they are read without the lock. Awake time is read first, so
/// that a delay of the sampling thread is not mistaken for blocking.
fn sample_workers(pool_state: &Mutex<PoolState>) -> (Sample, Instant) {
    let state = pool_state.lock();
    let now = Instant::now();
    let read_worker = |(index, worker): (usize, &Worker)| {
        (index, worker.awake_until(now), worker.is_parked(), worker.clock.clone())
    };
    let workers: Vec<_> = state.workers.iter().map(read_worker).collect();
    drop(state);
    let scheduler_samples = workers.into_iter().map(|(index, awake, is_parked, clock)| {
        (index, awake, clock.and_then(|clock| clock.read(is_parked)))
    });
    let scheduler_samples: Vec<_> = scheduler_samples.collect();

    let mut state = pool_state.lock();
    let mut sample = Sample::default();
    for (index, awake, scheduler_sample) in scheduler_samples {
        let Some(worker) = state.workers.get_mut(index) else { continue };
        let has_run_for = |time| !worker.is_idle && now >= worker.since + time;
        sample.stuck_count += usize::from(has_run_for(STUCK_THRESHOLD));
        let awake_time = awake.saturating_sub(worker.sampled_awake_time);
        let [cpu, blocked] = match scheduler_sample {
            Some(scheduler_sample) => {
                worker.time_tracker.split_cpu_and_blocked_time(scheduler_sample, awake_time)
            }
            None if has_run_for(PRESUMED_BLOCKED_THRESHOLD) => [0.0, awake_time.as_secs_f64()],
            None => [awake_time.as_secs_f64(), 0.0],
        };
        sample.cpu_seconds += cpu;
        sample.blocked_seconds += blocked;
        worker.sampled_awake_time = awake;
    }
    (sample, now)
}
