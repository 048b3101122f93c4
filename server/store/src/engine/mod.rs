//! The storage interface, and its two implementations: [`Embedded`] and [`Postgres`].
//!
//! An engine contains no store logic. It reads a batch's [`ReadSet`], passes the results to the
//! store, and writes the returned [`WriteSet`] atomically, so all engines behave the same.

pub(crate) mod embedded;
pub(crate) mod postgres;

pub use self::{
    embedded::{Corruption, Embedded, OpenError, RepairReport},
    postgres::{ConnectError, Postgres, PostgresOptions, UrlSource},
};
pub use crate::engine_api::*;
