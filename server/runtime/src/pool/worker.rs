//! A handler thread: dequeues calls and runs them.

use std::{
    io, mem,
    sync::Arc,
    task::Waker,
    thread,
    time::{Duration, Instant},
};

use parking_lot::MutexGuard;

use super::{
    handler_pool::{HandlerPool, refuse_shed_calls},
    state::{PoolState, Worker},
    thread_clock::ThreadClock,
    thread_spawner::ThreadSpawner,
};

/// A thread above the pool's minimum exits after this long without work.
const IDLE_TIMEOUT: Duration = Duration::from_secs(10);

/// While more calls wait, responses accumulate for this long before their connections are woken, so
/// that an I/O thread can write them together. If the next call blocks, the monitor wakes the
/// connections instead.
const RESPONSE_BATCH_WINDOW: Duration = Duration::from_micros(250);

impl HandlerPool {
    /// Starts threads that poll handlers inside the context of the spawner's runtime.
    pub(crate) fn start(
        self: &Arc<Self>,
        threads: usize,
        spawner: &ThreadSpawner,
    ) -> io::Result<()> {
        let mut state = self.state.lock();
        state.target = threads;
        state.min_threads = threads;
        drop(state);
        (0..threads).try_for_each(|_| spawn_worker(self, spawner))
    }
}

pub(super) fn spawn_worker(pool: &Arc<HandlerPool>, spawner: &ThreadSpawner) -> io::Result<()> {
    let mut state = pool.state.lock();
    state.notified_count += 1;
    let index = state.workers.insert(Worker::new());
    drop(state);
    let worker_pool = pool.clone();
    let runtime = spawner.runtime.clone();
    let spawned = spawner.spawn(format!("{}-{index}", pool.name), move || {
        let _context = runtime.enter();
        run_worker(&worker_pool, index);
    });
    spawned.inspect_err(|_| {
        let mut state = pool.state.lock();
        state.notified_count -= 1;
        state.workers.remove(index);
    })
}

fn run_worker(pool: &HandlerPool, index: usize) {
    let clock = ThreadClock::open().map(Arc::new);
    let mut state = pool.state.lock();
    let worker = &mut state.workers[index];
    worker.thread = Some(thread::current());
    worker.clock = clock;
    while park_until_notified(&mut state, index) {
        run_calls(&mut state, index);
    }
    state.idle.retain(|idle| *idle != index);
    state.workers.remove(index);
    state.target = state.target.min(state.workers.len()).max(state.min_threads);
    let is_idle_timeout = !state.is_stopped;
    drop(state);
    if is_idle_timeout {
        pool.log_resize("a handler thread reached its idle timeout");
    }
}

/// Runs calls until none is left for this worker, and returns with the worker marked idle.
fn run_calls(state: &mut MutexGuard<'_, PoolState>, index: usize) {
    let mut now = Instant::now();
    let mut batch_started_at = now;
    loop {
        let may_run = state.active_count() <= state.target || state.is_stopped;
        let call = if may_run { state.pop_next_call(now) } else { None };
        let worker = &mut state.workers[index];
        worker.is_idle = call.is_none();
        worker.since = now;
        if call.is_none() {
            state.idle.push(index);
        }
        let can_defer =
            call.is_some() && state.is_monitored && now < batch_started_at + RESPONSE_BATCH_WINDOW;
        let wakers = if can_defer { Vec::new() } else { mem::take(&mut state.deferred_wakers) };
        if state.deferred_wakers.is_empty() {
            batch_started_at = now;
        }
        let shed = mem::take(&mut state.queue.shed);
        let is_last = call.is_none();
        let connection_waker = MutexGuard::unlocked(state, || {
            refuse_shed_calls(shed);
            let was_delayed = !wakers.is_empty();
            wakers.into_iter().for_each(Waker::wake);
            // A woken thread may have preempted this one, so read the clock again.
            if was_delayed && !is_last {
                now = Instant::now();
            }
            call?.poll_task(&mut now)
        });
        state.deferred_wakers.extend(connection_waker);
        if is_last {
            return;
        }
    }
}

/// Returns `false` if the thread should exit instead.
fn park_until_notified(state: &mut MutexGuard<'_, PoolState>, index: usize) -> bool {
    loop {
        if mem::take(&mut state.workers[index].is_notified) {
            state.notified_count -= 1;
            return true;
        }
        if state.is_stopped {
            state.idle.retain(|idle| *idle != index);
            return state.unassigned_count() > 0;
        }
        state.workers[index].mark_parked();
        if state.workers.len() <= state.min_threads {
            MutexGuard::unlocked(state, thread::park);
        } else if let Some(remaining) =
            IDLE_TIMEOUT.checked_sub(state.workers[index].since.elapsed())
        {
            MutexGuard::unlocked(state, || thread::park_timeout(remaining));
        } else {
            return false;
        }
    }
}
