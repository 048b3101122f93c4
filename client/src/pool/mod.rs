//! A channel's endpoints, their connections, and the selection of one for each attempt.
//!
//! An endpoint is unavailable only while connecting to it fails. One that refuses calls stays in
//! the pool, and other endpoints are preferred for a backoff period.

mod balance;
mod connection;
mod keepalive;
mod maintenance;
mod settings;
mod state;
mod wait_queue;

pub(crate) use self::{
    connection::{EndpointId, OpenError, StreamPermit},
    maintenance::run_resolver,
    settings::PoolSettings,
    state::Pool,
};
