//! Power-of-two-choices load balancing: selects the less loaded of two random endpoints.
//!
//! Selecting the least loaded of all would send every client to the same endpoint simultaneously.

/// How suitable an endpoint is for one attempt.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct EndpointScore {
    /// An earlier attempt of the call used this endpoint.
    pub(super) was_tried: bool,
    /// The endpoint recently refused a call or returned `UNAVAILABLE`.
    pub(super) is_busy: bool,
    pub(super) load: usize,
}

impl EndpointScore {
    /// `load` is compared only among the endpoints with the lowest penalties.
    fn penalties(self) -> (bool, bool) {
        (self.was_tried, self.is_busy)
    }
}

/// Returns an index below `count`. `compute_score` is `None` for an endpoint that cannot accept a
/// call.
pub(super) fn select_endpoint(
    count: usize,
    compute_score: impl Fn(usize) -> Option<EndpointScore>,
    random: &mut fastrand::Rng,
) -> Option<usize> {
    let to_candidate = |index| Some((index, compute_score(index)?));
    let has_no_penalty = |(_, score): &(usize, EndpointScore)| score.penalties() == (false, false);
    // Usually neither sample has a penalty, and the other endpoints need no score.
    let sampled =
        sample_two(count, random)?.map(|index| to_candidate(index).filter(has_no_penalty));
    let pair = match sampled {
        [Some(first), Some(second)] => [first, second],
        _ => {
            let mut candidates: Vec<_> = (0..count).filter_map(to_candidate).collect();
            let min_penalties = candidates.iter().map(|(_, score)| score.penalties()).min()?;
            candidates.retain(|(_, score)| score.penalties() == min_penalties);
            sample_two(candidates.len(), random)?.map(|index| candidates[index])
        }
    };
    pair.into_iter().min_by_key(|(_, score)| score.load).map(|(index, _)| index)
}

/// Returns two indexes below `count`, which are distinct if `count` is at least 2.
fn sample_two(count: usize, random: &mut fastrand::Rng) -> Option<[usize; 2]> {
    match count {
        0 => None,
        1 => Some([0, 0]),
        _ => {
            let first = random.usize(..count);
            Some([first, (first + random.usize(1..count)) % count])
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const IDLE: Option<EndpointScore> =
        Some(EndpointScore { was_tried: false, is_busy: false, load: 0 });
    const LOADED: Option<EndpointScore> =
        Some(EndpointScore { was_tried: false, is_busy: false, load: 9 });
    const BUSY: Option<EndpointScore> =
        Some(EndpointScore { was_tried: false, is_busy: true, load: 0 });
    const TRIED: Option<EndpointScore> =
        Some(EndpointScore { was_tried: true, is_busy: false, load: 0 });

    /// Returns the fraction of selections that each endpoint receives, in tenths.
    fn measure_distribution<const N: usize>(endpoints: [Option<EndpointScore>; N]) -> [u32; N] {
        let mut random = fastrand::Rng::with_seed(1);
        let mut counts = [0_u32; N];
        for _ in 0..10_000 {
            counts[select_endpoint(N, |index| endpoints[index], &mut random).unwrap()] += 1;
        }
        counts.map(|count| (count + 500) / 1000)
    }

    #[test]
    fn calls_spread_evenly_over_least_loaded_endpoints() {
        assert_eq!(measure_distribution([IDLE, LOADED, IDLE]), [5, 0, 5]);
        assert_eq!(measure_distribution([None, None, IDLE, IDLE]), [0, 0, 5, 5]);
    }

    #[test]
    fn penalized_endpoints_are_selected_last() {
        assert_eq!(measure_distribution([BUSY, TRIED, LOADED]), [0, 0, 10]);
        assert_eq!(measure_distribution([BUSY, TRIED, BUSY]), [5, 0, 5]);
        assert_eq!(measure_distribution([None, TRIED]), [0, 10]);
        assert_eq!(select_endpoint(3, |_| None, &mut fastrand::Rng::new()), None);
    }
}
