//! The embedded engine, which stores its data in a local fjall database.

mod batch;
mod cursor;
mod directory;
mod disk_space;
mod engine;
mod error;
mod expiries;
mod gaps;
mod generations;
mod history;
mod inspect;
mod keyspace;
pub(crate) mod layout;
mod listings;
mod loader;
mod packer;
mod publisher;
mod purge;
mod read_snapshot;
mod reclaimer;
mod repair;
mod restore;
mod salvage;
mod startup;
mod storage;
mod view;
mod watermark;
mod writer;

pub use self::{
    engine::Embedded,
    error::{Corruption, OpenError},
    repair::RepairReport,
};
