//! Keys with a time to live.

use std::time::Duration;

use raincheck_proto::store::{write::Kind, *};
use tokio::time::sleep;

use crate::{fixture::*, storage::Storage};

const HOUR_MILLIS: u64 = 3_600_000;

fn put_with_ttl(key: &str, ttl_millis: u64) -> Kind {
    Kind::Put(PutRequest { ttl_millis, ..put(key, "") })
}

#[tokio::test]
async fn expiry_takes_a_revision_and_wakes_waits() {
    let Fixture { store, .. } = &Fixture::start().await;
    let first = get_last_revision(&store.commit([put_with_ttl("dir/a", 200)]).await.unwrap());
    let wait =
        WaitRequest { key: "dir/".into(), known_revision: first, prefix: true, max_wait_millis: 0 };
    assert_eq!(
        store.wait(wait).await.unwrap(),
        WaitResponse { changed: true, entry: None, revision: first + 1 }
    );
    store.put_if("dir/a", "", 0).await.unwrap();
}

#[tokio::test]
async fn no_method_returns_expired_key_among_thousands() {
    let fixture = Fixture::start().await;
    let store = &fixture.store;
    let first = store.put("z", "").await.unwrap();
    for round in 0..6 {
        store.commit((0..1000).map(|n| put_with_ttl(&format!("{round}/{n}"), 1))).await.unwrap();
    }
    sleep(Duration::from_millis(2)).await;
    let (entry, page, exported, sum) = tokio::join!(
        store.get("5/999"),
        store.list(list_request("5/")),
        export(fixture.raw_client(), ""),
        store.increment("4/998", 1),
    );
    assert_eq!((entry.unwrap(), page.unwrap().entries, sum.unwrap().value), (None, vec![], 1));
    assert!(
        exported
            .iter()
            .flat_map(|message| &message.entries)
            .all(|entry| entry.ttl_remaining_millis == 0)
    );
    wait_until(async || store.list(list_request("z")).await.unwrap().revision == first + 12_001)
        .await;
}

#[tokio::test]
async fn put_replaces_ttl_and_increment_preserves_it() {
    let Fixture { store, .. } = &Fixture::start().await;
    let increment_with_ttl =
        |key, ttl_millis| Kind::Increment(IncrementRequest { ttl_millis, ..increment(key, 1) });
    let first = [
        put_with_ttl("cleared", HOUR_MILLIS),
        put_with_ttl("renewed", HOUR_MILLIS),
        increment_with_ttl("kept", HOUR_MILLIS),
        increment_with_ttl("never", 0),
    ];
    store.commit(first).await.unwrap();
    let second = [
        put_with_ttl("cleared", 0),
        put_with_ttl("renewed", u64::MAX),
        increment_with_ttl("kept", 1),
        increment_with_ttl("never", 1),
    ];
    store.commit(second).await.unwrap();
    let entries = store.list(list_request("")).await.unwrap().entries;
    let remaining_millis: Vec<_> = entries.iter().map(|entry| entry.ttl_remaining_millis).collect();
    assert!(
        matches!(remaining_millis[..], [0, 3_000_000..=HOUR_MILLIS, 0, ttl] if ttl > HOUR_MILLIS),
        "{remaining_millis:?}"
    );
}

#[tokio::test]
async fn replaced_ttl_does_not_expire_key() {
    let Fixture { store, .. } = &Fixture::start().await;
    store.commit([put_with_ttl("cleared", 300), put_with_ttl("renewed", 300)]).await.unwrap();
    store
        .commit([
            put_with_ttl("cleared", 0),
            put_with_ttl("renewed", HOUR_MILLIS),
            put_with_ttl("sentinel", 400),
        ])
        .await
        .unwrap();
    wait_until(async || store.get("sentinel").await.unwrap().is_none()).await;
    assert_eq!(store.list(list_request("")).await.unwrap().entries.len(), 2);
}

#[tokio::test]
async fn expiry_survives_kill() {
    let storage = Storage::new().await;
    let process = storage.start().await;
    let results = process
        .store()
        .commit([put_with_ttl("short", 300), put_with_ttl("long", HOUR_MILLIS)])
        .await
        .unwrap();
    process.kill().await;
    let process = storage.start().await;
    let store = process.store();
    wait_until(async || {
        store.list(list_request("long")).await.unwrap().revision > get_last_revision(&results)
    })
    .await;
    assert!(
        (1..HOUR_MILLIS).contains(&store.get("long").await.unwrap().unwrap().ttl_remaining_millis)
    );
}

#[tokio::test]
async fn renewal_extends_ttl_without_a_revision_or_an_event() {
    let storage = Storage::new().await;
    let process = storage.start().await;
    let store = process.store();
    let large = Kind::Put(PutRequest { ttl_millis: HOUR_MILLIS, ..put("large", vec![7; 5000]) });
    let puts = [
        large,
        put_with_ttl("long", 9 * HOUR_MILLIS),
        put_with_ttl("permanent", 0),
        put_with_ttl("stale", HOUR_MILLIS),
    ];
    let revision = get_last_revision(&store.commit(puts).await.unwrap());
    let mut watch = store.watch(watch_request("")).await.unwrap();
    let renewals = ["absent", "large", "long", "permanent", "stale"].map(|key| Renewal {
        if_revision: (key == "stale").then_some(revision - 1),
        ..renewal(key, 3 * HOUR_MILLIS)
    });
    assert_eq!(store.renew(renewals).await.unwrap(), [false, true, true, true, false]);
    assert_eq!(store.put("z", "").await.unwrap(), revision + 1);
    assert_eq!(read_events(&mut watch, 1).await[0].key, "z");
    for (renewals, expected) in [
        (vec![renewal("a", 0)], "renewals[0]: ttl_millis is 0"),
        (vec![renewal("a", 1); 1001], "renewals is 1001"),
    ] {
        assert!(store.renew(renewals).await.unwrap_err().message().contains(expected));
    }
    process.kill().await;

    let entries = storage.start().await.store().list_all("").await.unwrap();
    let hours = entries.iter().map(|entry| entry.ttl_remaining_millis.div_ceil(HOUR_MILLIS));
    assert_eq!(hours.collect::<Vec<_>>(), [3, 9, 0, 1, 0]);
    assert_eq!((entries[0].revision, &entries[0].value[..]), (revision - 3, &[7; 5000][..]));
}

#[tokio::test]
async fn renewed_key_expires_at_its_new_time() {
    let Fixture { store, .. } = &Fixture::start().await;
    let mut watch = store.watch(watch_request("")).await.unwrap();
    store
        .commit([put_with_ttl("a", 1), Kind::Renew(renewal("a", 300)), put_with_ttl("b", 100)])
        .await
        .unwrap();
    let events = read_events(&mut watch, 4).await;
    assert!(events[2..].iter().all(|event| event.kind() == EventKind::Expire));
    assert_eq!(store.renew([renewal("a", 300)]).await.unwrap(), [false]);
}

#[tokio::test]
async fn key_that_expires_after_a_backlog_is_deleted_before_it() {
    let storage = Storage::new().await;
    let process = storage.start().await;
    let store = process.store();
    for round in 0..9 {
        store
            .commit((0..1000).map(|index| put_with_ttl(&format!("{round}/{index}"), 1500)))
            .await
            .unwrap();
    }
    let revision = get_last_revision(&store.commit([put_with_ttl("lock", 1500)]).await.unwrap());
    process.kill().await;
    sleep(Duration::from_millis(1600)).await;
    let process = storage.start().await;
    let request = WatchRequest { after_revision: Some(revision), ..watch_request("") };
    let mut watch = process.store().watch(request).await.unwrap();
    let mut events = Vec::new();
    while !events.iter().any(|event: &Event| event.key == "lock") {
        events.extend(read_events(&mut watch, 1).await);
    }
    // The restart makes the revision jump, which separates any expiries from before the kill.
    let lock_revision = events.iter().find(|event| event.key == "lock").unwrap().revision;
    assert!(
        events
            .iter()
            .filter(|event| (lock_revision - 9000..lock_revision).contains(&event.revision))
            .count()
            < 4096
    );
    let page =
        process.store().list(ListRequest { page_size: 1, ..list_request("") }).await.unwrap();
    assert_eq!((page.entries, &*page.next_page_token), (Vec::new(), ""));
}
