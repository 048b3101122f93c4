//! The watchdog thread, which replaces an I/O thread that a handler has blocked.

use std::{
    io,
    sync::{Arc, atomic::Ordering::SeqCst},
    thread,
    time::Instant,
};

use super::{
    inline_runner::{TAKEOVER_DELAY, WatchdogSignal},
    rounds::IoThread,
};

/// The watchdog exits after the last of `threads`.
pub(super) fn spawn(threads: Vec<Arc<IoThread>>, signal: Arc<WatchdogSignal>) -> io::Result<()> {
    thread::Builder::new()
        .name("rc-watchdog".into())
        .spawn(move || run(&threads, &signal))
        .map(drop)
}

fn run(threads: &[Arc<IoThread>], signal: &WatchdogSignal) {
    signal.thread.get_or_init(thread::current);
    let has_ended = || threads.iter().all(|thread| thread.has_ended());
    let count_batches =
        || threads.iter().map(|thread| thread.runner.read_progress().0).sum::<u64>();
    while !has_ended() {
        let batch_count = count_batches();
        let now = Instant::now();
        let due_at = threads.iter().filter_map(|thread| check_thread(thread, now)).min();
        thread::sleep(due_at.map_or(TAKEOVER_DELAY, |due_at| due_at - now));
        if due_at.is_none() && count_batches() == batch_count {
            // A thread that starts a batch or ends after this store sees it.
            signal.is_parked.store(true, SeqCst);
            if count_batches() == batch_count && !has_ended() {
                thread::park();
            }
            signal.is_parked.store(false, SeqCst);
        }
    }
}

/// Replaces `thread` if that is due. Returns when to check it again, if it is running handlers.
fn check_thread(thread: &Arc<IoThread>, now: Instant) -> Option<Instant> {
    let (batch_index, started_at) = thread.runner.read_progress();
    let due_at = started_at? + TAKEOVER_DELAY;
    if now < due_at {
        return Some(due_at);
    }
    thread.replace(batch_index);
    Some(now + TAKEOVER_DELAY)
}
