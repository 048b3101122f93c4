//! CEL expressions over a call's messages, for checks and captured variables.
//!
//! Decoding a response and interpreting CEL cost more than the rest of a call. So [`compiled`]
//! evaluates the common forms directly on the wire format, and [`interpreter`] handles the rest.

mod analyzer;
mod compiled;
mod interpreter;
mod message;
mod program;
mod scope;
#[cfg(test)]
mod tests;
mod types;
mod value;
mod wire;

pub(crate) use program::Program;
pub(crate) use scope::{Bindings, Scope};
pub(crate) use types::Type;
pub(crate) use value::Value;
