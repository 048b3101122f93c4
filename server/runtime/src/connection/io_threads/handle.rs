//! Starts the I/O threads, and assigns connections to them.

use std::{
    io,
    sync::{Arc, Weak},
    time::Duration,
};

use tokio::sync::oneshot;
use tonic::transport::server::Connected;

use super::{inline_runner::WatchdogSignal, rounds::IoThread, tasks::IoTasks, watchdog};
use crate::connection::{
    context::ConnectionContext,
    events::ConnectionEvents,
    ready_queue::ReadyQueue,
    serve::Connection,
    socket::{Io, remote_address},
};

/// Dropping this ends the threads and their connections.
pub(crate) struct IoThreads {
    threads: Vec<Arc<IoThread>>,
    /// Set instead of `threads`.
    tasks: Option<IoTasks>,
}

/// A connection, as the accept loop sees it.
pub(crate) struct AssignedConnection {
    events: Weak<ConnectionEvents>,
    /// Closed when the connection's socket is.
    closed: oneshot::Sender<()>,
}

impl IoThreads {
    pub(crate) fn start(count: usize, context: &ConnectionContext) -> io::Result<Self> {
        let signal = Arc::new(WatchdogSignal::default());
        let mut started = Self { threads: Vec::new(), tasks: None };
        for index in 0..count {
            started.threads.push(IoThread::start(index, context, signal.clone())?);
        }
        watchdog::spawn(started.threads.clone(), signal)?;
        Ok(started)
    }

    /// Starts no thread. Each connection is a task of the runtime that assigns it.
    pub(crate) fn start_on_runtime(context: &ConnectionContext) -> Self {
        Self { threads: Vec::new(), tasks: Some(IoTasks::new(context.metrics.add_thread())) }
    }

    /// Assigns the connection to the thread that has the fewest. `guard` is dropped when it closes.
    pub(crate) fn assign_connection(
        &self,
        socket: impl Io + Connected,
        context: &Arc<ConnectionContext>,
        guard: impl Send + 'static,
    ) -> AssignedConnection {
        let thread = self.threads.iter().min_by_key(|thread| Arc::strong_count(&thread.load));
        let ready_queue: Arc<ReadyQueue> =
            thread.map(|thread| thread.ready_queue.clone()).unwrap_or_default();
        let events =
            ConnectionEvents::register(context, remote_address(&socket), ready_queue.clone());
        let (closed, open) = oneshot::channel();
        let assigned = AssignedConnection { events: Arc::downgrade(&events), closed };
        let guards = Box::new((guard, thread.map(|thread| thread.load.clone()), open));
        let connect = |metrics| Connection::new(socket, events, context.clone(), metrics, guards);
        match (thread, &self.tasks) {
            (Some(thread), _) => thread.add_connection(connect(thread.metrics.clone())),
            (None, Some(tasks)) => {
                tasks.add_connection(connect(tasks.metrics.clone()), ready_queue)
            }
            (None, None) => unreachable!("a server has at least one I/O thread"),
        }
        assigned
    }
}

impl Drop for IoThreads {
    fn drop(&mut self) {
        self.threads.iter().for_each(|thread| thread.stop());
    }
}

impl AssignedConnection {
    /// Returns `None` if the connection is closed, or has had a call to a user's service admitted.
    pub(crate) fn get_age_if_unused(&self) -> Option<Duration> {
        let events = self.events.upgrade().filter(|_| !self.closed.is_closed())?;
        (!events.info.is_used()).then(|| events.info.opened_at.elapsed())
    }

    /// Waits until the socket is closed.
    pub(crate) async fn evict(&mut self) {
        self.events.upgrade().inspect(ConnectionEvents::evict);
        self.closed.closed().await;
    }
}
