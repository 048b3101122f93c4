//! HTTP/1.1, by hyper.
//!
//! hyper only parses and writes. The connection's event loop polls it on the I/O thread, and passes
//! each request to the same stream table as a call over HTTP/2, which has the rest of its life.

mod event_loop;
mod hyper_waker;
mod tracked_socket;

pub(super) use self::event_loop::Http1Loop;
