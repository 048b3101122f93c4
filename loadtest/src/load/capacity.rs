/// The search stops once the passing and the failing rate differ by at most this fraction.
const PRECISION: f64 = 0.05;

/// Finds the highest passing rate: doubles or halves it until the result changes, then bisects.
#[derive(Debug)]
pub(crate) struct CapacitySearch {
    initial_rate: f64,
    max_rate: f64,
    highest_pass: Option<f64>,
    lowest_failure: Option<f64>,
}

impl CapacitySearch {
    pub(crate) fn new(initial_rate: f64, max_rate: f64) -> Self {
        Self {
            initial_rate: initial_rate.min(max_rate),
            max_rate,
            highest_pass: None,
            lowest_failure: None,
        }
    }

    /// The rate to try next, or `None` when the search is over.
    pub(crate) fn next_rate(&self) -> Option<f64> {
        match (self.highest_pass, self.lowest_failure) {
            (None, None) => Some(self.initial_rate),
            (Some(pass), None) => (pass < self.max_rate).then(|| self.max_rate.min(pass * 2.0)),
            (None, Some(failure)) => (failure >= 2.0).then(|| (failure / 2.0).floor()),
            (Some(pass), Some(failure)) => {
                let midpoint = ((pass + failure) / 2.0).floor();
                (failure - pass > pass * PRECISION && midpoint > pass).then_some(midpoint)
            }
        }
    }

    /// Records the result for the `rate` that [`next_rate`](Self::next_rate) returned.
    pub(crate) fn record(&mut self, rate: f64, has_passed: bool) {
        *(if has_passed { &mut self.highest_pass } else { &mut self.lowest_failure }) = Some(rate);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn run_search(capacity: f64) -> (Option<f64>, usize) {
        let mut search = CapacitySearch::new(100.0, 1e6);
        let mut probe_count = 0;
        while let Some(rate) = search.next_rate() {
            search.record(rate, rate <= capacity);
            probe_count += 1;
        }
        (search.highest_pass, probe_count)
    }

    #[test]
    fn search_converges_within_five_percent() {
        for capacity in [1.0, 7.0, 99.0, 100.0, 4321.0, 777_777.0] {
            let (found, probe_count) = run_search(capacity);
            assert!((capacity / 1.05..=capacity).contains(&found.unwrap()), "{capacity}");
            assert!(probe_count <= 20, "{probe_count}");
        }
    }

    #[test]
    fn search_terminates_when_all_rates_pass_or_fail() {
        assert_eq!(run_search(f64::MAX).0, Some(1e6));
        assert_eq!(run_search(0.0).0, None);
    }
}
