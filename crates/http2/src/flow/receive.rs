//! A window that limits what the peer sends.

#[derive(Debug)]
pub(crate) struct ReceiveWindow {
    /// What the peer may still send. It is negative while a peer that has not yet read our SETTINGS
    /// exceeds a window that is smaller than the default.
    available_bytes: i64,
    /// Received, and not yet released by the owner.
    held_bytes: u32,
    /// Released, and not yet announced in a WINDOW_UPDATE.
    released_bytes: u32,
}

impl ReceiveWindow {
    pub(crate) fn new(window_bytes: u32) -> Self {
        Self { available_bytes: window_bytes.into(), held_bytes: 0, released_bytes: 0 }
    }

    /// Whether the peer may send `byte_count` bytes, if it may exceed the window by `excess_bytes`.
    pub(crate) fn allows(&self, byte_count: u32, excess_bytes: u32) -> bool {
        byte_count == 0 || i64::from(byte_count) <= self.available_bytes + i64::from(excess_bytes)
    }

    pub(crate) fn consume(&mut self, byte_count: u32) {
        self.available_bytes -= i64::from(byte_count);
        self.held_bytes += byte_count;
    }

    /// Releases at most what is held, and returns the increment of a WINDOW_UPDATE that is due.
    ///
    /// One is due when it would at least double the window. That keeps updates rare, and never
    /// leaves the peer blocked while released bytes are unannounced.
    pub(crate) fn release(&mut self, byte_count: u32) -> Option<u32> {
        let byte_count = byte_count.min(self.held_bytes);
        self.held_bytes -= byte_count;
        self.released_bytes += byte_count;
        if self.released_bytes == 0 || i64::from(self.released_bytes) < self.available_bytes {
            return None;
        }
        self.available_bytes += i64::from(self.released_bytes);
        Some(std::mem::take(&mut self.released_bytes))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn window_is_conserved_and_never_starves_the_peer() {
        let mut random = fastrand::Rng::with_seed(1);
        for window_bytes in [1, 2, 1000, u32::MAX >> 1] {
            let mut window = ReceiveWindow::new(window_bytes);
            let mut peer_window_bytes = window_bytes;
            for _ in 0..10_000 {
                let sent_bytes = random.u32(..=peer_window_bytes);
                assert!(window.allows(sent_bytes, 0) && !window.allows(peer_window_bytes + 1, 0));
                window.consume(sent_bytes);
                peer_window_bytes -= sent_bytes;
                // The owner may release more than it has received.
                peer_window_bytes += window.release(random.u32(..=window_bytes)).unwrap_or(0);
                let total_bytes = peer_window_bytes + window.held_bytes + window.released_bytes;
                assert_eq!(total_bytes, window_bytes);
                assert!(peer_window_bytes > 0 || window.held_bytes == window_bytes);
            }
        }
    }
}
