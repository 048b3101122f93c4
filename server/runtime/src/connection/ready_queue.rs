//! The connections of an I/O thread that need an iteration.

use std::{
    mem,
    sync::Arc,
    task::{Context, Wake, Waker},
};

use parking_lot::Mutex;

/// Waking it wakes the thread.
#[derive(Default)]
pub(super) struct ReadyQueue(Mutex<State>);

#[derive(Default)]
struct State {
    /// A key may be stale, and then causes at most a needless iteration.
    keys: Vec<usize>,
    is_woken: bool,
    thread_waker: Option<Waker>,
}

impl ReadyQueue {
    /// Does not wake the thread, so that the caller can defer that.
    pub(super) fn push(&self, key: usize) {
        self.0.lock().keys.push(key);
    }

    /// Returns whether the thread has work. If not, `cx` is woken when it has.
    pub(super) fn has_work_or_register(&self, cx: &Context<'_>) -> bool {
        let mut state = self.0.lock();
        let has_work = state.is_woken || !state.keys.is_empty();
        state.thread_waker = (!has_work).then(|| cx.waker().clone());
        has_work
    }

    /// Swaps the keys into `keys`, which must be empty.
    pub(super) fn take_keys(&self, keys: &mut Vec<usize>) {
        let mut state = self.0.lock();
        state.is_woken = false;
        mem::swap(&mut state.keys, keys);
    }
}

impl Wake for ReadyQueue {
    fn wake(self: Arc<Self>) {
        self.wake_by_ref();
    }

    fn wake_by_ref(self: &Arc<Self>) {
        let mut state = self.0.lock();
        state.is_woken = true;
        let waker = state.thread_waker.take();
        drop(state);
        waker.into_iter().for_each(Waker::wake);
    }
}
