//! Defers wake-ups, so that a batch of events costs one wake-up.
//!
//! A woken thread often preempts the thread that woke it, handles a single event and sleeps again.
//! Waking it only after the last event of a batch saves two context switches for each other event.

use std::{cell::RefCell, mem, task::Waker};

thread_local! {
    static DEFERRED_WAKERS: RefCell<Option<Vec<Waker>>> = const { RefCell::new(None) };
}

/// Runs `work`, and wakes the server's threads once when it returns, instead of once for each hold
/// or promise that it ends.
///
/// Use it where one event completes many calls, such as a group commit. Their responses wait until
/// `work` returns, so it should not block.
pub fn batch<T>(work: impl FnOnce() -> T) -> T {
    let _batch = BatchGuard::open();
    work()
}

/// Wakes `waker` at the end of this thread's batch, or immediately if no batch is open.
pub(crate) fn defer_wake(waker: Waker) {
    let mut waker = Some(waker);
    // A hold may be dropped by another thread-local's destructor, after this one is destroyed.
    let _ = DEFERRED_WAKERS.try_with(|deferred| {
        let Some(deferred) = &mut *deferred.borrow_mut() else { return };
        let last = deferred.last();
        let new = waker.take().filter(|waker| !last.is_some_and(|last| last.will_wake(waker)));
        deferred.extend(new);
    });
    if let Some(waker) = waker {
        waker.wake();
    }
}

struct BatchGuard;

impl BatchGuard {
    /// Returns `None` inside another batch, which will wake the deferred wakers.
    fn open() -> Option<Self> {
        DEFERRED_WAKERS.with_borrow_mut(|deferred| {
            deferred.is_none().then(|| {
                *deferred = Some(Vec::new());
                Self
            })
        })
    }
}

impl Drop for BatchGuard {
    fn drop(&mut self) {
        DEFERRED_WAKERS.with_borrow_mut(mem::take).into_iter().flatten().for_each(Waker::wake);
    }
}
