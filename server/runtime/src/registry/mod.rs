//! The open connections and their calls in flight, for the admin port, the metrics and the drain.

mod call_registry;
mod connection_registry;
mod counts;

pub(crate) use self::{
    call_registry::CallRegistryEntry,
    connection_registry::{ConnectionInfo, ConnectionRegistry, RegisteredConnection},
    counts::InFlightCounts,
};
