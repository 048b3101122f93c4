//! The snapshot that the pages of one listing share.

use raincheck_proto::store::{write::Kind, *};

use crate::{fixture::*, storage::Storage};

#[tokio::test]
async fn later_pages_see_no_later_change() {
    let Fixture { store, .. } = &Fixture::start().await;
    let puts = ["a", "b", "c", "d"].map(|key| Kind::Put(put(key, key.repeat(5000))));
    store.commit(puts).await.unwrap();
    let expected = store.list(list_request("")).await.unwrap();
    let mut request = ListRequest { page_size: 1, ..list_request("") };
    let mut entries = Vec::new();
    loop {
        let page = store.list(request.clone()).await.unwrap();
        assert_eq!((page.revision, page.snapshot_changed), (expected.revision, false));
        entries.extend(page.entries);
        request.page_token = page.next_page_token;
        if request.page_token.is_empty() {
            break;
        }
        store.put("b", "overwritten").await.unwrap();
        store.put("bb", "created").await.unwrap();
        store.delete("c").await.unwrap();
        store.delete_prefix("d").await.unwrap();
    }
    assert_eq!(entries, expected.entries);
}

#[tokio::test]
async fn listing_without_its_snapshot_says_so_and_continues() {
    let storage = Storage::new().await;
    let process = storage.start().await;
    process.store().commit(["a", "b"].map(|key| Kind::Put(put(key, "old")))).await.unwrap();
    let request = ListRequest { page_size: 1, ..list_request("") };
    let token = process.store().list(request.clone()).await.unwrap().next_page_token;
    let revision = process.store().put("b", "new").await.unwrap();
    process.kill().await;
    if storage.url.is_some() {
        storage
            .connect_sql()
            .await
            .batch_execute("UPDATE raincheck_head SET versions_until = 1")
            .await
            .unwrap();
    }
    let process = storage.start().await;
    // A token of version 0.1.0 is the last key.
    for page_token in [token, "a".into()] {
        let page =
            process.store().list(ListRequest { page_token, ..request.clone() }).await.unwrap();
        assert_eq!(
            (page.snapshot_changed, page.revision, &page.entries[0].value[..]),
            (true, revision, &b"new"[..])
        );
    }
}
