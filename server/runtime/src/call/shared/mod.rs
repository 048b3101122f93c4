//! [`SharedCall`]: the state that a call's connection, handler and holds share.
//!
//! It is also the handler's task and waker: waking it schedules the handler's future on the call's
//! executor. No user code runs, and no waker is woken, while its lock is held.

mod connection_side;
mod event;
mod handler_side;
mod hold_side;
mod router_side;
mod state;
mod waiting;

pub(crate) use self::{
    event::{AbortReason, CallEvent},
    state::{ConnectionHandle, SharedCall, Task},
};
