//! The monitor thread: resizes the pool and sheds calls while calls are waiting, and parks
//! otherwise.
//!
//! It is a separate thread because workers that are all blocked cannot detect that, and I/O threads
//! must not block on spawning a thread.

use std::{
    io, mem,
    sync::Arc,
    task::Waker,
    thread::{self, Thread},
    time::{Duration, Instant},
};

use super::{
    handler_pool::{HandlerPool, refuse_shed_calls},
    sizing::{Handlers, PoolSizer},
    stats::PoolSampler,
    thread_spawner::ThreadSpawner,
    worker,
};

/// Also the longest that a finished response can be deferred behind a call that blocks.
const TICK_INTERVAL: Duration = Duration::from_millis(4);
const IDLE_TICKS_BEFORE_PARK: u32 = 5;

/// Threads are sampled this often, or more often while calls wait for a worker.
const SAMPLE_INTERVAL: Duration = Duration::from_millis(100);

/// Sampling reads a file for each thread, so a larger pool is sampled less often.
const SAMPLE_INTERVAL_PER_THREAD: Duration = Duration::from_micros(500);

const SHED_INTERVAL: Duration = Duration::from_millis(10);

/// Spawning usually fails for lack of memory or process IDs, which may be temporary.
const SPAWN_RETRY_DELAY: Duration = Duration::from_secs(1);

struct Monitor {
    pool: Arc<HandlerPool>,
    spawner: ThreadSpawner,
    shed_at: Instant,
    idle_ticks: u32,
    /// When spawning a thread last failed. Cleared by a success.
    spawn_failed_at: Option<Instant>,
}

impl HandlerPool {
    /// Also starts a monitor, which sizes the pool and sheds calls that cannot be served in time.
    pub(crate) fn start_monitored(
        self: &Arc<Self>,
        handlers: Handlers,
        cores: usize,
        spawner: &ThreadSpawner,
    ) -> io::Result<()> {
        let sizer = PoolSizer::new(handlers, cores);
        self.start(sizer.min, spawner)?;
        *self.sampler.lock() = PoolSampler::new(sizer, cores);
        let monitor = spawn_monitor(self.clone(), spawner.clone())?;
        self.monitor.get_or_init(|| monitor);
        Ok(())
    }
}

fn spawn_monitor(pool: Arc<HandlerPool>, spawner: ThreadSpawner) -> io::Result<Thread> {
    let monitor =
        Monitor { pool, spawner, shed_at: Instant::now(), idle_ticks: 0, spawn_failed_at: None };
    let spawned = thread::Builder::new().name("rc-monitor".into()).spawn(|| monitor.run())?;
    Ok(spawned.thread().clone())
}

impl Monitor {
    fn run(mut self) {
        loop {
            let state = self.pool.state.lock();
            let is_stopped = state.is_stopped;
            let is_monitored = state.is_monitored;
            drop(state);
            if is_monitored {
                thread::sleep(TICK_INTERVAL);
                self.tick(Instant::now());
            } else if !is_stopped {
                thread::park();
            }
            if is_stopped {
                return;
            }
        }
    }

    fn tick(&mut self, now: Instant) {
        let mut state = self.pool.state.lock();
        let is_saturated = state.unassigned_count() > 0;
        let was_needed = mem::take(&mut state.was_saturated) || is_saturated;
        self.idle_ticks = if was_needed { 0 } else { self.idle_ticks + 1 };
        state.is_monitored = self.idle_ticks < IDLE_TICKS_BEFORE_PARK && !state.is_stopped;

        let last_start = state.workers.iter().map(|(_, worker)| worker.since).max();
        // While no handler makes progress, there is no service rate to predict from.
        if now >= self.shed_at + SHED_INTERVAL && last_start > Some(self.shed_at) {
            self.shed_at = now;
            state.queue.shed_infeasible(now);
        }
        let since_last_start = last_start
            .map_or(Duration::ZERO, |started_at| now.saturating_duration_since(started_at));
        let is_starved = is_saturated
            && state.queue.snapshot().longest_wait(now).max(since_last_start) >= TICK_INTERVAL;
        let min_interval = SAMPLE_INTERVAL_PER_THREAD * state.workers.len() as u32;
        let wakers = mem::take(&mut state.deferred_wakers);
        let shed = mem::take(&mut state.queue.shed);
        drop(state);
        wakers.into_iter().for_each(Waker::wake);
        refuse_shed_calls(shed);

        let interval = if is_starved { min_interval } else { min_interval.max(SAMPLE_INTERVAL) };
        let mut sampler = self.pool.sampler.lock();
        if sampler.sizer.min < sampler.sizer.max && now >= sampler.sampled_at + interval {
            let thread_count = self.resize(&mut sampler);
            drop(sampler);
            self.spawn_workers(thread_count, now);
        }
    }

    /// Returns how many threads to start.
    fn resize(&self, sampler: &mut PoolSampler) -> usize {
        let target = sampler.update_target(&self.pool.state);
        let mut state = self.pool.state.lock();
        state.target = target;
        // At most doubling, so that the next sample can show whether more threads help.
        let threads = state.workers.len();
        let unserved = state.unassigned_count().saturating_sub(state.idle.len());
        let spawn_count = target.saturating_sub(threads).min(unserved).min(threads);
        self.pool.wake_workers(state);
        spawn_count
    }

    fn spawn_workers(&mut self, thread_count: usize, now: Instant) {
        if thread_count == 0
            || self.spawn_failed_at.is_some_and(|time| now < time + SPAWN_RETRY_DELAY)
        {
            return;
        }
        let spawned =
            (0..thread_count).try_for_each(|_| worker::spawn_worker(&self.pool, &self.spawner));
        if let (Err(error), None) = (&spawned, self.spawn_failed_at) {
            tracing::warn!(%error, threads = self.pool.thread_count(), "cannot start more handler threads");
        }
        self.pool.log_resize("calls are waiting for a handler thread");
        self.spawn_failed_at = spawned.is_err().then_some(now);
    }
}
