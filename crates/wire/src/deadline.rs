//! The deadline of the call whose handler is running on this thread, which outgoing calls inherit.
//!
//! The server sets it around each poll of a handler. It is a plain thread-local variable, since an
//! OpenTelemetry context would cost every call an allocation.

use std::{cell::Cell, time::Instant};

thread_local! {
    static CURRENT: Cell<Option<Instant>> = const { Cell::new(None) };
}

/// Returns the deadline of the innermost [`in_scope`] on this thread.
#[inline]
pub fn get_current() -> Option<Instant> {
    CURRENT.get()
}

/// Makes `deadline` current while `work` runs.
#[inline]
pub fn in_scope<T>(deadline: Option<Instant>, work: impl FnOnce() -> T) -> T {
    let _guard = RestoreGuard(CURRENT.replace(deadline));
    work()
}

/// Restores the previous deadline, even after a panic.
struct RestoreGuard(Option<Instant>);

impl Drop for RestoreGuard {
    #[inline]
    fn drop(&mut self) {
        CURRENT.set(self.0);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn scope_is_restored_after_panic() {
        let deadline = Some(Instant::now());
        in_scope(deadline, || {
            std::panic::catch_unwind(|| in_scope(None, || panic!("expected"))).unwrap_err();
            assert_eq!(get_current(), deadline);
        });
        assert_eq!(get_current(), None);
    }
}
