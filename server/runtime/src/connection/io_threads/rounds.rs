//! The loop of an I/O thread. Each round runs one iteration of every connection that is ready.

use std::{
    collections::VecDeque,
    future::poll_fn,
    io, mem,
    panic::{AssertUnwindSafe, catch_unwind},
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::SeqCst},
    },
    task::{Poll, Wake},
    thread,
    time::{Duration, Instant},
};

use foldhash::HashMap;
use parking_lot::Mutex;
use tokio::runtime::{Builder, Runtime};

use super::inline_runner::{InlineRunner, Replaced, WatchdogSignal};
use crate::{
    connection::{
        context::ConnectionContext, event_loop::Step, inline_policy::InlineBudget,
        ready_queue::ReadyQueue, serve::Connection, thread_state::ThreadState,
    },
    pool::ThreadSpawner,
    telemetry::{IoEvent, ThreadMetrics},
    wake,
};

const SPAWN_RETRY_DELAY: Duration = Duration::from_secs(1);

/// The role of one I/O thread, which passes to another thread when a handler blocks.
pub(super) struct IoThread {
    name: String,
    spawner: ThreadSpawner,
    pub(super) ready_queue: Arc<ReadyQueue>,
    pub(super) metrics: Arc<ThreadMetrics>,
    pub(super) runner: InlineRunner,
    /// Each connection keeps a clone, so the reference count is the thread's load.
    pub(super) load: Arc<()>,
    new_connections: Mutex<Vec<Connection>>,
    /// Locked except while handlers run. `None` once the server has stopped.
    rounds: Mutex<Option<Rounds>>,
    is_stopping: AtomicBool,
    has_ended: AtomicBool,
    runs_short_handlers: bool,
}

struct Rounds {
    connections: HashMap<usize, Connection>,
    /// The rest of this round. The first may be in the middle of its iteration.
    keys: VecDeque<usize>,
    state: ThreadState,
    runtime: BackgroundRuntime,
}

/// A runtime that may be dropped inside another, as when its thread cannot be started.
struct BackgroundRuntime(Option<Runtime>);

impl IoThread {
    pub(super) fn start(
        index: usize,
        context: &ConnectionContext,
        watchdog: Arc<WatchdogSignal>,
    ) -> io::Result<Arc<Self>> {
        let rounds = Rounds {
            connections: HashMap::default(),
            keys: VecDeque::new(),
            state: ThreadState::default(),
            runtime: BackgroundRuntime(Some(Builder::new_current_thread().enable_all().build()?)),
        };
        let thread = Arc::new(Self {
            name: format!("rc-io-{index}"),
            spawner: ThreadSpawner {
                settings: context.thread_settings.clone(),
                runtime: context.runtime.clone(),
            },
            ready_queue: Arc::default(),
            metrics: context.metrics.add_thread(),
            runner: InlineRunner::new(watchdog, context),
            load: Arc::new(()),
            new_connections: Mutex::default(),
            rounds: Mutex::new(Some(rounds)),
            is_stopping: AtomicBool::new(false),
            has_ended: AtomicBool::new(false),
            runs_short_handlers: context.runs_short_handlers_inline,
        });
        thread.spawn(|thread| thread.run(|| false))?;
        Ok(thread)
    }

    /// Replaces the thread, unless its batch at `batch_index` ends first. If no thread can be
    /// started, the calling watchdog serves the connections itself until one can.
    pub(super) fn replace(self: &Arc<Self>, batch_index: u64) {
        let Err(error) = self.spawn(move |thread| thread.take_over(batch_index, || false)) else {
            return;
        };
        tracing::warn!(%error, thread = self.name, "cannot start a thread to replace a blocked I/O thread");
        let watchdog = &self.runner.watchdog;
        watchdog.is_absent.store(true, SeqCst);
        let mut failed_at = Instant::now();
        self.take_over(batch_index, || {
            failed_at.elapsed() >= SPAWN_RETRY_DELAY && {
                failed_at = Instant::now();
                self.spawn(|thread| thread.run(|| false)).is_ok()
            }
        });
        watchdog.is_absent.store(false, SeqCst);
    }

    fn take_over(&self, batch_index: u64, has_successor: impl FnMut() -> bool) {
        if self.runner.take_over(batch_index) {
            self.metrics.record_event(IoEvent::Takeover);
            tracing::debug!(thread = self.name, "replaced an I/O thread that a handler blocks");
            self.run(has_successor);
        }
    }

    fn spawn(self: &Arc<Self>, run: impl FnOnce(&Self) + Send + 'static) -> io::Result<()> {
        let thread = self.clone();
        self.spawner.spawn(self.name.clone(), move || run(&thread))
    }

    pub(super) fn add_connection(&self, connection: Connection) {
        self.new_connections.lock().push(connection);
        self.ready_queue.wake_by_ref();
    }

    pub(super) fn stop(&self) {
        self.is_stopping.store(true, SeqCst);
        self.ready_queue.wake_by_ref();
    }

    pub(super) fn has_ended(&self) -> bool {
        self.has_ended.load(SeqCst)
    }

    /// Returns when the server stops, this thread is replaced, or `has_successor` is true.
    fn run(&self, mut has_successor: impl FnMut() -> bool) {
        let mut locked = self.rounds.lock();
        let handle =
            locked.as_ref().expect("only this loop takes it").runtime.get().handle().clone();
        // Sockets and timers register with the current runtime.
        let _runtime = handle.enter();
        while let Some(rounds) = locked.as_mut().filter(|_| !self.is_stopping.load(SeqCst)) {
            if rounds.keys.is_empty() {
                if has_successor() {
                    return;
                }
                self.start_round(rounds);
            }
            if !self.runner.may_run_handlers() {
                rounds.state.inline_budget = InlineBudget::new(false);
            }
            wake::batch(|| rounds.poll_connections());
            if !rounds.state.inline_calls.is_empty() {
                self.runner.submit(&mut rounds.state.inline_calls);
                drop(locked);
                if let Err(Replaced) = self.runner.run_batch() {
                    return;
                }
                locked = self.rounds.lock();
            }
        }
        drop((locked.take(), mem::take(&mut *self.new_connections.lock())));
        self.has_ended.store(true, SeqCst);
        self.runner.watchdog.notify();
    }

    /// Waits until a connection is ready.
    fn start_round(&self, rounds: &mut Rounds) {
        if let Some(duration) = rounds.state.pacer.take_sleep() {
            self.metrics.record_event(IoEvent::Sleep);
            thread::sleep(duration);
        }
        let mut has_polled_sockets = false;
        rounds.runtime.get().block_on(poll_fn(|cx| {
            let has_work = self.ready_queue.has_work_or_register(cx);
            // Tokio polls the sockets only after this future has been pending.
            match (has_work, mem::replace(&mut has_polled_sockets, true)) {
                (true, true) => return Poll::Ready(()),
                (true, false) => cx.waker().wake_by_ref(),
                (false, _) => {}
            }
            Poll::Pending
        }));
        let mut keys = Vec::from(mem::take(&mut rounds.keys));
        self.ready_queue.take_keys(&mut keys);
        for connection in mem::take(&mut *self.new_connections.lock()) {
            keys.push(connection.key());
            rounds.connections.insert(connection.key(), connection);
        }
        rounds.keys = keys.into();
        rounds.state.round_timer.start_round();
        rounds.state.load.start_round();
        rounds.state.inline_budget = InlineBudget::new(self.runs_short_handlers);
    }
}

impl Rounds {
    /// Returns at the end of the round, or when a connection has handlers to run.
    fn poll_connections(&mut self) {
        while let Some(&key) = self.keys.front() {
            if let Some(connection) = self.connections.get_mut(&key) {
                // A panic closes only the connection that caused it.
                match catch_unwind(AssertUnwindSafe(|| connection.poll(&mut self.state))) {
                    Ok(Step::RunHandlers) => return,
                    Ok(Step::Wait) => {}
                    Ok(Step::Close) | Err(_) => {
                        self.state.incoming.clear();
                        let connection = self.connections.remove(&key);
                        let _ = catch_unwind(AssertUnwindSafe(|| drop(connection)));
                    }
                }
            }
            self.keys.pop_front();
        }
    }
}

impl BackgroundRuntime {
    fn get(&self) -> &Runtime {
        self.0.as_ref().expect("only `drop` takes the runtime")
    }
}

impl Drop for BackgroundRuntime {
    fn drop(&mut self) {
        self.0.take().into_iter().for_each(Runtime::shutdown_background);
    }
}
