//! Random numbers that depend only on the seed and the call index, never on timing or thread count.

use fastrand::Rng;

/// Selects one of a call's independent random sequences.
#[derive(Clone, Copy)]
pub(crate) enum RandomStream {
    Arrival,
    Method,
    Metadata,
    /// The values that a call's metadata and messages share.
    Call,
    /// The message with this index in its call.
    Message(u64),
}

/// Creates the generator for `stream` of the call at `index`.
pub(crate) fn new_call_rng(seed: u64, index: u64, stream: RandomStream) -> Rng {
    let stream = match stream {
        RandomStream::Arrival => 0,
        RandomStream::Method => 1,
        RandomStream::Metadata => 2,
        RandomStream::Call => u64::MAX,
        RandomStream::Message(position) => position.wrapping_add(3),
    };
    let mix = |value| Rng::with_seed(value).u64(..);
    Rng::with_seed(mix(mix(mix(seed) ^ index) ^ stream))
}
