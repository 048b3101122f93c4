//! The identity of a caller.

use std::{
    fmt,
    hash::{BuildHasher, BuildHasherDefault, DefaultHasher},
    sync::Arc,
};

const MAX_NAME_BYTES: usize = 128;

/// The identity of a client, for fairness and quotas. See
/// [`Server::identify`](crate::Server::identify).
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Caller(Arc<str>);

impl Caller {
    /// Creates a caller. A `name` of more than 128 bytes is truncated and suffixed with its hash,
    /// so that it stays distinct.
    pub fn new(name: &str) -> Self {
        if name.len() <= MAX_NAME_BYTES {
            return Self(name.into());
        }
        let digest = BuildHasherDefault::<DefaultHasher>::default().hash_one(name);
        let start = &name[..name.floor_char_boundary(MAX_NAME_BYTES - 17)];
        Self(format!("{start}#{digest:016x}").into())
    }

    /// The caller's name.
    pub fn name(&self) -> &str {
        &self.0
    }
}

impl fmt::Display for Caller {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

/// The index of a caller in the admission controller's caller table.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct CallerId(pub(crate) u32);

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn caller_truncates_long_names_distinctly() {
        let [first, second] = ["1", "2"].map(|suffix| Caller::new(&("é".repeat(500) + suffix)));
        assert!(first.name().len() <= MAX_NAME_BYTES);
        assert_ne!(first, second);
    }
}
