use futures_util::FutureExt;
use raincheck_proto::store::EventKind;

use super::*;
use crate::events::{EventRef, MAX_HISTORY_BYTES};

fn publish_event(
    registry: &WatchRegistry,
    kind: EventKind,
    key: &str,
    revision: u64,
    value: &[u8],
) {
    let mut encoded = Vec::new();
    EventRef { kind, starts_commit: true, revision, key: key.as_bytes(), value }
        .encode(&mut encoded);
    let previous_revision = registry.revision();
    registry.publish_changes(EventLog { previous_revision, revision, encoded: encoded.into() });
}

fn publish_put(registry: &WatchRegistry, key: &str, revision: u64) {
    publish_event(registry, EventKind::Put, key, revision, b"");
}

fn park(registry: &Arc<WatchRegistry>, key: &str, is_prefix: bool) -> Subscription {
    let topic = Topic { key: key.into(), is_prefix };
    let mut subscription = registry.subscribe(topic, registry.revision());
    assert_eq!(subscription.read_batches(), Ok(Batches::new()));
    subscription
}

fn is_woken(subscription: &Subscription) -> bool {
    subscription.wait_for_batches().now_or_never().is_some()
}

#[test]
fn change_wakes_only_its_key_and_prefixes() {
    let registry = Arc::default();
    let park_topic = |(key, is_prefix)| park(&registry, key, is_prefix);
    let matching = [("é/b", false), ("", true), ("é/b", true)].map(park_topic);
    let unrelated = [("é/", false), ("e", true), ("é/bc", true), ("é/c", false)].map(park_topic);
    publish_put(&registry, "é/b", 1);
    assert_eq!(matching.each_ref().map(is_woken), [true; 3]);
    assert_eq!(unrelated.each_ref().map(is_woken), [false; 4]);
    publish_event(&registry, EventKind::DeletePrefix, "é/", 2, b"");
    assert_eq!(unrelated.each_ref().map(is_woken), [true, false, true, true]);
}

#[test]
fn topic_is_removed_with_its_last_subscription() {
    let registry = Arc::default();
    let first = park(&registry, "a", true);
    let second = park(&registry, "a", true);
    drop((first, park(&registry, "a", false)));
    assert!(registry.has_waiters());
    drop(second);
    assert!(!registry.has_waiters());
}

#[test]
fn revision_inside_a_jump_is_a_gap() {
    let registry = Arc::<WatchRegistry>::default();
    registry.skip_to(5);
    publish_put(&registry, "a", 100);
    publish_put(&registry, "b", 101);
    let is_gap = |revision| registry.subscribe(Topic::default(), revision).read_batches().is_err();
    assert_eq!([4, 5, 6, 99, 100, 101].map(is_gap), [true, false, true, true, false, false]);
}

#[test]
fn eviction_is_a_gap_only_for_a_subscription_that_missed_changes() {
    let registry = Arc::default();
    let mut slow = park(&registry, "busy", false);
    let mut idle = park(&registry, "quiet", false);
    let value = vec![0; MAX_HISTORY_BYTES / 4];
    (1..=5).for_each(|revision| publish_event(&registry, EventKind::Put, "busy", revision, &value));
    publish_put(&registry, "quiet", 6);
    assert_eq!(slow.read_batches(), Err(HistoryGap { revision: 0, start_revision: 2 }));
    assert_eq!((idle.read_batches().unwrap().len(), idle.revision()), (1, 6));
}

#[test]
fn replay_retains_a_bounded_part_of_the_history_and_skips_nothing() {
    let registry = Arc::<WatchRegistry>::default();
    let value = vec![0; 100 << 10];
    (1..=10).for_each(|revision| publish_event(&registry, EventKind::Put, "a", revision, &value));
    let mut subscription = registry.subscribe(Topic::default(), 0);
    for revision in [2, 4, 6, 8, 10] {
        let batches = subscription.read_batches().unwrap();
        assert!(batches.iter().map(|batch| batch.revision).eq(revision - 1..=revision));
    }
    assert!(subscription.is_caught_up());
}

#[test]
fn subscription_ahead_of_the_replica_is_validated_when_it_catches_up() {
    let registry = Arc::<WatchRegistry>::default();
    let [mut skipped, mut valid] =
        [50, 100].map(|revision| registry.subscribe(Topic::default(), revision));
    assert!(skipped.read_batches().is_ok() && valid.read_batches().is_ok());
    assert!(!valid.is_caught_up() && !is_woken(&valid));
    publish_put(&registry, "a", 100);
    assert!(is_woken(&valid) && valid.read_batches().is_ok() && valid.is_caught_up());
    assert!(skipped.read_batches().is_err());
}

#[test]
fn skip_in_either_direction_is_a_gap() {
    for revision in [5, 15] {
        let registry = Arc::<WatchRegistry>::default();
        registry.skip_to(10);
        let mut subscription = park(&registry, "a", false);
        registry.skip_to(revision);
        assert!(is_woken(&subscription) && subscription.read_batches().is_err());
    }
}
