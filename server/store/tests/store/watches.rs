//! Watch, and the typed client's resumption.

use std::time::Duration;

use raincheck_client::store::Update;
use raincheck_proto::store::{write::Kind, *};
use tonic::Code;

use crate::{fixture::*, storage::Storage, store_process::StoreProcess};

fn summarize_events(events: &[Event]) -> Vec<(EventKind, &str, &[u8])> {
    events.iter().map(|event| (event.kind(), &*event.key, &event.value[..])).collect()
}

fn resume_request(prefix: &str, revision: u64) -> WatchRequest {
    WatchRequest { after_revision: Some(revision), ..watch_request(prefix) }
}

#[tokio::test]
async fn watch_sends_every_change_in_order_with_commits_together() {
    let Fixture { store, .. } = &Fixture::start().await;
    store.put("dir/earlier", "").await.unwrap();
    let mut by_prefix = store.watch(watch_request("dir/")).await.unwrap();
    let mut by_key =
        store.watch(WatchRequest { prefix: false, ..watch_request("dir/a") }).await.unwrap();
    store.put_if("dir/a", "failed", 1).await.unwrap_err();
    let writes = [
        Kind::Put(put("dir/a", "1")),
        Kind::Put(put("other", "")),
        Kind::Increment(increment("dir/a", 1)),
        Kind::Delete(DeleteRequest { key: "dir/a".into(), if_revision: None }),
        Kind::Put(PutRequest { ttl_millis: 50, ..put("dir/ab", "lease") }),
    ];
    let last_revision = get_last_revision(&store.commit(writes).await.unwrap());
    let mut events = read_events(&mut by_prefix, 1).await;
    assert!(events.len() >= 4, "{events:?}");
    events.extend(read_events(&mut by_prefix, 5 - events.len()).await);
    let expected: [(_, _, &[u8]); _] = [
        (EventKind::Put, "dir/a", b"1"),
        (EventKind::Put, "dir/a", b"2"),
        (EventKind::Delete, "dir/a", b""),
        (EventKind::Put, "dir/ab", b"lease"),
        (EventKind::Expire, "dir/ab", b""),
    ];
    assert_eq!(summarize_events(&events), expected);
    assert_eq!((events[3].revision, by_prefix.revision()), (last_revision, last_revision + 1));
    assert_eq!(read_events(&mut by_key, 3).await, events[..3]);

    let mut resumed = store.watch(resume_request("dir/", events[1].revision)).await.unwrap();
    assert_eq!(read_events(&mut resumed, 3).await, events[2..]);
}

#[tokio::test]
async fn snapshot_of_several_messages_is_followed_by_the_later_changes() {
    let fixture = Fixture::start().await;
    let store = &fixture.store;
    for index in 0..7 {
        store.put(format!("dir/{index}"), vec![0; 1 << 20]).await.unwrap();
    }
    let mut watch =
        store.watch(WatchRequest { snapshot: true, ..watch_request("dir/") }).await.unwrap();
    store.delete("dir/6").await.unwrap();
    assert!(
        matches!(watch.next_update().await.unwrap(), Update::Snapshot(entries) if entries.len() == 7)
    );
    assert_eq!(
        summarize_events(&read_events(&mut watch, 1).await),
        [(EventKind::Delete, "dir/6", &[][..])]
    );
}

#[tokio::test]
async fn commit_larger_than_a_message_is_reassembled() {
    let fixture = Fixture::start().await;
    let mut watch = fixture.store.watch(watch_request("")).await.unwrap();
    let mut raw = fixture.raw_client().watch(watch_request("")).await.unwrap().into_inner();
    // The request just fits in a message, and its events do not.
    let puts = (0..1000).map(|index| Kind::Put(put(&format!("{index:03}"), vec![0; 4175])));
    fixture.store.commit(puts).await.unwrap();
    assert_eq!(read_events(&mut watch, 1).await.len(), 1000);
    raw.message().await.unwrap();
    let part = raw.message().await.unwrap().unwrap();
    assert_eq!((part.has_more, part.revision), (true, 0));
}

#[tokio::test]
async fn idle_watch_reports_progress() {
    let fixture = Fixture::start().await;
    let request = WatchRequest { progress_interval_millis: 100, ..watch_request("dir/") };
    let mut stream = fixture.raw_client().watch(request).await.unwrap().into_inner();
    let revision = fixture.store.put("other", "").await.unwrap();
    let expected = WatchResponse { revision, ..WatchResponse::default() };
    wait_until(async || stream.message().await.unwrap().unwrap() == expected).await;
}

#[tokio::test]
async fn invalid_watch_is_refused_with_its_cause() {
    let fixture = Fixture::start().await;
    let revision = fixture.store.put("a", "").await.unwrap();
    for (request, code, expected) in [
        (WatchRequest::default(), Code::InvalidArgument, "key is empty"),
        (
            WatchRequest { snapshot: true, ..resume_request("", 0) },
            Code::InvalidArgument,
            "only one of",
        ),
        (
            WatchRequest { progress_interval_millis: 1, ..watch_request("") },
            Code::InvalidArgument,
            "progress_interval_millis is 1",
        ),
        (resume_request("", revision + 1), Code::OutOfRange, "not in the store's history"),
        (resume_request("", 5), Code::OutOfRange, "never had that revision"),
    ] {
        let status = fixture.store.watch(request).await.unwrap_err();
        assert!(status.code() == code && status.message().contains(expected), "{status}");
    }
}

#[tokio::test]
async fn watcher_that_falls_behind_the_history_is_told_and_delays_no_write() {
    let fixture = Fixture::start().await;
    let connect = || raincheck_client::store::Store::new(&fixture.address).unwrap();
    let mut plain = connect().watch(watch_request("")).await.unwrap();
    let mut mirror =
        connect().watch(WatchRequest { snapshot: true, ..watch_request("") }).await.unwrap();
    assert_eq!(mirror.next_update().await.unwrap(), Update::Snapshot(Vec::new()));
    let value = bytes::Bytes::from(vec![0; 1 << 20]);
    let first_revision = fixture.store.put("a", value.clone()).await.unwrap();
    for _ in 0..100 {
        fixture.store.put("a", value.clone()).await.unwrap();
    }
    let mut revisions = first_revision..;
    let status = loop {
        match with_timeout(plain.next_update()).await {
            Ok(Update::Events(events)) => {
                assert!(events.iter().all(|event| Some(event.revision) == revisions.next()))
            }
            result => break result.unwrap_err(),
        }
    };
    assert_eq!(status.code(), Code::OutOfRange);
    wait_until(async || matches!(mirror.next_update().await.unwrap(), Update::Snapshot(_))).await;
    assert_eq!(mirror.revision(), first_revision + 100);
}

#[tokio::test]
async fn watch_resumes_after_a_kill_from_stored_history() {
    let storage = Storage::new().await;
    let address = format!("--listen=unix:{}/socket", storage.directory.path().display());
    let start = async || StoreProcess::spawn(storage.create_command().arg(&address)).await;
    let process = start().await;
    let store = process.store();
    let mut watch = store.watch(watch_request("")).await.unwrap();
    let writes = [
        Kind::Put(put("a", "overwritten")),
        Kind::Put(put("a", "stored")),
        Kind::Put(put("large", create_random_value(10_000))),
        Kind::Put(put("deleted", "")),
        Kind::DeletePrefix(delete_prefix("del")),
    ];
    store.commit(writes).await.unwrap();
    store.put("single", "").await.unwrap();
    let mut events = read_events(&mut watch, 6).await;
    process.kill().await;

    let _process = start().await;
    store.put("after", "").await.unwrap();
    events.extend(read_events(&mut watch, 1).await);
    assert_eq!((events.len(), &*events[6].key), (7, "after"));
    let mut replay = store.watch(resume_request("", 0)).await.unwrap();
    assert_eq!(read_events(&mut replay, 7).await, events);
}

#[tokio::test]
#[ignore = "needs PostgreSQL"]
async fn watch_list_and_lock_work_across_replicas() {
    let storage = Storage::postgres().await;
    let replicas = [storage.start().await, storage.start().await];
    let [first, second] = replicas.each_ref().map(StoreProcess::store);
    let revision = get_last_revision(
        &first.commit(["a", "b"].map(|key| Kind::Put(put(key, "old")))).await.unwrap(),
    );
    let mut watch = second.watch(resume_request("", revision)).await.unwrap();
    let request = ListRequest { page_size: 1, ..list_request("") };
    let page_token = first.list(request.clone()).await.unwrap().next_page_token;
    second.put("b", "1").await.unwrap();
    first.put("b", "2").await.unwrap();
    assert_eq!(
        summarize_events(&read_events(&mut watch, 2).await),
        [(EventKind::Put, "b", &b"1"[..]), (EventKind::Put, "b", b"2")]
    );
    let page = second.list(ListRequest { page_token, ..request }).await.unwrap();
    assert_eq!(
        (page.snapshot_changed, page.revision, &page.entries[0].value[..]),
        (false, revision, &b"old"[..])
    );

    let ttl = Duration::from_secs(3600);
    let held = first.lock("lock", "", ttl).await.unwrap();
    let release = async {
        tokio::time::sleep(Duration::from_millis(100)).await;
        held.release().await
    };
    let (next, released) =
        tokio::join!(second.try_lock("lock", "", ttl, Duration::from_secs(50)), release);
    assert!(next.unwrap().is_some() && released.unwrap());
}
