//! Wakers that record which of a task's many sockets is ready.

use std::{
    mem,
    sync::Arc,
    task::{Wake, Waker},
};

use parking_lot::Mutex;

/// The keys that have been woken. A key may be listed twice, or after its owner was dropped.
#[derive(Default)]
pub(super) struct ReadyList {
    shared: Arc<Mutex<Shared>>,
    wakers: Vec<Waker>,
    spare: Vec<usize>,
}

#[derive(Default)]
struct Shared {
    keys: Vec<usize>,
    /// `None` while the task runs, because the task checks `keys` before it parks.
    task_waker: Option<Waker>,
}

struct KeyWaker(usize, Arc<Mutex<Shared>>);

impl ReadyList {
    /// The waker for `key`. Wakers are cached by index, so keys should be small and reused.
    pub(super) fn waker(&mut self, key: usize) -> &Waker {
        while self.wakers.len() <= key {
            self.wakers.push(Arc::new(KeyWaker(self.wakers.len(), self.shared.clone())).into());
        }
        &self.wakers[key]
    }

    /// Takes the woken keys. Pass the list to [`recycle`](Self::recycle) to reuse its allocation.
    pub(super) fn take(&mut self) -> Vec<usize> {
        let mut shared = self.shared.lock();
        shared.task_waker = None;
        mem::replace(&mut shared.keys, mem::take(&mut self.spare))
    }

    pub(super) fn recycle(&mut self, mut keys: Vec<usize>) {
        keys.clear();
        self.spare = keys;
    }

    /// Wakes `task` when any key is listed, immediately if one already is.
    pub(super) fn register_waker(&mut self, task: &Waker) {
        let mut shared = self.shared.lock();
        if shared.keys.is_empty() {
            shared.task_waker = Some(task.clone());
        } else {
            task.wake_by_ref();
        }
    }
}

impl Wake for KeyWaker {
    fn wake(self: Arc<Self>) {
        self.wake_by_ref();
    }

    fn wake_by_ref(self: &Arc<Self>) {
        let mut shared = self.1.lock();
        shared.keys.push(self.0);
        if let Some(task) = shared.task_waker.take() {
            task.wake();
        }
    }
}
