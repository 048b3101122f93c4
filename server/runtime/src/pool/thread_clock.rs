//! Reads the kernel's scheduler statistics for one thread.
//!
//! Wall time minus CPU time would count a busy or throttled machine as blocking, and more threads
//! would make that worse. Linux also reports how long a thread has waited for a core.
//!
//! It reports that wait only after it ends. Until then the wait looks like blocking, and more
//! threads mean more of them waiting. The most recent time of a runnable thread is therefore
//! attributed in a later sample.

use std::{
    fs::{self, File},
    io::Read,
    path::PathBuf,
    time::Duration,
};

/// Few run-queue waits are longer than this. Time beyond it is attributed to blocking immediately.
const MAX_UNATTRIBUTED_SECONDS: f64 = 0.1;

/// The files are not kept open, since a thousand threads would exceed the usual limit on open
/// files.
pub(super) struct ThreadClock {
    schedstat_path: PathBuf,
    stat_path: PathBuf,
}

#[derive(Clone, Copy, Default)]
pub(super) struct SchedulerSample {
    /// `running` and `waiting_for_core` are totals since the thread started.
    running: Duration,
    waiting_for_core: Duration,
    is_runnable: bool,
}

/// Attributes a thread's awake time to CPU use or blocking.
#[derive(Default)]
pub(super) struct ThreadTimeTracker {
    last: SchedulerSample,
    unattributed_seconds: f64,
}

impl ThreadTimeTracker {
    /// Returns the seconds of CPU time and of blocked time in `awake`, the thread's awake time
    /// since the previous sample.
    pub(super) fn split_cpu_and_blocked_time(
        &mut self,
        now: SchedulerSample,
        awake: Duration,
    ) -> [f64; 2] {
        let before = std::mem::replace(&mut self.last, now);
        let cpu = now.running.saturating_sub(before.running).as_secs_f64();
        let delay = now.waiting_for_core.saturating_sub(before.waiting_for_core).as_secs_f64();
        let remainder =
            std::mem::take(&mut self.unattributed_seconds) + awake.as_secs_f64() - cpu - delay;
        if now.is_runnable {
            self.unattributed_seconds = remainder.min(MAX_UNATTRIBUTED_SECONDS);
        }
        [cpu, remainder - self.unattributed_seconds]
    }
}

impl ThreadClock {
    /// Returns the calling thread's clock, if the system has one. Any thread may read it.
    pub(super) fn open() -> Option<Self> {
        let directory = fs::canonicalize("/proc/thread-self").ok()?;
        let clock =
            Self { schedstat_path: directory.join("schedstat"), stat_path: directory.join("stat") };
        clock.schedstat_path.exists().then_some(clock)
    }

    /// `is_idle` means that the thread is known to be parked, which saves reading its state.
    pub(super) fn read(&self, is_idle: bool) -> Option<SchedulerSample> {
        let is_runnable = !is_idle && self.is_runnable();
        let mut buffer = [0; 80];
        let length = File::open(&self.schedstat_path).ok()?.read(&mut buffer).ok()?;
        let mut fields = str::from_utf8(&buffer[..length]).ok()?.split(' ');
        let mut next = || fields.next()?.parse().ok().map(Duration::from_nanos);
        Some(SchedulerSample { running: next()?, waiting_for_core: next()?, is_runnable })
    }

    fn is_runnable(&self) -> bool {
        // The state follows the thread's name, which is in parentheses.
        let line = fs::read_to_string(&self.stat_path).unwrap_or_default();
        line.rsplit_once(") ").is_some_and(|(_, fields)| fields.starts_with('R'))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Returns the blocked time at each sample, with 40 ms awake between samples. All times are in
    /// ms.
    fn compute_blocked_millis<const N: usize>(
        scheduler_samples: [(u32, u32, bool); N],
    ) -> [f64; N] {
        let mut time_tracker = ThreadTimeTracker::default();
        let unit = Duration::from_millis(1);
        scheduler_samples.map(|(running, waiting, is_runnable)| {
            let running = running * unit;
            let waiting_for_core = waiting * unit;
            let scheduler_sample = SchedulerSample { running, waiting_for_core, is_runnable };
            (time_tracker.split_cpu_and_blocked_time(scheduler_sample, 40 * unit)[1] * 1e3).round()
        })
    }

    #[test]
    fn tracker_excludes_unreported_run_queue_wait() {
        assert_eq!(compute_blocked_millis([(5, 25, false)]), [10.0]);
        assert_eq!(
            compute_blocked_millis([(5, 0, true), (5, 0, true), (10, 100, false)]),
            [0.0, 0.0, 10.0]
        );
    }

    #[test]
    fn tracker_limits_and_conserves_unattributed_time() {
        let mut scheduler_samples = [(0, 0, true); 5];
        assert_eq!(compute_blocked_millis(scheduler_samples), [0.0, 0.0, 20.0, 40.0, 40.0]);
        scheduler_samples[4] = (0, 200, false);
        assert_eq!(compute_blocked_millis(scheduler_samples).iter().sum::<f64>(), 0.0);
    }

    #[test]
    #[cfg(target_os = "linux")]
    fn thread_clock_counts_cpu_time_but_not_sleep() {
        let clock = ThreadClock::open().unwrap();
        let read = || clock.read(false).unwrap();
        let started_at = std::time::Instant::now();
        let has_time = || started_at.elapsed() < Duration::from_secs(60);
        while read().running < Duration::from_millis(20) {
            assert!(has_time(), "the CPU time does not advance");
        }
        let before = read();
        assert!(before.is_runnable);
        std::thread::scope(|scope| {
            scope.spawn(|| {
                while read().is_runnable {
                    assert!(has_time(), "the thread is always runnable");
                }
                std::thread::sleep(Duration::from_millis(200));
            });
        });
        assert!(read().running - before.running < Duration::from_millis(100));
    }
}
