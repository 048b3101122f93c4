//! An authenticated caller and its permissions.

use std::sync::Arc;

use raincheck::Caller;

/// The authenticated identity of a caller. A server that authenticates calls inserts it into the
/// extensions of every request.
#[derive(Clone, Debug)]
pub struct Principal(Arc<Permissions>);

#[derive(Debug)]
struct Permissions {
    caller: Caller,
    read: Vec<String>,
    write: Vec<String>,
}

impl Principal {
    /// Creates a principal that may read keys under the `read` prefixes and write keys under the
    /// `write` prefixes.
    pub fn new(name: &str, read: Vec<String>, write: Vec<String>) -> Self {
        Self(Arc::new(Permissions { caller: Caller::new(name), read, write }))
    }

    /// Creates a principal that may read and write every key.
    pub fn with_all_permissions(name: &str) -> Self {
        Self::new(name, Vec::new(), vec![String::new()])
    }

    /// The principal's name, which identifies the caller for fair queueing and quotas.
    pub fn caller(&self) -> &Caller {
        &self.0.caller
    }

    /// Whether the principal may read `key`, and therefore every key with that prefix. Write
    /// permission implies read permission, because a write's response reveals the previous state.
    pub fn may_read(&self, key: &str) -> bool {
        matches_any_prefix(&self.0.read, key) || self.may_write(key)
    }

    /// Whether the principal may write `key`.
    pub fn may_write(&self, key: &str) -> bool {
        matches_any_prefix(&self.0.write, key)
    }

    /// Whether the principal has no write permission for any key.
    pub fn is_read_only(&self) -> bool {
        self.0.write.is_empty()
    }
}

fn matches_any_prefix(prefixes: &[String], key: &str) -> bool {
    prefixes.iter().any(|prefix| key.starts_with(prefix))
}
