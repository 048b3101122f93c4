//! One admitted call: its handler task, its holds and its response. Independent of HTTP/2.
//!
//! A *hold* is a reference-counted completion token: the response is sent only after the handler
//! has returned and every hold has been released.
//!
//! | Step | File |
//! |---|---|
//! | The handler is run | `task.rs` or `direct.rs` builds its future, and `shared/handler_side.rs` polls it |
//! | The response is held | `hold.rs` and `promise.rs` are the API, and `barrier.rs` has the rules |
//! | Layers get the status that the client will | `final_status.rs`, `shared/router_side.rs` |
//! | The response is taken for sending | `shared/connection_side.rs`, as the parts in `response.rs` |

mod backoff;
mod barrier;
mod direct;
mod error;
mod final_status;
mod handle;
mod hold;
mod http_status;
mod keep_alive;
#[cfg(test)]
mod loom_tests;
mod promise;
mod request_ext;
mod response;
mod shared;
mod sync;
mod task;

pub(crate) use self::{
    direct::DEFAULT_MAX_REQUEST_BYTES,
    final_status::report_final_status,
    http_status::{map_code_to_status, map_status_to_code},
    keep_alive::KeepAlive,
    response::{Chunk, ResponseEnd, ResponseHeaders, ResponsePart},
    shared::{AbortReason, CallEvent, ConnectionHandle, SharedCall},
    task::Dispatch,
};
pub use self::{
    direct::{MessageSettings, UnaryHandler, UnaryMethod},
    error::CallError,
    handle::Call,
    hold::Hold,
    promise::{Answer, Promise},
    request_ext::RequestExt,
};
