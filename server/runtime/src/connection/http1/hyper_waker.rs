//! The waker that hyper gets.
//!
//! Taking a request's body from hyper wakes it, which would cost each request a second iteration.

use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::SeqCst},
    },
    task::{Wake, Waker},
};

use crate::connection::events::ConnectionEvents;

pub(super) struct HyperWaker {
    pub(super) waker: Waker,
    state: Arc<State>,
}

struct State {
    is_suppressed: AtomicBool,
    events: Arc<ConnectionEvents>,
}

impl HyperWaker {
    pub(super) fn new(events: Arc<ConnectionEvents>) -> Self {
        let state = Arc::new(State { is_suppressed: AtomicBool::new(false), events });
        Self { waker: state.clone().into(), state }
    }

    /// Ignores wake-ups while `action` runs. hyper must be polled afterwards.
    pub(super) fn suppress_during<T>(&self, action: impl FnOnce() -> T) -> T {
        self.state.is_suppressed.store(true, SeqCst);
        let result = action();
        self.state.is_suppressed.store(false, SeqCst);
        result
    }
}

impl Wake for State {
    fn wake(self: Arc<Self>) {
        self.wake_by_ref();
    }

    fn wake_by_ref(self: &Arc<Self>) {
        if !self.is_suppressed.load(SeqCst) {
            self.events.wake_by_ref();
        }
    }
}
