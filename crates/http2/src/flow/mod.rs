//! Flow control (RFC 9113, sections 5.2 and 6.9).

mod receive;
mod send;

pub(crate) use self::{
    receive::ReceiveWindow,
    send::{SendFlow, StreamSendWindow},
};
