use std::{borrow::Cow, fmt::Write};

use serde::{Deserialize, Deserializer, Serialize, Serializer, de::Error, ser::SerializeMap};

use super::histogram::Histogram;
use crate::{load::Nanos, text};

/// The percentiles that reports show, by their names in JSON.
pub(crate) const PERCENTILES: [(&str, f64); 7] = [
    ("p50", 0.5),
    ("p75", 0.75),
    ("p90", 0.9),
    ("p95", 0.95),
    ("p99", 0.99),
    ("p99.9", 0.999),
    ("p99.99", 0.9999),
];

/// Longer durations are clamped to this, about 13 days.
const MAX_RECORDED_NANOS: Nanos = 1 << 50;

/// The maximum sample count of a deserialized histogram, so that merging cannot overflow.
const MAX_STORED_SAMPLES: u64 = 1 << 44;

/// A histogram of durations with `DIGITS` significant digits, in bounded memory.
///
/// Its JSON has percentiles in milliseconds, which are `null` without samples, and the complete
/// `histogram` as `NANOSECONDS:COUNT` pairs, so that reports merge without loss.
#[derive(Clone, Debug, Default)]
pub struct Distribution<const DIGITS: u8 = 3>(Histogram<DIGITS>);

impl<const DIGITS: u8> Distribution<DIGITS> {
    /// Records one sample.
    pub fn record(&mut self, time: Nanos) {
        self.record_many(time, 1);
    }

    fn record_many(&mut self, time: Nanos, count: u64) {
        self.0.record(time.min(MAX_RECORDED_NANOS), count);
    }

    /// Adds the samples of `other`.
    pub fn add(&mut self, other: &Self) {
        other.0.iter_buckets().for_each(|bucket| self.0.record(bucket.lowest, bucket.count));
    }

    /// Returns these samples without those of `other`, all of which must be among them.
    pub(crate) fn subtract(&self, other: &Self) -> Self {
        let mut other_counts = other.iter_counts().peekable();
        let mut difference = Self::default();
        for (time, count) in self.iter_counts() {
            let removed = other_counts.next_if(|(other_time, _)| *other_time <= time);
            difference.record_many(time, count.saturating_sub(removed.map_or(0, |pair| pair.1)));
        }
        difference
    }

    /// Iterates over the distinct durations in ascending order, each with its count.
    pub(crate) fn iter_counts(&self) -> impl Iterator<Item = (Nanos, u64)> {
        self.0.iter_buckets().map(|bucket| (bucket.highest, bucket.count))
    }

    /// The number of samples.
    pub fn count(&self) -> u64 {
        self.0.count()
    }

    /// Whether there are no samples.
    pub fn is_empty(&self) -> bool {
        self.count() == 0
    }

    /// The value at `quantile` in milliseconds, or `None` without samples.
    pub fn millis(&self, quantile: f64) -> Option<f64> {
        Some(self.0.find_quantile(quantile)? as f64 / 1e6)
    }
}

impl<const DIGITS: u8> Serialize for Distribution<DIGITS> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let mut map = serializer.serialize_map(None)?;
        map.serialize_entry("count", &self.count())?;
        map.serialize_entry("mean", &self.0.compute_mean().map(|mean| mean.round() / 1e6))?;
        for (name, quantile) in [("min", 0.0)].iter().chain(&PERCENTILES).chain(&[("max", 1.0)]) {
            map.serialize_entry(name, &self.millis(*quantile))?;
        }
        let mut pairs = String::new();
        for (time, count) in self.iter_counts() {
            let _ = write!(pairs, "{time}:{count} ");
        }
        map.serialize_entry("histogram", pairs.trim_end())?;
        map.end()
    }
}

impl<'de, const DIGITS: u8> Deserialize<'de> for Distribution<DIGITS> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        #[derive(Deserialize)]
        struct Stored<'a> {
            histogram: Cow<'a, str>,
        }
        let mut distribution = Self::default();
        for pair in Stored::deserialize(deserializer)?.histogram.split_whitespace() {
            let remaining_samples = MAX_STORED_SAMPLES - distribution.count();
            let parsed = pair.split_once(':').and_then(|(time, count)| {
                Some((
                    time.parse().ok()?,
                    count.parse().ok().filter(|count| (1..=remaining_samples).contains(count))?,
                ))
            });
            let (time, count) = parsed.ok_or_else(|| {
                D::Error::custom(format!(
                    "histogram has an invalid NANOSECONDS:COUNT pair {:?}",
                    text::truncate_text(pair, 60)
                ))
            })?;
            distribution.record_many(time, count);
        }
        Ok(distribution)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn percentiles_cover_all_samples_and_round_trip() {
        let mut times = Distribution::<3>::default();
        times.record_many(1_000_000, 19_990_000);
        times.record_many(2_000_000_000, 10_000);
        let json = serde_json::to_value(&times).unwrap();
        assert!((json["p99.9"].as_f64().unwrap() - 1.0).abs() < 0.001);
        assert!((json["p99.99"].as_f64().unwrap() - 2000.0).abs() < 2.0);
        let read: Distribution = serde_json::from_value(json.clone()).unwrap();
        assert_eq!(serde_json::to_value(read).unwrap(), json);
    }
}
