//! Get, List and Wait.

use std::{cell::Cell, time::Duration};

use futures_util::future::join_all;
use raincheck::{Limits, Server};
use raincheck_client::store::Store;
use raincheck_proto::store::{write::Kind, *};
use tonic::Request;

use crate::fixture::*;

async fn list_pages(store: &Store, mut request: ListRequest) -> Vec<Vec<String>> {
    let mut pages = Vec::new();
    loop {
        let page = store.list(request.clone()).await.unwrap();
        pages.push(page.entries.into_iter().map(|entry| entry.key).collect());
        request.page_token = page.next_page_token;
        if request.page_token.is_empty() {
            return pages;
        }
    }
}

fn key_wait_request(key: &str, known_revision: u64, max_wait_millis: u32) -> WaitRequest {
    WaitRequest { key: key.into(), known_revision, max_wait_millis, prefix: false }
}

fn prefix_wait_request(prefix: &str, known_revision: u64, max_wait_millis: u32) -> WaitRequest {
    WaitRequest { prefix: true, ..key_wait_request(prefix, known_revision, max_wait_millis) }
}

#[tokio::test]
async fn list_pages_through_prefix_in_byte_order() {
    let Fixture { store, .. } = &Fixture::start().await;
    let keys = ["a", "b", "b/1", "b/é", "b\u{10ffff}", "c"];
    let puts = keys.iter().rev().map(|key| Kind::Put(put(key, "value")));
    let last = get_last_revision(&store.commit(puts).await.unwrap());
    let request = ListRequest { prefix: "b".into(), page_size: 2, ..ListRequest::default() };
    assert_eq!(list_pages(store, request).await, [&keys[1..3], &keys[3..5]]);
    assert_eq!(list_pages(store, ListRequest::default()).await, [keys]);

    let page = store.list(ListRequest { keys_only: true, ..ListRequest::default() }).await.unwrap();
    assert_eq!(
        (page.revision, page.entries[0].revision, page.entries[0].value.len()),
        (last, last, 0)
    );
}

#[tokio::test]
async fn list_page_is_limited_to_100_entries_and_4_mib() {
    let Fixture { store, .. } = &Fixture::start().await;
    store.commit((0..101).map(|n| Kind::Put(put(&format!("small/{n}"), "")))).await.unwrap();
    for n in 0..5 {
        store.put(format!("large/{n}"), vec![0; 1 << 20]).await.unwrap();
    }
    for (prefix, expected) in [("small/", [100, 1]), ("large/", [3, 2])] {
        let pages =
            list_pages(store, ListRequest { prefix: prefix.into(), ..ListRequest::default() });
        assert_eq!(pages.await.iter().map(Vec::len).collect::<Vec<_>>(), expected);
    }
}

#[tokio::test]
async fn list_never_sees_partial_commit() {
    let Fixture { store, .. } = &Fixture::start().await;
    let is_done = Cell::new(false);
    let first = store.put("other", "").await.unwrap();
    store.delete("other").await.unwrap();
    let write = async {
        for _ in 0..50 {
            store
                .commit((0..100).map(|n| Kind::Increment(increment(&n.to_string(), 1))))
                .await
                .unwrap();
        }
        is_done.set(true);
    };
    let read = async {
        while !is_done.get() {
            let page = store.list(ListRequest::default()).await.unwrap();
            let increment_count = page.revision - (first + 1);
            let expected = (increment_count / 100).to_string();
            assert_eq!(page.entries.len() as u64, increment_count.min(100));
            assert!(page.entries.iter().all(|entry| entry.value == expected));
        }
    };
    tokio::join!(write, read);
}

#[tokio::test]
async fn key_wait_returns_when_revision_differs() {
    let Fixture { store, .. } = &Fixture::start().await;
    let (created, first) =
        tokio::join!(store.wait(key_wait_request("a", 0, 0)), store.put("a", "1"));
    let first = first.unwrap();
    assert!(created.as_ref().unwrap().changed);
    assert_eq!(created.unwrap().entry.unwrap().value, "1");

    store.put("ab", "").await.unwrap();
    let unchanged = store.wait(key_wait_request("a", first, 20)).await.unwrap();
    assert_eq!(
        (unchanged.changed, unchanged.entry.unwrap().revision, unchanged.revision),
        (false, first, first + 1)
    );

    let (deleted, _) = tokio::join!(store.wait(key_wait_request("a", first, 0)), store.delete("a"));
    assert_eq!(deleted.unwrap(), WaitResponse { changed: true, entry: None, revision: first + 2 });
}

#[tokio::test]
async fn prefix_wait_sees_past_and_future_changes_under_prefix_only() {
    let Fixture { store, .. } = &Fixture::start().await;
    let first = store.put("dir/a", "").await.unwrap();
    store.delete("dir/a").await.unwrap();
    store.put("other", "").await.unwrap();
    let create_response = |changed, revision| WaitResponse { changed, entry: None, revision };
    assert_eq!(
        store.wait(prefix_wait_request("dir/", first, 0)).await.unwrap(),
        create_response(true, first + 2)
    );
    assert_eq!(
        store.wait(prefix_wait_request("dir/", first + 1, 20)).await.unwrap(),
        create_response(false, first + 2)
    );
    assert_eq!(
        store.wait(prefix_wait_request("dir/", first + 99, 0)).await.unwrap(),
        create_response(true, first + 2)
    );
    let (woken, _) =
        tokio::join!(store.wait(prefix_wait_request("dir/", first + 2, 0)), store.put("dir/b", ""));
    assert_eq!(woken.unwrap(), create_response(true, first + 3));
}

#[tokio::test]
async fn wait_responds_before_deadline() {
    let fixture = Fixture::start().await;
    // A busy machine can exhaust the margin of one attempt, but a store without a margin never
    // passes.
    wait_until(async || {
        let mut request = Request::new(key_wait_request("a", 0, 0));
        request.set_timeout(Duration::from_secs(1));
        fixture.raw_client().wait(request).await.is_ok_and(|response| !response.get_ref().changed)
    })
    .await;
}

#[tokio::test]
async fn idle_waits_do_not_exhaust_in_flight_limit() {
    let server = Server::builder().limits(Limits { max_in_flight: 4, ..Limits::default() });
    let fixture = Fixture::start_on(server).await;
    let waits =
        (0..300).map(async |_| fixture.raw_client().wait(key_wait_request("a", 0, 0)).await);
    let write = async {
        wait_until(async || fixture.control.stats().long_lived == 300).await;
        fixture.raw_client().put(put("a", "")).await.unwrap();
    };
    let (responses, ()) = tokio::join!(join_all(waits), write);
    assert!(responses.into_iter().all(|response| response.unwrap().get_ref().changed));
}
