//! Generates idempotency keys that are unique across clients.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use http::HeaderValue;
use raincheck_wire::idempotency;

/// A key is a random client identifier followed by a counter. Sequential keys are adjacent in the
/// store's index, so they are cheaper to store than fully random ones.
#[derive(Debug)]
pub(super) struct IdempotencyKeyGenerator {
    client_id: String,
    key_count: AtomicU64,
}

impl IdempotencyKeyGenerator {
    pub(super) fn new() -> Result<Self, getrandom::Error> {
        let client_id = format!("{:016x}{:08x}", getrandom::u64()?, getrandom::u32()?);
        Ok(Self { client_id, key_count: 0.into() })
    }

    pub(super) fn generate_key(&self) -> HeaderValue {
        let key = format!("{}-{:08x}", self.client_id, self.key_count.fetch_add(1, Relaxed));
        idempotency::encode(&key).expect("hexadecimal digits are a valid key")
    }
}
