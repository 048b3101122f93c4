//! Event rates over the last few seconds, in constant memory and without a timer.

/// Rates are averaged over this many complete seconds.
const WINDOW_SECONDS: u64 = 5;

/// The window and the current second.
const SLOT_COUNT: u64 = WINDOW_SECONDS + 1;

/// Per-second counts of `N` kinds of event. Seconds are counted from the server's start.
pub(crate) struct RecentCounts<const N: usize> {
    latest_second: u64,
    slots: [[u32; N]; SLOT_COUNT as usize],
}

impl<const N: usize> Default for RecentCounts<N> {
    fn default() -> Self {
        Self { latest_second: 0, slots: [[0; N]; _] }
    }
}

impl<const N: usize> RecentCounts<N> {
    pub(crate) fn add(&mut self, second: u64, counts: [u32; N]) {
        if second != self.latest_second {
            if second + SLOT_COUNT <= self.latest_second {
                return;
            }
            for skipped in (self.latest_second + 1..=second).take(SLOT_COUNT as usize) {
                self.slots[(skipped % SLOT_COUNT) as usize] = [0; N];
            }
            self.latest_second = self.latest_second.max(second);
        }
        for (own, count) in self.slots[(second % SLOT_COUNT) as usize].iter_mut().zip(counts) {
            *own = own.wrapping_add(count);
        }
    }

    /// Returns the events per second in the window that ends where `current_second` starts.
    pub(crate) fn compute_rates(&self, current_second: u64) -> [f64; N] {
        let end = current_second.max(self.latest_second);
        let start = end.saturating_sub(WINDOW_SECONDS);
        std::array::from_fn(|kind| {
            let seconds = start..end.min(self.latest_second + 1);
            let counts = seconds.map(|second| self.slots[(second % SLOT_COUNT) as usize][kind]);
            counts.map(u64::from).sum::<u64>() as f64 / (end - start).max(1) as f64
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn rates_cover_last_five_complete_seconds() {
        let mut counts = RecentCounts::<2>::default();
        counts.add(0, [10, 2]);
        assert_eq!([0, 1, 2].map(|second| counts.compute_rates(second)[0]), [0.0, 10.0, 5.0]);
        (1..=20).for_each(|second| counts.add(second, [10, 2]));
        counts.add(19, [5, 0]);
        counts.add(14, [1000, 0]);
        assert_eq!(counts.compute_rates(20), [11.0, 2.0]);
        assert_eq!([25, 26].map(|second| counts.compute_rates(second)[0]), [2.0, 0.0]);
        counts.add(100, [5, 0]);
        assert_eq!(counts.compute_rates(101), [1.0, 0.0]);
    }
}
