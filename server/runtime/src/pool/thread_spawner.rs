//! Starts the threads that can run handlers.

use std::{
    io,
    panic::{AssertUnwindSafe, catch_unwind},
    sync::Arc,
    thread,
};

use tokio::runtime::Handle;

/// Only the pages that a thread has used take memory, but a 32-bit process lacks the addresses.
const DEFAULT_STACK_BYTES: usize = if usize::BITS < 64 { 2 << 20 } else { 16 << 20 };

/// The server's own code could overflow a smaller stack.
pub(crate) const MIN_STACK_BYTES: usize = 256 << 10;

#[derive(Clone)]
pub(crate) struct ThreadSettings {
    pub(crate) stack_bytes: usize,
    pub(crate) on_start: Option<Arc<dyn Fn() + Send + Sync>>,
}

impl Default for ThreadSettings {
    fn default() -> Self {
        // The standard library reads this variable only for threads that have no explicit size.
        let min_bytes = std::env::var("RUST_MIN_STACK").ok().and_then(|text| text.parse().ok());
        Self { stack_bytes: DEFAULT_STACK_BYTES.max(min_bytes.unwrap_or(0)), on_start: None }
    }
}

#[derive(Clone)]
pub(crate) struct ThreadSpawner {
    pub(crate) settings: ThreadSettings,
    /// The user's runtime, in whose context handlers and the start hook run.
    pub(crate) runtime: Handle,
}

impl ThreadSpawner {
    pub(crate) fn spawn(
        &self,
        name: String,
        run: impl FnOnce() + Send + 'static,
    ) -> io::Result<()> {
        let Self { settings: ThreadSettings { stack_bytes, on_start }, runtime } = self.clone();
        let run = move || {
            if let Some(on_start) = on_start {
                let _context = runtime.enter();
                // The thread already counts as running, so calls would wait for it for ever.
                if catch_unwind(AssertUnwindSafe(&*on_start)).is_err() {
                    tracing::error!("the on_thread_start hook panicked");
                }
            }
            run();
        };
        thread::Builder::new().name(name).stack_size(stack_bytes).spawn(run).map(drop)
    }
}
