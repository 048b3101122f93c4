//! Groups a timeline's intervals into the bins that charts plot.
//!
//! At a low rate most intervals have no call and the others have one, which would be drawn as
//! spikes. So a bin grows until it has enough calls. It starts at a call and ends just before one,
//! which makes an even rate level.

use std::ops::Range;

use crate::report::{Interval, Timeline};

/// A bin is complete with this many calls, or with `MIN_SHORT_RUN_CALLS` once it covers
/// 1/`SHORT_RUN_BINS` of the run.
const MIN_CALLS: u64 = 20;
const MIN_SHORT_RUN_CALLS: u64 = 4;
const SHORT_RUN_BINS: usize = 10;

/// The time between two calls is a pause, and gets a bin of its own, if it is over this many times
/// each of the `PAUSE_NEIGHBOURS` such times on either side.
const PAUSE_FACTOR: usize = 5;
const PAUSE_NEIGHBOURS: usize = 4;

pub(super) struct Bin {
    pub(super) seconds: Range<f64>,
    pub(super) totals: Interval,
}

/// The bins cover the timeline without gaps. Those after `load_s` have only responses.
pub(super) fn build_bins(timeline: &Timeline, load_s: f64) -> Vec<Bin> {
    let intervals = &timeline.intervals;
    let width_s = timeline.interval_ms as f64 / 1e3;
    let starts = find_bin_starts(intervals, (load_s / width_s).round() as usize);
    let ends = starts.iter().copied().skip(1).chain([intervals.len()]);
    let build_bin = |(&start, end): (&usize, usize)| {
        let mut totals = Interval::default();
        intervals[start..end].iter().for_each(|interval| totals.add(interval));
        Bin { seconds: start as f64 * width_s..end as f64 * width_s, totals }
    };
    starts.iter().zip(ends).filter(|(start, end)| **start < *end).map(build_bin).collect()
}

/// `load_count` is the number of intervals that the load covers at least half of.
fn find_bin_starts(intervals: &[Interval], load_count: usize) -> Vec<usize> {
    let load_count = load_count.max(1).min(intervals.len());
    let has_calls = |index: &usize| intervals[*index].calls.planned > 0;
    let mut bounds: Vec<_> = (0..load_count).filter(has_calls).collect();
    bounds.push(load_count);
    let spacings: Vec<_> = bounds.array_windows().map(|[index, next]| next - index).collect();
    let mut starts = vec![0];
    let mut call_count = 0u64;
    // The start of the previous bin, unless that is a pause.
    let mut previous_start = None;
    let mut start = 0;
    for (position, &[index, next]) in bounds.array_windows().enumerate() {
        call_count = call_count.saturating_add(intervals[index].calls.planned);
        let before = &spacings[position.saturating_sub(PAUSE_NEIGHBOURS)..position];
        let after = spacings[position + 1..].iter().take(PAUSE_NEIGHBOURS);
        let usual_spacing = before.iter().chain(after).copied().max();
        let pause_start = usual_spacing
            .filter(|usual| next - index > PAUSE_FACTOR * usual)
            .map(|usual| index + usual);
        let is_complete = call_count >= MIN_CALLS
            || call_count >= MIN_SHORT_RUN_CALLS && (next - start) * SHORT_RUN_BINS >= load_count;
        if is_complete || pause_start.is_some() || next == load_count {
            // A remainder of a few calls joins the previous bin.
            if call_count < MIN_SHORT_RUN_CALLS && previous_start.is_some() {
                starts.pop();
            }
            starts.extend(pause_start.into_iter().chain([next]));
            previous_start = pause_start.is_none().then_some(start);
            start = next;
            call_count = 0;
        }
    }
    let last_width = load_count - previous_start.unwrap_or(0);
    starts.extend((load_count..intervals.len()).step_by(last_width.max(1)));
    starts
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Returns each bin's start and rate, for constant stages of a rate and a duration in seconds.
    fn list_rates(stages: &[(f64, f64)]) -> Vec<(f64, f64)> {
        let mut timeline = Timeline::default();
        let mut load_s = 0.0;
        for (rate, seconds) in stages {
            for index in 0..(rate * seconds) as u32 {
                let due_at = (load_s + f64::from(index) / rate) * 1e9;
                timeline.get_interval_at(due_at.round() as u64).calls.record(true);
            }
            load_s += seconds;
        }
        timeline.extend_to((load_s * 1e9) as u64);
        let compute_rate = |Bin { seconds, totals }| {
            (seconds.start, totals.calls.planned as f64 / (seconds.end - seconds.start))
        };
        build_bins(&timeline, load_s).into_iter().map(compute_rate).collect()
    }

    #[test]
    fn constant_rate_is_level() {
        for expected in [0.1, 0.5, 1.0, 2.0, 3.0, 7.0, 15.0, 33.0, 105.0, 5000.0] {
            let rates = list_rates(&[(expected, 10.0)]);
            assert!(!rates.is_empty());
            for (_, rate) in &rates {
                assert!((rate / expected - 1.0).abs() < 0.1, "{expected}: {rates:?}");
            }
        }
    }

    #[test]
    fn each_stage_keeps_its_own_rate() {
        let rates = list_rates(&[(1000.0, 2.0), (0.0, 3.0), (1000.0, 2.0), (2.0, 20.0)]);
        for (start, rate) in &rates {
            let expected = match start {
                1.95..4.95 => 0.0,
                6.95.. => 2.0,
                _ => 1000.0,
            };
            assert!((rate - expected).abs() <= 0.01 * expected, "{rates:?}");
        }
        assert_eq!(rates.iter().filter(|(_, rate)| *rate > 999.0).count(), 40);
    }
}
