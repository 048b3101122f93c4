//! A retrying, balancing [`Channel`] that any tonic-generated client takes in place of tonic's
//! own, against any gRPC server.
//!
//! By default it retries, within a retry budget, only attempts that are known not to have executed.
//! A [`ServiceConfig`] adds the retry and hedging policies of gRFC A6.
//!
//! ```no_run
//! use raincheck_client::{Channel, RetryPolicy, StatusExt};
//! use raincheck_proto::lab::{EchoRequest, lab_service_client::LabServiceClient};
//!
//! # async fn example() -> Result<(), Box<dyn std::error::Error>> {
//! let channel = Channel::builder("10.0.0.1:50051,10.0.0.2:50051")
//!     .retry(RetryPolicy::default())
//!     .timeout(std::time::Duration::from_secs(2))
//!     .build()?;
//! match LabServiceClient::new(channel).echo(EchoRequest::default()).await {
//!     Ok(response) => println!("{response:?}"),
//!     Err(status) if status.never_ran() => println!("safe to send again: {status}"),
//!     Err(status) => println!("may have run: {status}"),
//! }
//! # Ok(()) }
//! ```
//!
//! Build a channel inside a Tokio runtime. Its clones share its connections. Inside a Raincheck
//! handler, its calls inherit that call's deadline, trace context and baggage; see
//! [`without_deadline`], [`in_current_call`] and [`propagate_context`].
//!
//! | Feature | Adds |
//! |---|---|
//! | `store` | The module `store`, a typed client of `raincheck-store` |
//! | `cli`, the default | `store` and the binary `raincheck-cli`. Disable it with `default-features = false` |

mod body;
mod builder;
mod call;
mod channel;
mod config;
mod deadline;
mod failure;
#[doc(hidden)]
pub mod fuzz;
mod multiplexer;
mod pool;
mod propagation;
mod retry;
#[cfg(feature = "store")]
pub mod store;
mod telemetry;

pub use builder::{BuildError, Builder};
pub use call::ResponseBody;
pub use channel::{Channel, Stats};
pub use config::{
    ConfigError, HedgingPolicy, MethodConfig, Policy, RetryPolicy, ServiceConfig, Throttling,
};
pub use failure::StatusExt;
pub use propagation::{in_current_call, propagate_context, without_deadline};
pub use raincheck_wire::{
    connect::{Address, Target, TlsOptions},
    trace::Sampler,
};
