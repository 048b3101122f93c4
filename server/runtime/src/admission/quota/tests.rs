use super::QuotaSet;
use super::*;
use crate::types::Caller;

const MILLISECOND: Duration = Duration::from_millis(1);

struct Fixture {
    quotas: QuotaSet,
    now: Instant,
}

impl Fixture {
    fn new(rules: &[&str]) -> Self {
        let now = Instant::now();
        let mut fixture = Self { quotas: QuotaSet::new(now), now };
        fixture.set_quotas(rules);
        fixture
    }

    fn set_quotas(&mut self, rules: &[&str]) {
        self.quotas.set_quotas(&rules.iter().map(|rule| rule.parse().unwrap()).collect::<Vec<_>>());
    }

    fn try_call(&mut self, path: &str, caller: &str) -> Result<(), Duration> {
        match self.quotas.record_calls(path, &Caller::new(caller), 1, self.now) {
            (0, delay) => Err(delay.unwrap()),
            _ => Ok(()),
        }
    }

    fn count_admitted(&mut self, path: &str, caller: &str) -> usize {
        (0..1000).take_while(|_| self.try_call(path, caller).is_ok()).count()
    }
}

#[test]
fn quota_allows_burst_then_returns_retry_delay() {
    for (rule, burst, delay_millis) in [
        ("rate=10/s", 10, 100),
        ("rate=10/s,burst=3", 3, 100),
        ("rate=10/s,kind=leaky-bucket", 1, 100),
        ("rate=10/s,kind=fixed-window", 10, 1000),
        ("rate=10/s,kind=sliding-window", 10, 1000),
    ] {
        let mut fixture = Fixture::new(&[rule]);
        assert_eq!(fixture.count_admitted("/a.B/C", "ann"), burst, "{rule}");
        assert_eq!(fixture.try_call("/a.B/C", "ann"), Err(delay_millis * MILLISECOND), "{rule}");
        assert_eq!(fixture.count_admitted("/a.B/C", "bob"), burst, "{rule}");
    }
}

#[test]
fn quota_delay_is_exact_and_rate_is_sustained() {
    for kind in ["token-bucket", "leaky-bucket", "fixed-window", "sliding-window"] {
        let mut fixture = Fixture::new(&[&format!("rate=200/s,kind={kind}")]);
        let mut random = fastrand::Rng::with_seed(7);
        let start = fixture.now;
        let mut admitted = Vec::new();
        while fixture.now < start + Duration::from_secs(120) {
            fixture.now += Duration::from_micros(random.u64(..2000));
            if let Err(delay) = fixture.try_call("/a.B/C", "ann") {
                fixture.now += delay - Duration::from_nanos(1);
                assert!(fixture.try_call("/a.B/C", "ann").is_err(), "{kind} passed early");
                fixture.now += Duration::from_nanos(1);
                assert_eq!(fixture.try_call("/a.B/C", "ann"), Ok(()), "{kind}");
            }
            admitted.push(fixture.now);
        }
        assert!((23_500..=24_250).contains(&admitted.len()), "{kind}: {}", admitted.len());
        if kind == "sliding-window" {
            assert!(admitted.windows(201).all(|run| run[200] - run[0] >= Duration::from_secs(1)));
        }
    }
}

#[test]
fn refused_call_does_not_count_against_other_quotas() {
    let mut fixture = Fixture::new(&["rate=5/h", "rate=2/s,method=a.B/C"]);
    assert_eq!(fixture.count_admitted("/a.B/C", "ann"), 2);
    assert!(fixture.try_call("/a.B/C", "ann").is_err());
    assert_eq!(fixture.count_admitted("/a.B/D", "ann"), 3);
    assert_eq!(fixture.try_call("/a.B/C", "ann"), Err(Duration::from_secs(720)));
}

#[test]
fn caller_quota_replaces_general_quota() {
    let mut fixture = Fixture::new(&["rate=2/s", "rate=50/s,caller=batch"]);
    assert_eq!(fixture.count_admitted("/a.B/C", "batch"), 50);
    assert_eq!(fixture.count_admitted("/a.B/C", "ann"), 2);
}

#[test]
fn reload_retains_usage_of_unchanged_quotas() {
    let mut fixture = Fixture::new(&["rate=2/h,method=a.B/C", "rate=2/h,method=a.B/D"]);
    assert_eq!(
        fixture.count_admitted("/a.B/C", "ann") + fixture.count_admitted("/a.B/D", "ann"),
        4
    );
    fixture.set_quotas(&["rate=3/h,method=a.B/D", "rate=2/h,method=a.B/C"]);
    assert_eq!(
        (fixture.count_admitted("/a.B/C", "ann"), fixture.count_admitted("/a.B/D", "ann")),
        (0, 3)
    );
}

#[test]
fn untracked_callers_share_usage_until_eviction() {
    let mut fixture = Fixture::new(&["rate=1/s"]);
    let admitted = (0..MAX_TRACKED_CALLERS + 100)
        .filter(|index| fixture.try_call("/a.B/C", &index.to_string()).is_ok());
    assert_eq!(admitted.count(), MAX_TRACKED_CALLERS + 1);
    fixture.now += 2 * EVICTION_INTERVAL;
    assert_eq!(fixture.try_call("/a.B/C", "ann"), Ok(()));
    assert_eq!(fixture.quotas.states[0].usage_by_caller.len(), 1);
}

#[test]
fn quota_tolerates_out_of_order_times() {
    for kind in ["token-bucket", "fixed-window", "sliding-window"] {
        let mut fixture = Fixture::new(&[&format!("rate=500/day,kind={kind}")]);
        fixture.now += 2 * MILLISECOND;
        fixture.try_call("/a.B/C", "ann").unwrap();
        fixture.now -= MILLISECOND;
        assert_eq!(fixture.count_admitted("/a.B/C", "ann"), 499, "{kind}");
    }
}
