//! The I/O threads and their connections, which read and write calls in batches.
//!
//! An iteration of a connection's event loop queues every finished response, accepts every call that
//! has arrived, runs the short ones or passes them to the handler pool, and writes once. No call has
//! its own task, timer or system call. Only this module uses `raincheck-http2`.
//!
//! | Step | File |
//! |---|---|
//! | A thread runs each of its connections that is ready | `io_threads/rounds.rs` |
//! | The loop that reads and writes one connection | `event_loop.rs` |
//! | The same for HTTP/1.1, around hyper | `http1/event_loop.rs`, `http1_exchange.rs` |
//! | Received frames are routed to their calls | `streams/receiving.rs` |
//! | A call's headers are parsed and the hooks run | `incoming.rs`, `routes.rs` |
//! | gRPC-Web and plain HTTP are translated | `translation/` |
//! | A batch of calls is admitted or refused, and queued | `streams/opening.rs` |
//! | A short handler runs on the I/O thread | `inline_policy.rs`, then `io_threads/inline_runner.rs` |
//! | The request body is read | `request_reader.rs` |
//! | Another thread reports that a response is ready | `events.rs` |
//! | The call runs out of time | `expiry.rs` |
//! | The response is written | `stream.rs`, then `response_writer.rs` |
//! | Permits are released and metrics recorded | `streams/closing.rs` |

mod backlog_probe;
mod context;
mod event_loop;
mod events;
mod expiry;
mod goaway;
mod http1;
mod http1_exchange;
mod incoming;
mod inline_policy;
mod io_budget;
mod io_threads;
mod keepalive;
mod lifecycle;
mod poll_pacer;
mod read_ahead;
mod ready_queue;
mod request_body;
mod request_reader;
mod response_sink;
mod response_writer;
mod round_timer;
mod routes;
mod serve;
mod socket;
mod stall_timer;
mod stream;
mod stream_limit;
mod streams;
mod thread_state;
mod timers;
mod translation;

pub(crate) use self::{
    context::{CONNECTION_LOG_TARGET, ConnectionContext},
    io_threads::{AssignedConnection, IoThreads},
    socket::{ConnectionSemaphore, Io},
};
