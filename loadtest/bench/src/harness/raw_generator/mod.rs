//! Sends 64-byte Echo calls as pre-encoded frames, for more load than any client that encodes them.
//!
//! Like a gRPC client, it honors flow control and the current stream limit, keeps calls waiting in
//! order while their deadlines run, resets a call at its deadline, and reconnects.

mod connection;
mod event_loop;
mod header_blocks;
mod status_decoder;
mod tally;
#[cfg(test)]
mod tests;

pub(crate) use self::event_loop::{LoadModel, RawGenerator};
