//! Handles SIGTERM and SIGINT in every phase of the process.
//!
//! A dedicated thread receives them, because startup blocks the main thread. The default action
//! cannot cover startup: PID 1 in a container has none.

use std::{
    io::{self, Write},
    process::exit,
    sync::Arc,
    thread,
};

use parking_lot::Mutex;
use tokio::{
    signal::unix::{SignalKind, signal},
    sync::oneshot,
};

pub(crate) struct Signals(Arc<Mutex<ProcessPhase>>);

enum ProcessPhase {
    /// A subcommand, such as a restore, is running. A signal aborts it.
    Command,
    /// No call has been accepted, and startup is crash-safe, so the process can exit immediately.
    Starting,
    Serving(oneshot::Sender<()>),
    Draining,
}

impl Signals {
    pub(crate) fn install(name: &'static str) -> io::Result<Self> {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_io().build()?;
        let (mut terminate, mut interrupt) = {
            let _runtime_guard = runtime.enter();
            (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?)
        };
        let phase = Arc::new(Mutex::new(ProcessPhase::Command));
        let signals = Self(phase.clone());
        let signal_loop = async move {
            loop {
                tokio::select! { _ = terminate.recv() => {}, _ = interrupt.recv() => {} }
                handle_signal(name, &mut phase.lock());
            }
        };
        thread::Builder::new()
            .name("rc-signals".into())
            .spawn(move || runtime.block_on(signal_loop))?;
        Ok(signals)
    }

    pub(crate) fn mark_starting(&self) {
        *self.0.lock() = ProcessPhase::Starting;
    }

    /// After this call, the first signal resolves the returned future and a second exits the
    /// process.
    pub(crate) fn mark_serving(&self) -> impl Future<Output = ()> {
        let (drain_sender, drain_requested) = oneshot::channel();
        *self.0.lock() = ProcessPhase::Serving(drain_sender);
        async { _ = drain_requested.await }
    }
}

fn handle_signal(name: &str, phase: &mut ProcessPhase) {
    let (message, exit_code) = match std::mem::replace(phase, ProcessPhase::Draining) {
        ProcessPhase::Command => ("interrupted", 1),
        ProcessPhase::Starting => ("stopped by a signal while starting", 0),
        ProcessPhase::Serving(drain_sender) => {
            tracing::info!("draining");
            let _ = drain_sender.send(());
            return;
        }
        ProcessPhase::Draining => ("stopped by a second signal, without draining", 1),
    };
    // Bypass the logger: the process exits before its thread would write the line.
    let _ = writeln!(io::stderr(), "{name}: {message}");
    exit(exit_code);
}
