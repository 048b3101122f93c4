//! The RPC method of a write request.

/// The discriminant seeds the digest in stored idempotency records, so it must not change.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum WriteMethod {
    /// Put, Delete, DeletePrefix or Increment, according to the request's only write.
    Single,
    Commit,
    Renew,
    Lock,
}
