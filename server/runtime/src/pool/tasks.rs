//! Runs the pool's calls as Tokio tasks instead of on threads, for [`crate::testing`].

use std::{mem, sync::Arc, task::Waker};

use tokio::runtime::Handle;

use super::handler_pool::{HandlerPool, refuse_shed_calls};
use crate::{call::SharedCall, clock};

impl HandlerPool {
    /// Starts the pool with no threads. Each poll of a handler is a task of `runtime`.
    pub(crate) fn start_on_runtime(&self, runtime: &Handle) {
        self.task_runtime.get_or_init(|| runtime.clone());
    }

    pub(super) fn spawn_tasks(&self, runtime: &Handle) {
        let now = clock::now();
        let mut state = self.state.lock();
        let calls: Vec<_> = std::iter::from_fn(|| state.pop_next_call(now)).collect();
        let shed = mem::take(&mut state.queue.shed);
        drop(state);
        refuse_shed_calls(shed);
        for mut call in calls.into_iter().map(|call| ScheduledCall(Some(call))) {
            runtime.spawn(async move { call.poll() });
        }
    }
}

/// A call and its task refer to each other, so a runtime that shuts down would leak the handler.
struct ScheduledCall(Option<Arc<SharedCall>>);

impl ScheduledCall {
    fn poll(&mut self) {
        let waker = self.0.take().and_then(|call| call.poll_task(&mut clock::now()));
        waker.into_iter().for_each(Waker::wake);
    }
}

impl Drop for ScheduledCall {
    fn drop(&mut self) {
        self.0.take().inspect(SharedCall::drop_handler);
    }
}
