//! The connection's state machine.

mod control_backlog;
mod endpoint;
mod receive;
mod receive_headers;
mod state;

pub use self::endpoint::Connection;
