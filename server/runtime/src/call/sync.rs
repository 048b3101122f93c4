//! The lock around a call's state. Unit tests get loom's, to explore every interleaving.

#[cfg(not(test))]
pub(super) use parking_lot::{Mutex, MutexGuard};

#[cfg(test)]
pub(super) use loom::sync::MutexGuard;

#[cfg(test)]
pub(super) struct Mutex<T>(loom::sync::Mutex<T>);

#[cfg(test)]
impl<T> Mutex<T> {
    pub(super) fn new(value: T) -> Self {
        Self(loom::sync::Mutex::new(value))
    }

    pub(super) fn lock(&self) -> MutexGuard<'_, T> {
        self.0.lock().unwrap()
    }
}
