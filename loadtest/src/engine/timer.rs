//! A sub-millisecond timer. The rounding of Tokio's timer would be reported as server latency.

use std::{
    io,
    task::{Context, Poll},
    time::Duration,
};

use crate::load::Nanos;

/// Wakes one task, possibly early. The timer is rearmed only for an earlier time.
pub(super) struct Timer {
    backend: TimerBackend,
    armed_for: Nanos,
}

impl Timer {
    pub(super) fn new() -> io::Result<Self> {
        Ok(Self { backend: TimerBackend::new()?, armed_for: 0 })
    }

    /// Wakes the task no later than `at`.
    pub(super) fn wake_at(&mut self, at: Nanos, now: Nanos, cx: &mut Context<'_>) {
        if at <= now {
            return cx.waker().wake_by_ref();
        }
        if self.backend.poll(cx).is_ready() || self.armed_for <= now || at < self.armed_for {
            self.armed_for = at;
            self.backend.set(Duration::from_nanos(at - now));
            if self.backend.poll(cx).is_ready() {
                self.armed_for = 0;
                cx.waker().wake_by_ref();
            }
        }
    }
}

/// A timerfd, wrapped in Tokio's pipe receiver: the safe API for awaiting any readable descriptor.
#[cfg(target_os = "linux")]
struct TimerBackend(tokio::net::unix::pipe::Receiver);

#[cfg(target_os = "linux")]
impl TimerBackend {
    fn new() -> io::Result<Self> {
        use rustix::time::{TimerfdClockId, TimerfdFlags, timerfd_create};
        let flags = TimerfdFlags::NONBLOCK | TimerfdFlags::CLOEXEC;
        let timer = timerfd_create(TimerfdClockId::Monotonic, flags)?;
        tokio::net::unix::pipe::Receiver::from_owned_fd_unchecked(timer).map(Self)
    }

    fn set(&mut self, wait: Duration) {
        use rustix::time::{Itimerspec, TimerfdTimerFlags, Timespec, timerfd_settime};
        let it_value = wait.try_into().expect("the delay is at most the progress interval");
        let once = Itimerspec { it_interval: Timespec::default(), it_value };
        timerfd_settime(&self.0, TimerfdTimerFlags::empty(), &once).expect("the timer is valid");
    }

    /// Setting a timerfd clears it, so it is never read.
    fn poll(&mut self, cx: &mut Context<'_>) -> Poll<()> {
        self.0.poll_read_ready(cx).map(|_| {
            let _cleared =
                self.0.try_io(|| io::Result::<()>::Err(io::ErrorKind::WouldBlock.into()));
        })
    }
}

#[cfg(not(target_os = "linux"))]
struct TimerBackend(std::pin::Pin<Box<tokio::time::Sleep>>);

#[cfg(not(target_os = "linux"))]
impl TimerBackend {
    fn new() -> io::Result<Self> {
        Ok(Self(Box::pin(tokio::time::sleep(Duration::ZERO))))
    }

    fn set(&mut self, wait: Duration) {
        self.0.as_mut().reset(tokio::time::Instant::now() + wait);
    }

    fn poll(&mut self, cx: &mut Context<'_>) -> Poll<()> {
        self.0.as_mut().poll(cx)
    }
}

#[cfg(target_os = "linux")]
#[cfg(test)]
mod tests {
    use std::{future::poll_fn, time::Instant};

    use super::*;
    use crate::load::to_nanos;

    /// CPU contention only delays a wake, so the shortest delay shows the timer's resolution.
    #[tokio::test]
    async fn timer_has_submillisecond_resolution() {
        let mut timer = Timer::new().unwrap();
        let start = Instant::now();
        let mut min_delay = Nanos::MAX;
        let now = || to_nanos(start.elapsed());
        for _ in 0..200 {
            let set_at = now();
            let mut polls = 0;
            poll_fn(|cx| {
                let now = now();
                if now >= set_at + 100_000 {
                    return Poll::Ready(());
                }
                polls += 1;
                timer.wake_at(set_at + 100_000, now, cx);
                Poll::Pending
            })
            .await;
            assert!(polls < 10, "the timer busy-polls");
            min_delay = min_delay.min(now() - set_at);
        }
        assert!(min_delay < 1_000_000, "{min_delay} ns");
    }
}
