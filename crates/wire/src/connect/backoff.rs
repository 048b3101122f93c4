use std::time::Duration;

const MULTIPLIER: f64 = 1.6;
const JITTER: f64 = 0.2;

/// Exponential backoff with jitter, as gRPC specifies it for connection attempts.
#[derive(Clone, Debug)]
pub struct Backoff {
    initial: Duration,
    max: Duration,
    next: Duration,
}

impl Backoff {
    /// Delays grow from `initial` to `max`, each with ±20% jitter.
    pub fn new(initial: Duration, max: Duration) -> Self {
        let initial = initial.min(max);
        Self { initial, max, next: initial }
    }

    /// Returns the delay after a failed attempt.
    pub fn next_delay(&mut self, random: &mut fastrand::Rng) -> Duration {
        let delay = self.next;
        self.next = scale_duration(delay, MULTIPLIER).min(self.max);
        scale_duration(delay, 1.0 + JITTER * (2.0 * random.f64() - 1.0))
    }

    /// Restarts from the initial delay. Call it once a connection is known to be healthy.
    pub fn reset(&mut self) {
        self.next = self.initial;
    }
}

fn scale_duration(delay: Duration, factor: f64) -> Duration {
    Duration::try_from_secs_f64(delay.as_secs_f64() * factor).unwrap_or(Duration::MAX)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn delay_grows_to_maximum_and_resets() {
        let mut random = fastrand::Rng::with_seed(1);
        let mut backoff = Backoff::new(Duration::from_secs(1), Duration::from_secs(3));
        for _ in 0..100 {
            for expected in [1.0, 1.6, 2.56, 3.0, 3.0] {
                let ratio = backoff.next_delay(&mut random).as_secs_f64() / expected;
                assert!((0.8..=1.2).contains(&ratio), "{ratio}");
            }
            backoff.reset();
        }
    }
}
