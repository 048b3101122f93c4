//! The limits on calls to the built-in services: health and reflection.
//!
//! Health needs no credentials, and both services have streams that a peer can keep open. Their
//! calls therefore count against these limits only, and cannot exhaust those of the user's
//! services.

/// The limit across all connections.
const MAX_CALLS: usize = 4096;

/// A connection may always have this many calls, so that no peer can block another's health check.
const GUARANTEED_CALLS_PER_CONNECTION: usize = 4;

/// The memory budget for requests to the built-in services. A typical request is too small to
/// count.
pub(crate) const MAX_BUILTIN_REQUEST_BYTES: usize = 16 << 20;

pub(super) fn is_builtin(method_name: &str) -> bool {
    method_name.strip_prefix("grpc.").is_some_and(|rest| {
        [
            "health.v1.Health/",
            "reflection.v1.ServerReflection/",
            "reflection.v1alpha.ServerReflection/",
        ]
        .iter()
        .any(|service| rest.starts_with(service))
    })
}

/// Returns the number of calls that a connection may add.
pub(super) fn compute_capacity(server_call_count: usize, connection_call_count: usize) -> usize {
    let guaranteed_count = GUARANTEED_CALLS_PER_CONNECTION.saturating_sub(connection_call_count);
    MAX_CALLS.saturating_sub(server_call_count).max(guaranteed_count)
}
