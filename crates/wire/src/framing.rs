//! gRPC's length-prefixed message framing.

/// The size of the prefix before each message: a compression flag and a length.
pub const PREFIX_BYTES: usize = 5;

/// A slice retains its entire buffer, and tonic's buffers are at least 8 KiB. A slice
/// smaller than this is copied before it is stored.
pub const COPY_BELOW_BYTES: usize = 4096;

/// Whether a server takes `content_type` for native gRPC, as opposed to gRPC-Web or plain HTTP.
#[inline]
pub fn is_native_grpc(content_type: &[u8]) -> bool {
    content_type.strip_prefix(b"application/grpc").is_some_and(|subtype| !subtype.starts_with(b"-"))
}

/// Encodes the prefix of a message of `length` bytes.
pub fn encode_prefix(length: u32, is_compressed: bool) -> [u8; PREFIX_BYTES] {
    let [a, b, c, d] = length.to_be_bytes();
    [is_compressed.into(), a, b, c, d]
}

/// Returns the prefix followed by a copy of `message`. Panics if `message` is 4 GiB or larger.
pub fn frame_message(message: &[u8], is_compressed: bool) -> Vec<u8> {
    let length = message.len().try_into().expect("a message is under 4 GiB");
    [&encode_prefix(length, is_compressed), message].concat()
}

/// Finds the message boundaries in a body without copying or decoding it, regardless of how it is
/// split into chunks.
#[derive(Clone, Debug, Default)]
pub struct Scanner {
    prefix: [u8; PREFIX_BYTES],
    prefix_length: u8,
    remaining_payload_bytes: u32,
}

impl Scanner {
    /// Consumes `chunk` up to the end of the next prefix and returns the length that it declares,
    /// or consumes all of `chunk` and returns `None`.
    pub fn next_length(&mut self, chunk: &mut &[u8]) -> Option<u32> {
        let skipped_bytes = chunk.len().min(self.remaining_payload_bytes as usize);
        self.remaining_payload_bytes -= skipped_bytes as u32;
        let prefix_length = usize::from(self.prefix_length);
        // Fast path for a prefix within one chunk, which matters for a stream of small messages.
        if let (0, Some((&[_, length @ ..], rest))) =
            (prefix_length, chunk[skipped_bytes..].split_first_chunk::<PREFIX_BYTES>())
        {
            *chunk = rest;
            self.remaining_payload_bytes = u32::from_be_bytes(length);
            return Some(self.remaining_payload_bytes);
        }
        let copied_bytes = (chunk.len() - skipped_bytes).min(PREFIX_BYTES - prefix_length);
        self.prefix[prefix_length..prefix_length + copied_bytes]
            .copy_from_slice(&chunk[skipped_bytes..skipped_bytes + copied_bytes]);
        *chunk = &chunk[skipped_bytes + copied_bytes..];
        self.prefix_length += copied_bytes as u8;
        if usize::from(self.prefix_length) < PREFIX_BYTES {
            return None;
        }
        let [_, length @ ..] = self.prefix;
        self.prefix_length = 0;
        self.remaining_payload_bytes = u32::from_be_bytes(length);
        Some(self.remaining_payload_bytes)
    }

    /// Whether every message that has started is complete.
    pub fn is_between_messages(&self) -> bool {
        self.prefix_length == 0 && self.remaining_payload_bytes == 0
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn scanner_is_independent_of_chunk_boundaries() {
        let body = [&[0, 0, 0, 0, 3, 9, 9, 9][..], &[0; 5], &[1, 0, 0, 1, 0], &[7; 256]].concat();
        assert_eq!(body[8..], [frame_message(&[], false), frame_message(&[7; 256], true)].concat());
        for size in 1..=body.len() {
            let mut scanner = Scanner::default();
            let mut lengths = Vec::new();
            for mut chunk in body.chunks(size) {
                lengths.extend(std::iter::from_fn(|| scanner.next_length(&mut chunk)));
            }
            assert_eq!(lengths, [3, 0, 256], "chunks of {size}");
            assert!(scanner.is_between_messages());
        }
    }

    #[test]
    fn truncated_message_is_not_a_boundary() {
        for mut chunk in [&[0, 0][..], &[0, 0, 0, 0, 2, 9]] {
            let mut scanner = Scanner::default();
            while scanner.next_length(&mut chunk).is_some() {}
            assert!(!scanner.is_between_messages());
        }
    }
}
