use tonic::{Code, Status};

use super::*;
use crate::config::HedgingPolicy;

fn build_failure(code: Code, progress: AttemptProgress) -> Failure {
    Failure::new(Status::new(code, ""), progress)
}

fn unavailable_failure() -> Failure {
    build_failure(Code::Unavailable, AttemptProgress::ServerError)
}

fn pushback_failure(pushback: Pushback) -> Failure {
    Failure { pushback: Some(pushback), ..unavailable_failure() }
}

fn retry_after_failure(millis: u64) -> Failure {
    pushback_failure(Pushback::After(Duration::from_millis(millis)))
}

fn retry_policy(max_attempts: u32) -> Policy {
    let max_backoff = Duration::from_millis(150);
    Policy::Retry(RetryPolicy { max_attempts, max_backoff, ..RetryPolicy::default() })
}

fn hedging_policy(max_attempts: u32) -> Policy {
    Policy::Hedge(HedgingPolicy { max_attempts, ..HedgingPolicy::after(Duration::from_millis(10)) })
}

/// Fails one attempt for each of `failures`. Returns each retry's delay in milliseconds and its
/// count of previous attempts.
fn simulate_retries(
    rules: &RetryRules,
    policy: Option<&Policy>,
    jitter: f64,
    failures: impl IntoIterator<Item = Failure>,
) -> Vec<(u128, u32)> {
    let now = Instant::now();
    let mut retry_state = RetryState::new(rules, policy, now);
    let steps = failures.into_iter().map_while(|failure| {
        assert!(retry_state.may_start());
        retry_state.record_start(now);
        retry_state.record_failure(&failure, now, jitter);
        Some((
            ((retry_state.next_due_at()? - now).as_micros() + 500) / 1000,
            retry_state.previous_attempt_count(),
        ))
    });
    steps.collect()
}

fn repeat_failure(failure: impl Fn() -> Failure) -> impl Iterator<Item = Failure> {
    std::iter::repeat_with(failure).take(100)
}

#[test]
fn backoff_is_capped_before_jitter() {
    let simulate_with_jitter = |jitter| {
        simulate_retries(
            &RetryRules::new(None, 5),
            Some(&retry_policy(5)),
            jitter,
            repeat_failure(unavailable_failure),
        )
    };
    assert_eq!(simulate_with_jitter(0.5), [(50, 1), (100, 2), (150, 3), (150, 4)]);
    assert_eq!(simulate_with_jitter(0.0), [(40, 1), (80, 2), (120, 3), (120, 4)]);
    assert_eq!(simulate_with_jitter(1.0), [(60, 1), (120, 2), (180, 3), (180, 4)]);
}

#[test]
fn attempt_limit_caps_policy() {
    for (limit, expected) in [(1, 0), (5, 4), (20, 8)] {
        let retries = simulate_retries(
            &RetryRules::new(None, limit),
            Some(&retry_policy(9)),
            0.5,
            repeat_failure(unavailable_failure),
        );
        assert_eq!(retries.len(), expected);
    }
}

#[test]
fn pushback_sets_delay_and_resets_backoff() {
    let failures = [
        unavailable_failure(),
        retry_after_failure(7),
        unavailable_failure(),
        pushback_failure(Pushback::Stop),
    ];
    let retries =
        simulate_retries(&RetryRules::new(None, 5), Some(&retry_policy(5)), 1.0, failures);
    assert_eq!(retries, [(60, 1), (7, 2), (60, 3)]);
}

#[test]
fn pushback_does_not_make_a_code_retryable() {
    let denied = Failure { status: Status::permission_denied(""), ..retry_after_failure(7) };
    assert_eq!(
        simulate_retries(&RetryRules::new(None, 5), Some(&retry_policy(5)), 0.5, [denied]),
        []
    );
}

#[test]
fn only_first_unprocessed_attempt_retries_transparently() {
    let rules = RetryRules::new(Some(Throttling { max_tokens: 3.0, token_ratio: 0.1 }), 5);
    let unprocessed_failures =
        repeat_failure(|| build_failure(Code::Unavailable, AttemptProgress::NotProcessed));
    assert_eq!(
        simulate_retries(&rules, Some(&retry_policy(2)), 0.5, unprocessed_failures),
        [(0, 0), (50, 1)]
    );
}

#[test]
fn default_policy_retries_only_unexecuted_attempts() {
    for (progress, expected) in [
        (AttemptProgress::NoServer, 4),
        (AttemptProgress::Refused, 4),
        (AttemptProgress::ConnectionLost, 0),
        (AttemptProgress::ServerError, 0),
    ] {
        let retries = simulate_retries(
            &RetryRules::new(None, 5),
            None,
            0.5,
            repeat_failure(|| build_failure(Code::Unavailable, progress)),
        );
        assert_eq!(retries.len(), expected, "{progress:?}");
        assert!(retries.iter().all(|(_, previous)| *previous == 0));
    }
}

#[test]
fn throttle_engages_at_half_tokens_and_recovers() {
    let rules = RetryRules::new(Some(Throttling { max_tokens: 6.0, token_ratio: 0.5009 }), 5);
    let count_retries = |failure| {
        simulate_retries(&rules, Some(&retry_policy(5)), 0.5, repeat_failure(failure)).len()
    };
    let invalid: fn() -> Failure =
        || build_failure(Code::InvalidArgument, AttemptProgress::ServerError);
    assert_eq!([count_retries(invalid), count_retries(unavailable_failure)], [0, 2]);
    // Two successes raise 3 tokens to 4, and the failure reduces them to exactly half of the
    // maximum.
    (0..2).for_each(|_| rules.throttle.record_success());
    assert_eq!(count_retries(unavailable_failure), 0);
    (0..3).for_each(|_| rules.throttle.record_success());
    assert_eq!(count_retries(unavailable_failure), 1);
}

#[test]
fn policy_is_throttled_only_if_configured() {
    let rules = RetryRules::new(None, 5);
    let refused = || build_failure(Code::Unavailable, AttemptProgress::Refused);
    let count_retries = |policy: Option<&Policy>| -> usize {
        (0..1000)
            .map(|_| simulate_retries(&rules, policy, 0.5, repeat_failure(refused)).len())
            .sum()
    };
    assert_eq!(count_retries(Some(&retry_policy(2))), 1000);
    assert_eq!(count_retries(None), 40);
}

#[test]
fn hedge_starts_after_delay_failure_or_pushback() {
    let rules = RetryRules::new(None, 5);
    let policy = hedging_policy(4);
    let start = Instant::now();
    let at_millis = |millis| start + Duration::from_millis(millis);
    let mut retry_state = RetryState::new(&rules, Some(&policy), start);
    retry_state.record_start(start);
    assert_eq!(retry_state.next_due_at(), Some(at_millis(10)));
    assert_eq!(
        retry_state.record_failure(&unavailable_failure(), at_millis(3), 0.5),
        RetryDecision::Retryable
    );
    assert_eq!(retry_state.next_due_at(), Some(at_millis(3)));
    retry_state.record_start(at_millis(3));
    retry_state.record_failure(&retry_after_failure(50), at_millis(4), 0.5);
    assert_eq!(retry_state.next_due_at(), Some(at_millis(54)));
    retry_state.record_start(at_millis(54));
    assert_eq!(retry_state.next_due_at(), Some(at_millis(64)));
    retry_state.record_start(at_millis(64));
    assert_eq!(retry_state.next_due_at(), None);
}

#[test]
fn only_executed_fatal_hedge_is_final() {
    let rules = RetryRules::new(None, 5);
    let policy = hedging_policy(5);
    let now = Instant::now();
    for (failure, decision) in [
        (build_failure(Code::NotFound, AttemptProgress::ServerError), RetryDecision::Final),
        (
            build_failure(Code::ResourceExhausted, AttemptProgress::Refused),
            RetryDecision::Retryable,
        ),
        (pushback_failure(Pushback::Stop), RetryDecision::Retryable),
    ] {
        let mut retry_state = RetryState::new(&rules, Some(&policy), now);
        (0..2).for_each(|_| retry_state.record_start(now));
        assert_eq!(retry_state.record_failure(&failure, now, 0.5), decision);
        retry_state.record_failure(&unavailable_failure(), now, 0.5);
        assert_eq!(retry_state.next_due_at(), None);
    }
}

#[test]
fn throttle_blocks_hedges_but_not_first_attempt() {
    let rules = RetryRules::new(Some(Throttling { max_tokens: 2.0, token_ratio: 0.1 }), 5);
    rules.throttle.record_failure();
    let policy = hedging_policy(2);
    let now = Instant::now();
    let mut retry_state = RetryState::new(&rules, Some(&policy), now);
    assert!(retry_state.may_start());
    retry_state.record_start(now);
    assert!(!retry_state.may_start());
}
