//! DeletePrefix, of a few keys and in bulk.

use raincheck_client::store::Store;
use raincheck_proto::store::{write::Kind, *};
use raincheck_store::engine::{DeletedPrefix, Embedded, Engine, ReadSet, WriteSet};
use tonic::Code;

use crate::{directory_image::write_batch, fixture::*, storage::Storage};

/// Puts more keys under `bulk/` than a delete enumerates.
async fn put_bulk_keys(store: &Store) {
    let padding = "-".repeat(1000);
    for round in 0..3 {
        store
            .commit(
                (0..1000)
                    .map(|index| Kind::Put(put(&format!("bulk/{round}/{index}{padding}"), ""))),
            )
            .await
            .unwrap();
    }
}

async fn list_keys(store: &Store) -> Vec<String> {
    store.list_all("").await.unwrap().into_iter().map(|entry| entry.key).collect()
}

#[tokio::test]
async fn delete_removes_only_its_prefix_once_and_reports_each_key() {
    let fixture = Fixture::start().await;
    let store = &fixture.store;
    store
        .commit(["dir", "dir/a", "dir/b", "dir0"].map(|key| Kind::Put(put(key, ""))))
        .await
        .unwrap();
    let mut watch = store.watch(watch_request("")).await.unwrap();
    let failing = [
        Kind::DeletePrefix(delete_prefix("dir")),
        Kind::Check(Check { key: "a".into(), revision: 1 }),
    ];
    store.commit(failing).await.unwrap_err();
    let writer = store.with_idempotency_key("k").unwrap();
    let expected = DeletePrefixResponse { deleted_count: 2, bulk: false };
    assert_eq!(writer.delete_prefix("dir/").await.unwrap(), expected);
    let events = read_events(&mut watch, 2).await;
    assert!(
        events
            .iter()
            .map(|event| (event.kind(), &*event.key))
            .eq([(EventKind::Delete, "dir/a"), (EventKind::Delete, "dir/b")])
    );
    store.put("dir/c", "").await.unwrap();
    assert_eq!(writer.delete_prefix("dir/").await.unwrap(), expected);
    assert_eq!(list_keys(store).await, ["dir", "dir/c", "dir0"]);

    assert_eq!(store.delete_prefix("").await.unwrap_err().code(), Code::InvalidArgument);
    let too_many =
        store.commit(vec![Kind::DeletePrefix(delete_prefix("a")); 17]).await.unwrap_err();
    assert!(too_many.message().contains("17 prefix deletes; the limit is 16"), "{too_many}");
}

#[tokio::test]
async fn bulk_delete_is_one_event_and_is_atomic_across_a_kill() {
    let storage = Storage::new().await;
    let process = storage.start().await;
    let store = process.store();
    put_bulk_keys(&store).await;
    store
        .commit(["bulk/last", "bulk/replaced"].map(|key| Kind::Put(put(key, vec![1; 5000]))))
        .await
        .unwrap();
    let mut narrow = store.watch(watch_request("bulk/2/")).await.unwrap();
    let mut by_key =
        store.watch(WatchRequest { prefix: false, ..watch_request("bulk/last") }).await.unwrap();
    let writes = [
        Kind::Put(put("bulk/earlier", "")),
        Kind::DeletePrefix(delete_prefix("bulk/")),
        get("bulk/last"),
        Kind::Put(PutRequest { if_revision: Some(0), ..put("bulk/replaced", "new") }),
    ];
    let results = store.commit(writes).await.unwrap();
    assert!(
        matches!(results[1].kind, Some(write_result::Kind::DeletePrefix(result)) if result.bulk)
    );
    assert_eq!(results[2].kind, Some(write_result::Kind::Get(GetResponse { entry: None })));
    assert_eq!(list_keys(&store).await, ["bulk/replaced"]);
    for (watch, kind, key) in [
        (&mut narrow, EventKind::DeletePrefix, "bulk/2/"),
        (&mut by_key, EventKind::Delete, "bulk/last"),
    ] {
        let revision = get_last_revision(&results) - 1;
        assert_eq!(
            read_events(watch, 1).await,
            [Event { kind: kind.into(), key: key.into(), revision, ..Event::default() }]
        );
    }
    process.kill().await;

    let process = storage.start().await;
    assert_eq!(process.store().get("bulk/last").await.unwrap(), None);
    assert_eq!(list_keys(&process.store()).await, ["bulk/replaced"]);
}

#[tokio::test]
async fn repair_does_not_restore_the_unpurged_keys_of_a_bulk_delete() {
    let directory = tempfile::tempdir().unwrap();
    let engine = Embedded::open(&directory).unwrap();
    write_batch(&engine, None);
    let deleted_prefixes = vec![DeletedPrefix { prefix: "1".into(), revision: 2 }];
    let mut decide = |_| WriteSet {
        revision: 2,
        deleted_prefixes: deleted_prefixes.clone(),
        ..WriteSet::default()
    };
    engine.transact(&ReadSet::default(), &mut decide).unwrap();
    drop(engine);
    assert_eq!(Embedded::open(&directory).unwrap().get("1").await.unwrap().stored, None);
    std::fs::remove_file(directory.path().join("fjall/version")).unwrap();
    assert_eq!(Embedded::repair(&directory).unwrap().unwrap().key_count, 1);
}
