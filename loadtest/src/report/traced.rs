use serde::{Deserialize, Serialize};

const MAX_TRACED_CALLS: usize = 10;

/// A call that was traced.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct TracedCall {
    /// The trace ID, in hexadecimal.
    pub trace_id: String,
    /// The method's name in the report.
    pub method: String,
    /// The name of its status.
    pub status: String,
    /// From its due time to its end.
    pub latency_ms: f64,
}

impl TracedCall {
    /// Inserts the call into the sorted list `slowest`, which retains `MAX_TRACED_CALLS` entries.
    pub(crate) fn insert_into_slowest(self, slowest: &mut Vec<Self>) {
        slowest
            .insert(slowest.partition_point(|slower| slower.latency_ms >= self.latency_ms), self);
        slowest.truncate(MAX_TRACED_CALLS);
    }
}
