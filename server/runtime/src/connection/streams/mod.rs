//! The calls of one connection, from their headers to their last byte.

mod closing;
mod http1;
mod opening;
mod receiving;
mod table;

pub(super) use self::{receiving::RequestEvent, table::Streams};
