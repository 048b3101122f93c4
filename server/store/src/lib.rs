//! A durable, linearizable key-value store, served by the Raincheck runtime.
//!
//! A handler validates a write and submits it to the single committer thread, with a promise of the
//! response. The committer takes all queued writes, evaluates them in order with a pure function,
//! makes the result durable with one sync of its [`Engine`](engine::Engine), and only then
//! completes the promises. Reads see only synced data.

mod apply;
mod audit;
mod authorization;
mod backup;
mod clock;
mod codec;
mod committer;
mod disk_queue;
pub mod engine;
mod engine_api;
mod events;
mod export;
#[doc(hidden)]
pub mod fuzz;
mod generated;
mod idempotency;
mod lock;
mod metrics;
mod outcome;
mod read;
mod service;
mod validate;
mod wait;
mod watch;
mod watchers;
mod write_method;
mod write_request;

pub use backup::{RestoreError, Restored};
pub use service::{Settings, add_to};
