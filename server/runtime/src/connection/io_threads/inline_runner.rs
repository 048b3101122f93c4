//! Runs handlers on an I/O thread, in such a way that another thread can take its place.

use std::{
    collections::VecDeque,
    sync::{
        Arc, OnceLock,
        atomic::{AtomicBool, Ordering::SeqCst},
    },
    task::Waker,
    thread::Thread,
    time::{Duration, Instant},
};

use parking_lot::Mutex;
use tokio::runtime::Handle;

use crate::{call::SharedCall, connection::context::ConnectionContext, pool::HandlerPool};

/// Once a batch has taken this long, its estimates were wrong, and handler threads run the rest.
const MAX_BATCH_TIME: Duration = Duration::from_millis(2);

/// When a batch has taken this long, its thread is replaced. The rest of 10 ms is for doing that.
pub(super) const TAKEOVER_DELAY: Duration = Duration::from_millis(7);

/// The watchdog's state. It parks while no handler runs inline.
#[derive(Default)]
pub(super) struct WatchdogSignal {
    pub(super) thread: OnceLock<Thread>,
    pub(super) is_parked: AtomicBool,
    /// The watchdog is acting as an I/O thread, so no handler may run inline.
    pub(super) is_absent: AtomicBool,
}

impl WatchdogSignal {
    pub(super) fn notify(&self) {
        if self.is_parked.load(SeqCst) && self.is_parked.swap(false, SeqCst) {
            self.thread.get().inspect(|thread| thread.unpark());
        }
    }
}

pub(super) struct InlineRunner {
    batch: Mutex<Batch>,
    /// A thread that was replaced is still in its handler. No other handler runs inline meanwhile,
    /// so an I/O thread never becomes more than two threads.
    has_blocked_thread: AtomicBool,
    pub(super) watchdog: Arc<WatchdogSignal>,
    // Not the `ConnectionContext`: the user's services must be dropped before `serve` returns.
    runtime: Handle,
    handler_pool: Arc<HandlerPool>,
}

#[derive(Default)]
struct Batch {
    calls: VecDeque<Arc<SharedCall>>,
    /// Set while the batch runs.
    started_at: Option<Instant>,
    /// Counts the batches.
    index: u64,
}

/// Another thread has taken over the connections, so the caller must exit.
pub(super) struct Replaced;

impl InlineRunner {
    pub(super) fn new(watchdog: Arc<WatchdogSignal>, context: &ConnectionContext) -> Self {
        Self {
            batch: Mutex::default(),
            has_blocked_thread: AtomicBool::new(false),
            watchdog,
            runtime: context.runtime.clone(),
            handler_pool: context.handler_pool.clone(),
        }
    }

    /// Whether the thread could be replaced if a handler blocked it.
    pub(super) fn may_run_handlers(&self) -> bool {
        !self.has_blocked_thread.load(SeqCst) && !self.watchdog.is_absent.load(SeqCst)
    }

    /// Returns the index of the latest batch, and its start if it still runs.
    pub(super) fn read_progress(&self) -> (u64, Option<Instant>) {
        let batch = self.batch.lock();
        (batch.index, batch.started_at)
    }

    /// Moves `calls` into the next batch.
    pub(super) fn submit(&self, calls: &mut Vec<Arc<SharedCall>>) {
        self.batch.lock().calls.extend(calls.drain(..));
    }

    /// Polls each submitted call once, or passes it to the handler pool.
    pub(super) fn run_batch(&self) -> Result<(), Replaced> {
        let _runtime = self.runtime.enter();
        let mut now = Instant::now();
        let ends_at = now + MAX_BATCH_TIME;
        let mut batch = self.batch.lock();
        batch.index += 1;
        batch.started_at = Some(now);
        let index = batch.index;
        self.watchdog.notify();
        while now < ends_at
            && self.may_run_handlers()
            && let Some(call) = batch.calls.pop_front()
        {
            drop(batch);
            call.poll_task(&mut now).into_iter().for_each(Waker::wake);
            drop(call);
            batch = self.batch.lock();
            if batch.index != index {
                self.has_blocked_thread.store(false, SeqCst);
                return Err(Replaced);
            }
        }
        batch.started_at = None;
        if !batch.calls.is_empty() {
            let calls = std::mem::take(&mut batch.calls);
            drop(batch);
            self.schedule_on_pool(calls);
        }
        Ok(())
    }

    /// Makes the calling thread the I/O thread, unless the batch at `index` has ended by now.
    pub(super) fn take_over(&self, index: u64) -> bool {
        let mut batch = self.batch.lock();
        if batch.index != index || batch.started_at.take().is_none() {
            return false;
        }
        batch.index += 1;
        self.has_blocked_thread.store(true, SeqCst);
        let calls = std::mem::take(&mut batch.calls);
        drop(batch);
        self.schedule_on_pool(calls);
        true
    }

    fn schedule_on_pool(&self, calls: VecDeque<Arc<SharedCall>>) {
        crate::wake::batch(|| {
            calls.into_iter().for_each(|call| self.handler_pool.schedule_call(call))
        });
    }
}
