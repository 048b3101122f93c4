//! A gRPC server for unchanged [tonic] services, in the manner of Hadoop's IPC server.
//!
//! I/O threads read calls in batches, admission control refuses those that cannot be served in
//! time, and handler threads run the rest from a bounded queue. A handler may block, await, or
//! postpone its response with a [`Hold`] and release its thread:
//!
//! ```no_run
//! # use raincheck_proto::lab::{lab_service_server::*, *};
//! use raincheck::{Hold, RequestExt};
//! use tonic::{Request, Response, Status};
//!
//! struct Journal(std::sync::mpsc::Sender<(EchoRequest, Hold)>);
//!
//! #[tonic::async_trait]
//! impl LabService for Journal {
//!     async fn echo(&self, request: Request<EchoRequest>) -> Result<Response<EchoResponse>, Status> {
//!         let hold = request.postpone()?;
//!         // The journal's thread releases the hold after its sync. The response is sent then.
//!         self.0.send((request.into_inner(), hold)).map_err(|_| Status::unavailable("closed"))?;
//!         Ok(Response::new(EchoResponse::default()))
//!     }
//! #   async fn work(&self, _: Request<WorkRequest>) -> Result<Response<WorkResponse>, Status> { unimplemented!() }
//! #   async fn postpone(&self, _: Request<PostponeRequest>) -> Result<Response<PostponeResponse>, Status> { unimplemented!() }
//! #   async fn release(&self, _: Request<ReleaseRequest>) -> Result<Response<ReleaseResponse>, Status> { unimplemented!() }
//! }
//!
//! # async fn run(journal: Journal) -> Result<(), Box<dyn std::error::Error>> {
//! raincheck::Server::builder()
//!     .add_service(LabServiceServer::new(journal))
//!     .serve("127.0.0.1:50051".parse()?)
//!     .await?;
//! # Ok(())
//! # }
//! ```
//!
//! Services are generated as usual, by `tonic-prost-build` 0.14, or by `raincheck-build` for
//! [direct dispatch](Server::add_generated_service). Depend on `tonic`, `tonic-prost`,
//! `prost` and `tokio` beside this crate, which re-exports none of them.
//!
//! | To | See |
//! |---|---|
//! | Postpone a response, or await a value from another thread | [`RequestExt`], [`Hold`], [`Promise`] |
//! | Process calls in batches | [`batcher`] |
//! | Test a server on a paused clock, or a handler alone | [`testing`] |
//! | Limit the load | [`Limits`], [`Quota`], [`Mark`], [`Handlers`] |
//! | Serve a status page and metrics | [`Server::admin`], [`listen`] |
//! | Change health, limits or certificates while serving | [`Control`] |
//! | Make a method safe to retry | [`retry_cache`] |
//!
//! The library installs no signal handler, subscriber or allocator.

// The path of a call:
//
// | Step | Module | Entry point |
// |---|---|---|
// | Accepted | `server` | `ServerGuard::accept` |
// | Read | `connection` | `event_loop.rs` |
// | Admitted or refused | `admission` | `AdmissionController::admit_batch` |
// | Run inline, if it is short | `connection` | `inline_policy.rs`, `io_threads/inline_runner.rs` |
// | Or queued | `queue`, inside `pool` | `HandlerPool::enqueue`, `CallQueue::push` |
// | Run | `pool`, `call` | `worker.rs`, `SharedCall::poll_task` |
// | Held | `call` | `Hold`, `ReplyBarrier` |
// | Response sent | `connection` | `SharedCall::take_response_event`, `response_writer.rs` |
// | Permit released | `admission` | `AdmissionController::release_permits` |
//
// The modules are grouped by layer, lowest first. A module imports only from lower layers.

mod clock;
mod error;
mod memory;
mod thresholds;
mod wake;

mod types;

mod config;
mod queue;
mod telemetry;

mod admission;
mod call;

mod pool;
mod registry;
pub mod retry_cache;

mod connection;
mod control;

mod admin;
pub mod batcher;

mod server;

pub mod testing;

/// What the code of `raincheck-build` refers to.
#[doc(hidden)]
pub mod codegen {
    pub use crate::call::{MessageSettings, UnaryHandler, UnaryMethod};
}

pub use admission::{InvalidQuota, Limits, Mark, Quota};
pub use batcher::Batcher;
pub use call::{Answer, Call, CallError, Hold, Promise, RequestExt};
pub use config::{
    CallEnd, ClientCertificates, Identity, ServerTlsConfig, Tls, TlsError,
    reserved_file_descriptors, rustls,
};
pub use control::{Control, Stats};
pub use error::Error;
pub use pool::Handlers;
pub use raincheck_wire::trace::Sampler;
pub use server::{GeneratedService, Router, Server, TlsSource, listen};
pub use telemetry::{Histogram, Metric};
pub use types::Caller;
pub use wake::batch;
