//! A load tester for any gRPC service: the library behind `raincheck-load`.
//!
//! [`cli`] runs the command, [`report`] models its JSON output, and [`load`] schedules calls.

pub mod cli;
mod engine;
mod expression;
mod format;
#[doc(hidden)]
pub mod fuzz;
pub mod load;
mod random;
mod reflection;
pub mod report;
mod request;
mod rows;
mod scenario;
mod schema;
mod text;
mod view;
