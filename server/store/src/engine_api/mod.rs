//! The interface between the store and its engines. [`crate::engine`] re-exports it.
//!
//! It is a separate module so that the engines can depend on the backup and idempotency code, which
//! uses these types.

mod change_feed;
mod data;
mod error;
mod traits;

pub use self::{
    change_feed::ChangeFeed,
    data::*,
    error::EngineError,
    traits::{Engine, Snapshot},
};
pub use crate::events::*;
