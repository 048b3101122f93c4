//! The handler pool: the threads that run handlers, and the calls that wait for them.
//!
//! Calls are enqueued in batches but dequeued one at a time, so a blocking handler delays no call
//! that another thread could run.
//!
//! | File | Contents |
//! |---|---|
//! | `handler_pool.rs` | `enqueue` for new calls and `schedule_call` for woken ones |
//! | `worker.rs` | The thread loop that dequeues and runs calls |
//! | `thread_spawner.rs` | The stack size and start hook of every thread that runs handlers |
//! | `tasks.rs` | Tokio tasks in place of the threads, for tests |
//! | `monitor.rs` | The thread that resizes the pool and sheds calls |
//! | `sizing.rs`, `stats.rs`, `thread_clock.rs` | The target size and the measurements behind it |

mod handler_pool;
mod monitor;
mod sizing;
mod state;
mod stats;
mod tasks;
mod thread_clock;
mod thread_spawner;
mod worker;

pub use self::sizing::Handlers;
pub(crate) use self::{
    handler_pool::HandlerPool,
    stats::PoolStats,
    thread_spawner::{MIN_STACK_BYTES, ThreadSettings, ThreadSpawner},
};
