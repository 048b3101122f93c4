//! Deadline arithmetic, and the timer that enforces a call's deadline.

use std::{future::poll_fn, pin::Pin, task::Poll, time::Duration};

use tokio::time::{Instant, Sleep, sleep_until};
use tonic::Code;

/// About 34 years, which is equivalent to no deadline and cannot overflow an [`Instant`].
const MAX_DURATION: Duration = Duration::from_secs(1 << 30);

/// `None` for a call without a deadline.
pub(crate) type DeadlineTimer = Option<Pin<Box<Sleep>>>;

pub(crate) fn start_timer(deadline: Option<Instant>) -> DeadlineTimer {
    deadline.map(|deadline| Box::pin(sleep_until(deadline)))
}

/// Never completes if there is no deadline.
pub(crate) fn wait_for_deadline(timer: &mut DeadlineTimer) -> impl Future<Output = ()> {
    poll_fn(|cx| timer.as_mut().map_or(Poll::Pending, |timer| timer.as_mut().poll(cx)))
}

/// A server may cancel a call at its deadline, and the reset may arrive before the client's timer
/// fires. Such a `CANCELLED` is reported as `DEADLINE_EXCEEDED`.
pub(crate) fn is_deadline_cancellation(code: Code, deadline: Option<Instant>) -> bool {
    code == Code::Cancelled && deadline.is_some_and(|deadline| deadline <= Instant::now())
}

pub(crate) fn saturating_add_duration(instant: Instant, duration: Duration) -> Instant {
    instant + duration.min(MAX_DURATION)
}
