//! The timers of one connection's calls, and the Tokio timer that wakes it for the earliest.
//!
//! Nearly every call ends before its timer, so none is ever looked up and cancelled. Stale entries
//! are skipped when they come due, and removed once they outnumber the live ones.

use std::{
    cmp::Reverse,
    collections::BinaryHeap,
    pin::Pin,
    task::Context,
    time::{Duration, Instant},
};

use tokio::time::{Sleep, sleep};

/// Stands for "never", which a timer cannot be set to.
const FAR_FUTURE: Duration = Duration::from_secs(86_400);

const MIN_STALE_ENTRIES: usize = 256;

#[derive(Default)]
pub(super) struct Timers(BinaryHeap<Reverse<(Instant, usize)>>);

impl Timers {
    pub(super) fn add(&mut self, due_at: Instant, key: usize) {
        self.0.push(Reverse((due_at, key)));
    }

    pub(super) fn next(&self) -> Option<Instant> {
        self.0.peek().map(|Reverse((due_at, _))| *due_at)
    }

    pub(super) fn pop_due(&mut self, now: Instant) -> Option<(Instant, usize)> {
        self.next().filter(|due_at| *due_at <= now)?;
        self.0.pop().map(|Reverse(timer)| timer)
    }

    pub(super) fn remove_stale(
        &mut self,
        call_count: usize,
        is_live: impl Fn(Instant, usize) -> bool,
    ) {
        if call_count == 0 {
            self.0.clear();
        } else if self.0.len() > MIN_STALE_ENTRIES + 3 * call_count {
            self.0.retain(|Reverse((due_at, key))| is_live(*due_at, *key));
        }
    }
}

pub(super) struct ConnectionTimer(Pin<Box<Sleep>>);

impl ConnectionTimer {
    pub(super) fn new() -> Self {
        Self(Box::pin(sleep(2 * FAR_FUTURE)))
    }

    /// Wakes `cx` by the earliest of `times`. A timer that fires too early only costs an iteration,
    /// so it is moved only when it must be.
    pub(super) fn update(
        &mut self,
        times: impl IntoIterator<Item = Option<Instant>>,
        now: Instant,
        cx: &mut Context<'_>,
    ) {
        let next = times.into_iter().flatten().fold(now + FAR_FUTURE, Instant::min).into();
        if next < self.0.deadline() || self.0.is_elapsed() {
            self.0.as_mut().reset(next);
            if self.0.as_mut().poll(cx).is_ready() {
                cx.waker().wake_by_ref();
            }
        }
    }
}
