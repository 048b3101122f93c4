//! An HDR histogram that stores only the ranges in which it has samples.
//!
//! A dense one takes 8 KiB for each power of two up to its highest value, however few samples it
//! has, and a run has several histograms for each method of each thread.

/// Buckets are allocated in pages of this many.
const PAGE_BUCKETS: usize = 16;

type Page = [u64; PAGE_BUCKETS];

/// Counts integers with `DIGITS` significant decimal digits, in HdrHistogram's buckets.
#[derive(Clone, Debug, Default)]
pub(super) struct Histogram<const DIGITS: u8> {
    /// For each page of buckets, its position in `pages` counting from 1, or 0 if it is empty.
    page_numbers: Vec<u16>,
    pages: Vec<Page>,
    count: u64,
}

/// The `count` samples from `lowest` to `highest`, inclusive.
pub(super) struct Bucket {
    pub(super) lowest: u64,
    pub(super) highest: u64,
    pub(super) count: u64,
}

impl<const DIGITS: u8> Histogram<DIGITS> {
    /// Each power of two is divided into 2^`PRECISION_BITS` buckets.
    const PRECISION_BITS: u32 = {
        assert!(DIGITS <= 3, "the page numbers of more than 3 digits would overflow u16");
        10u32.pow(DIGITS as u32).next_power_of_two().ilog2()
    };

    pub(super) fn count(&self) -> u64 {
        self.count
    }

    pub(super) fn record(&mut self, value: u64, count: u64) {
        let shift = (value | 1).ilog2().saturating_sub(Self::PRECISION_BITS);
        let index = ((u64::from(shift) << Self::PRECISION_BITS) + (value >> shift)) as usize;
        let page_index = index / PAGE_BUCKETS;
        let page_number = match self.page_numbers.get(page_index) {
            Some(&page_number @ 1..) => page_number,
            _ => self.allocate_page(page_index),
        };
        let bucket = &mut self.pages[usize::from(page_number) - 1][index % PAGE_BUCKETS];
        *bucket = bucket.saturating_add(count);
        self.count = self.count.saturating_add(count);
    }

    #[cold]
    fn allocate_page(&mut self, page_index: usize) -> u16 {
        self.page_numbers.resize(self.page_numbers.len().max(page_index + 1), 0);
        self.pages.push(Page::default());
        self.page_numbers[page_index] = self.pages.len() as u16;
        self.page_numbers[page_index]
    }

    /// Iterates over the non-empty buckets in ascending order.
    pub(super) fn iter_buckets(&self) -> impl Iterator<Item = Bucket> {
        let pages = self.page_numbers.iter().enumerate().filter(|(_, number)| **number > 0);
        let counts = pages.flat_map(|(page_index, number)| {
            ((page_index * PAGE_BUCKETS) as u64..).zip(self.pages[usize::from(*number) - 1])
        });
        counts.filter(|(_, count)| *count > 0).map(|(index, count)| {
            let shift = (index >> Self::PRECISION_BITS).saturating_sub(1);
            let lowest = (index - (shift << Self::PRECISION_BITS)) << shift;
            Bucket { lowest, highest: lowest + ((1 << shift) - 1), count }
        })
    }

    /// Returns the highest value of the bucket that contains `quantile`, but for quantile 0 the
    /// lowest.
    pub(super) fn find_quantile(&self, quantile: f64) -> Option<u64> {
        let rank = ((quantile * self.count as f64).ceil() as u64).min(self.count);
        let mut cumulative_count = 0u64;
        let bucket = self.iter_buckets().find(|bucket| {
            cumulative_count = cumulative_count.saturating_add(bucket.count);
            cumulative_count >= rank
        })?;
        Some(if quantile == 0.0 { bucket.lowest } else { bucket.highest })
    }

    pub(super) fn compute_mean(&self) -> Option<f64> {
        let sums = self.iter_buckets().map(|Bucket { lowest, highest, count }| {
            (lowest + (highest - lowest).div_ceil(2)) as f64 * count as f64
        });
        (self.count > 0).then(|| sums.sum::<f64>() / self.count as f64)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn compare_with_hdrhistogram<const DIGITS: u8>() {
        let mut random = fastrand::Rng::with_seed(1);
        let mut histogram = Histogram::<DIGITS>::default();
        let mut expected = hdrhistogram::Histogram::<u64>::new(DIGITS).unwrap();
        for _ in 0..5000 {
            let value = random.u64(..1 << 50) >> random.u32(..=50);
            let count = random.u64(1..100);
            histogram.record(value, count);
            expected.record_n(value, count).unwrap();
        }
        let buckets = histogram.iter_buckets().map(|bucket| (bucket.highest, bucket.count));
        let expected_buckets = expected
            .iter_recorded()
            .map(|bucket| (bucket.value_iterated_to(), bucket.count_at_value()));
        assert_eq!(Vec::from_iter(buckets), Vec::from_iter(expected_buckets));
        for quantile in (0..=200).map(|step| f64::from(step) / 200.0) {
            let value = expected.value_at_quantile(quantile);
            assert_eq!(histogram.find_quantile(quantile), Some(value), "{quantile}");
        }
        assert!((histogram.compute_mean().unwrap() / expected.mean() - 1.0).abs() < 1e-9);
    }

    #[test]
    fn buckets_and_quantiles_match_hdrhistogram() {
        compare_with_hdrhistogram::<1>();
        compare_with_hdrhistogram::<3>();
    }

    #[test]
    fn memory_covers_only_ranges_with_samples() {
        let mut histogram = Histogram::<3>::default();
        (1_000_000..1_200_000).chain([20_000_000_000]).for_each(|value| histogram.record(value, 1));
        let bytes = size_of_val(&histogram.pages[..]) + size_of_val(&histogram.page_numbers[..]);
        assert!(bytes < 8 << 10, "{bytes}");
    }
}
