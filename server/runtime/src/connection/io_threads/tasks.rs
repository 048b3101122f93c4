//! Runs each connection as a Tokio task instead of on an I/O thread, for [`crate::testing`].

use std::{
    future::poll_fn,
    sync::Arc,
    task::{Poll, Waker},
};

use parking_lot::Mutex;
use tokio::task::JoinSet;

use crate::{
    clock,
    connection::{
        event_loop::Step, ready_queue::ReadyQueue, serve::Connection, thread_state::ThreadState,
    },
    telemetry::ThreadMetrics,
    wake,
};

/// Dropping this ends the connections.
pub(super) struct IoTasks {
    pub(super) metrics: Arc<ThreadMetrics>,
    tasks: Mutex<JoinSet<()>>,
}

impl IoTasks {
    pub(super) fn new(metrics: Arc<ThreadMetrics>) -> Self {
        Self { metrics, tasks: Mutex::default() }
    }

    /// `ready_queue` must serve only `connection`.
    pub(super) fn add_connection(&self, mut connection: Connection, ready_queue: Arc<ReadyQueue>) {
        let mut state = ThreadState::default();
        ready_queue.push(connection.key());
        let mut tasks = self.tasks.lock();
        while tasks.try_join_next().is_some() {}
        tasks.spawn(poll_fn(move |cx| {
            if ready_queue.has_work_or_register(cx) {
                ready_queue.take_keys(&mut Vec::new());
                if run_round(&mut connection, &mut state).is_ready() {
                    return Poll::Ready(());
                }
                cx.waker().wake_by_ref();
            }
            Poll::Pending
        }));
    }
}

/// Ready once the connection has closed.
fn run_round(connection: &mut Connection, state: &mut ThreadState) -> Poll<()> {
    state.round_timer.start_round();
    state.load.start_round();
    loop {
        match wake::batch(|| connection.poll(state)) {
            Step::Wait => return Poll::Pending,
            Step::Close => return Poll::Ready(()),
            Step::RunHandlers => {
                let calls = state.inline_calls.drain(..);
                calls.filter_map(|call| call.poll_task(&mut clock::now())).for_each(Waker::wake);
            }
        }
    }
}
