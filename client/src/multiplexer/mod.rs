//! Shares one HTTP/2 connection among the tasks of its calls.
//!
//! A call encodes its frames and builds its headers in its own task, under the connection's lock. The
//! connection's [`Driver`] makes the system calls without that lock, and stores what it receives.

mod driver;
mod handles;
mod response_buffer;
mod state;

pub(crate) use self::{
    driver::{Driver, split_connection},
    handles::{Pinger, RecvStream, SendProgress, SendStream, Sender},
};
