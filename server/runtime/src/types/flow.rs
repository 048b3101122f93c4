//! The unit of fairness.

use std::time::Duration;

/// The calls of one caller, from one address, to one method.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Flow {
    pub(crate) key: FlowKey,
    /// The mean time for which one of its calls occupies the resource that it queues for.
    pub(crate) cost_micros: u32,
    /// Whether its priority is low.
    pub(crate) has_high_usage: bool,
}

impl Flow {
    pub(crate) fn cost(self) -> Duration {
        Duration::from_micros(self.cost_micros.into())
    }
}

/// A flow's path in the fairness hierarchy.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct FlowKey {
    pub(crate) caller: u32,
    /// A hash of the peer's IP address.
    pub(crate) address: u32,
    /// The index in the admission controller's flow table.
    pub(crate) index: u32,
}
