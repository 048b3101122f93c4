//! Limits the frames that a peer can provoke without reading them.
//!
//! Reading must not stop merely because output is pending: two endpoints that both send large
//! bodies would deadlock. So only automatic replies count, such as acknowledgements and resets.

/// Reading stops when between one and two times this many replies are unwritten.
const REPLIES_PER_BATCH: u32 = 1024;

#[derive(Debug, Default)]
pub(super) struct ControlBacklog {
    reply_count: u32,
    /// The output offsets at which the last two complete batches of replies end.
    previous_batch_end: u64,
    last_batch_end: u64,
}

impl ControlBacklog {
    pub(super) fn record_reply(&mut self, end_offset: u64) {
        self.reply_count += 1;
        if self.reply_count == REPLIES_PER_BATCH {
            self.reply_count = 0;
            self.previous_batch_end = std::mem::replace(&mut self.last_batch_end, end_offset);
        }
    }

    pub(super) fn is_full(&self, written_offset: u64) -> bool {
        written_offset < self.previous_batch_end
    }
}
