//! A thread that releases holds at their due time, and simulates a serial backend.
//!
//! Backend time is reserved on a virtual timeline instead of slept, so the backend's capacity is
//! exact even if this thread wakes late.

use std::{
    collections::BTreeMap,
    io,
    sync::mpsc::{Receiver, RecvTimeoutError, Sender, channel},
    thread,
    time::{Duration, Instant},
};

use raincheck::Hold;

pub(crate) struct ReleaseTimer(Sender<(Instant, PendingRelease)>);

struct PendingRelease {
    hold: Hold,
    /// Backend service time that is not yet reserved.
    backend_time: Duration,
}

impl ReleaseTimer {
    pub(crate) fn start() -> io::Result<Self> {
        let (sender, receiver) = channel();
        thread::Builder::new().name("lab-timer".into()).spawn(move || run_timer(&receiver))?;
        Ok(Self(sender))
    }

    /// Releases `hold` after `delay`, followed by queueing for `backend_time` of backend service.
    pub(crate) fn release_after(&self, hold: Hold, delay: Duration, backend_time: Duration) {
        // If the thread has exited, the hold is dropped, which fails the call.
        let _ = self.0.send((Instant::now() + delay, PendingRelease { hold, backend_time }));
    }
}

fn run_timer(receiver: &Receiver<(Instant, PendingRelease)>) {
    let mut schedule = BTreeMap::<(Instant, u64), PendingRelease>::new();
    let mut sequence_numbers = 0..;
    let mut backend_free_at = Instant::now();
    let mut new_key = |due_at| (due_at, sequence_numbers.next().unwrap_or_default());
    loop {
        let timeout = schedule
            .first_key_value()
            .map(|((due_at, _), _)| due_at.saturating_duration_since(Instant::now()));
        let received = receiver.recv_timeout(timeout.unwrap_or(Duration::MAX));
        if matches!(received, Err(RecvTimeoutError::Disconnected)) {
            return;
        }
        schedule.extend(
            received
                .into_iter()
                .chain(receiver.try_iter())
                .map(|(due_at, release)| (new_key(due_at), release)),
        );
        let now = Instant::now();
        raincheck::batch(|| {
            while let Some(entry) = schedule.first_entry().filter(|entry| entry.key().0 <= now) {
                let ((due_at, _), PendingRelease { hold, backend_time }) = entry.remove_entry();
                if backend_time.is_zero() {
                    hold.release();
                } else {
                    backend_free_at = backend_free_at.max(due_at) + backend_time;
                    schedule.insert(
                        new_key(backend_free_at),
                        PendingRelease { hold, backend_time: Duration::ZERO },
                    );
                }
            }
        });
    }
}
