//! gRPC's service config and its policies.

mod json;
mod policy;
mod service;

pub use self::{
    policy::{HedgingPolicy, Policy, RetryPolicy, Throttling},
    service::{ConfigError, MethodConfig, ServiceConfig},
};
