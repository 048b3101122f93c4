//! Collects calls into batches, runs each batch once, and completes every call with its result.
//!
//! ```
//! # #[tokio::main(flavor = "current_thread")] async fn main() -> Result<(), Box<dyn std::error::Error>> {
//! use raincheck::{Batcher, Promise, testing::TestCall};
//!
//! let lengths: Batcher<String, Promise<usize>> = Batcher::builder("lengths")
//!     .max_items(64)
//!     .start_blocking(|texts: Vec<String>| Ok(texts.iter().map(|text| Ok(text.len())).collect()))?;
//!
//! // A handler's whole body:
//! # let call = TestCall::new();
//! # let request = call.request("four".to_owned());
//! let response = lengths.call(request).await?;
//! assert_eq!(response.into_inner(), 4);
//! # Ok(()) }
//! ```
//!
//! A batch starts as soon as a worker is free, so it consists of the calls that arrived during the
//! previous one, and a single call does not wait. [`Builder::linger`] adds a wait for more calls.

mod batch;
mod builder;
mod completion;
mod handle;
mod queue;
mod receiver;
mod shared;
mod worker;

pub use self::{
    batch::{Batch, BatchResult, link_span},
    builder::Builder,
    completion::Completion,
    handle::Batcher,
    receiver::{Receiver, WaitOutcome},
};
