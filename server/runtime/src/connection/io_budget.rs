//! How much one iteration may read and write before the thread's other connections run.

pub(super) const READ_BYTES: usize = 64 * 1024;

const WRITE_BYTES: usize = 1024 * 1024;

/// A peer that does not read may send this many bytes other than request bodies. Each refusal adds
/// to the output, so beyond this limit the connection is not read either.
const MAX_READ_BYTES_WHILE_BLOCKED: usize = 256 * 1024;

#[derive(Default)]
pub(super) struct IoBudget {
    /// While the socket takes no more output: the bytes read since, other than request bodies.
    blocked_read_bytes: Option<usize>,
}

impl IoBudget {
    /// False if nothing may be read until the peer reads.
    pub(super) fn allows_read(&self) -> bool {
        self.blocked_read_bytes.unwrap_or(0) < MAX_READ_BYTES_WHILE_BLOCKED
    }

    pub(super) fn max_write_bytes(&self) -> usize {
        if self.is_write_blocked() { 0 } else { WRITE_BYTES }
    }

    /// `overhead_bytes` is what the iteration read other than request bodies.
    pub(super) fn record_write(&mut self, is_flushed: bool, overhead_bytes: usize) {
        self.blocked_read_bytes =
            (!is_flushed).then(|| self.blocked_read_bytes.unwrap_or(0) + overhead_bytes);
    }

    /// Whether the previous iteration left output that the socket did not take.
    pub(super) fn is_write_blocked(&self) -> bool {
        self.blocked_read_bytes.is_some()
    }
}
