//! The I/O threads, each of which runs its own connections and their short handlers.
//!
//! A thread uses its Tokio runtime only to wait for sockets and timers. Handlers thus run outside
//! of any runtime, as on a handler thread, and a blocked one holds nothing that the connections
//! need: the watchdog starts another thread, which takes them over.

mod handle;
mod inline_runner;
mod rounds;
mod tasks;
mod watchdog;

pub(crate) use self::handle::{AssignedConnection, IoThreads};
