//! The control plane: the state of a whole server, and the ways to read and change it.
//!
//! [`ServerState`] owns the components. Users reach it through [`Control`], and the admin port
//! through [`ServerSnapshot`], [`OldestCalls`] and [`collect_metric_families`]. No call passes
//! through this module, except for health checks.

mod depth_sampler;
mod diagnosis;
mod handle;
mod health;
mod metric_families;
mod oldest_calls;
mod service_index;
mod snapshot;
mod state;
mod stats;

pub(crate) use self::{
    depth_sampler::sample_depths,
    diagnosis::Diagnosis,
    health::HealthService,
    metric_families::{collect_metric_families, register_instruments},
    oldest_calls::{ListedCall, OldestCalls},
    service_index::ServiceIndex,
    snapshot::{ConnectionSnapshot, ServerSnapshot},
    state::{ServerState, StaticSettings},
};
pub use self::{handle::Control, stats::Stats};
