//! Exponential backoff for a response stream that waits for the memory budget.
//!
//! A wait list would wake every stream whenever a chunk is freed. Chunks are also freed under their
//! call's lock, where no waker may be woken.

use std::{pin::Pin, task::Context, time::Duration};

use tokio::time::{Sleep, sleep};

const MIN_DELAY: Duration = Duration::from_millis(2);
const MAX_DELAY: Duration = Duration::from_millis(500);

pub(super) struct Backoff {
    timer: Pin<Box<Sleep>>,
    delay: Duration,
}

impl Backoff {
    pub(super) fn new() -> Self {
        Self { timer: Box::pin(sleep(MIN_DELAY)), delay: MIN_DELAY }
    }

    /// Arranges for `cx` to be woken after the current delay, which doubles each time it elapses.
    pub(super) fn schedule_wake(&mut self, cx: &mut Context<'_>) {
        while self.timer.as_mut().poll(cx).is_ready() {
            self.delay = (self.delay * 2).min(MAX_DELAY);
            self.timer.set(sleep(self.delay.mul_f64(0.5 + fastrand::f64())));
        }
    }
}
