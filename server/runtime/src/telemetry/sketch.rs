//! A sketch of durations, whose quantiles are within 3.2% of the exact ones.
//!
//! The exported histograms cannot give that: one of their buckets spans up to a factor of 2.5.

use std::iter;

/// A bucket's index is the exponent and the first four mantissa bits of an `f64`, which gives 16
/// buckets for each power of two.
const INDEX_SHIFT: u32 = f64::MANTISSA_DIGITS - 1 - 4;

/// It stores only the buckets from its lowest to its highest sample: 64 bytes for each power of two,
/// and 3.5 KiB from a nanosecond to a year.
#[derive(Clone, Default)]
pub(super) struct DurationSketch {
    zero_count: u32,
    first_index: usize,
    counts: Vec<u32>,
}

impl DurationSketch {
    pub(super) fn record(&mut self, seconds: f64) {
        match (seconds.to_bits() >> INDEX_SHIFT) as usize {
            0 => self.zero_count += 1,
            index => self.add_to_bucket(index, 1),
        }
    }

    pub(super) fn add(&mut self, other: &Self) {
        self.zero_count += other.zero_count;
        let buckets = (other.first_index..).zip(&other.counts).filter(|(_, count)| **count > 0);
        buckets.for_each(|(index, count)| self.add_to_bucket(index, *count));
    }

    /// Retains the allocation.
    pub(super) fn clear(&mut self) {
        self.zero_count = 0;
        self.counts.fill(0);
    }

    fn add_to_bucket(&mut self, index: usize, count: u32) {
        match self.counts.get_mut(index.wrapping_sub(self.first_index)) {
            Some(own) => *own += count,
            None => self.insert_bucket(index, count),
        }
    }

    #[cold]
    fn insert_bucket(&mut self, index: usize, count: u32) {
        if self.counts.is_empty() {
            self.first_index = index;
        }
        self.counts.splice(..0, iter::repeat_n(0, self.first_index.saturating_sub(index)));
        self.first_index = self.first_index.min(index);
        let offset = index - self.first_index;
        self.counts.resize(self.counts.len().max(offset + 1), 0);
        self.counts[offset] = count;
    }

    /// Returns the midpoint of the bucket that contains `quantile`, or zero without samples.
    pub(super) fn find_quantile(&self, quantile: f64) -> f64 {
        let counts = iter::once(self.zero_count).chain(self.counts.iter().copied()).map(u64::from);
        let rank = (quantile * counts.clone().sum::<u64>() as f64).ceil() as u64;
        let mut cumulative_count = 0;
        let lower_buckets = counts.take_while(|count| {
            cumulative_count += count;
            cumulative_count < rank
        });
        lower_buckets.count().checked_sub(1).map_or(0.0, |offset| {
            f64::from_bits((2 * (self.first_index + offset) as u64 + 1) << (INDEX_SHIFT - 1))
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn quantiles_of_merged_sketches_are_within_stated_error() {
        let mut random = fastrand::Rng::with_seed(1);
        let mut samples = vec![0.0; 100];
        samples.extend((0..900).map(|_| 1e-9 * 10f64.powf(random.f64() * 14.0)));
        let mut merged = DurationSketch::default();
        let mut sketch = DurationSketch::default();
        assert_eq!(merged.find_quantile(0.5), 0.0);
        for chunk in samples.chunks(64) {
            chunk.iter().for_each(|seconds| sketch.record(*seconds));
            merged.add(&sketch);
            sketch.clear();
        }
        samples.sort_by(f64::total_cmp);
        for (index, expected) in samples.iter().enumerate() {
            let actual = merged.find_quantile((index as f64 + 0.5) / 1000.0);
            assert!((actual - expected).abs() <= 0.032 * expected, "{actual} for {expected}");
        }
    }
}
