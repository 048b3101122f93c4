//! A typed client of `raincheck-store`, whose writes take effect exactly once.
//!
//! Each write gets an idempotency key, so every call can be retried, even one whose response was
//! interrupted. Calls wait for a restarting store until their deadline.
//!
//! ```no_run
//! # async fn example() -> Result<(), Box<dyn std::error::Error>> {
//! let store = raincheck_client::store::Store::new("127.0.0.1:50051")?;
//! let revision = store.put("config/colour", "green").await?;
//! store.put_if("config/colour", "blue", revision).await?;
//! println!("{} visits", store.increment("visits", 1).await?.value);
//! # Ok(()) }
//! ```

mod client;
mod election;
mod keys;
mod lock;
mod retry;
mod watch;

/// The store's messages.
pub use raincheck_proto::store as proto;

pub use self::{
    client::{SERVICE_CONFIG, Store, current_revision},
    election::{Election, Leader, LeaderWatch},
    lock::Lock,
    watch::{Update, Watch},
};
