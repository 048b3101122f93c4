//! Put, Delete, Increment and Commit.

use futures_util::future::join_all;
use raincheck_client::store::current_revision;
use raincheck_proto::store::{write::Kind, *};
use raincheck_store_common::limits;
use tonic::{Code, Status};

use crate::fixture::*;

#[tokio::test]
async fn every_change_takes_the_next_revision() {
    let Fixture { store, .. } = &Fixture::start().await;
    assert_eq!(store.get("a").await.unwrap(), None);
    let first = store.put("a", "").await.unwrap();
    assert_eq!(
        store.increment("n", -2).await.unwrap(),
        IncrementResponse { value: -2, revision: first + 1 }
    );
    assert_eq!([store.delete("a").await.unwrap(), store.delete("a").await.unwrap()], [true, false]);
    assert_eq!(store.put("a\0é", vec![0, 255]).await.unwrap(), first + 3);
    let entry = store.get("a\0é").await.unwrap().unwrap();
    assert_eq!((&entry.value[..], entry.revision), (&[0, 255][..], first + 3));
}

#[tokio::test]
async fn failed_condition_returns_current_revision() {
    let Fixture { store, .. } = &Fixture::start().await;
    let revision = store.put_if("lock", "mine", 0).await.unwrap();
    for (failed, expected) in [
        (store.put_if("lock", "yours", 0).await.unwrap_err(), revision),
        (store.delete_if("lock", revision + 1).await.unwrap_err(), revision),
        (store.delete_if("absent", revision).await.unwrap_err(), 0),
    ] {
        assert_eq!(
            (failed.code(), current_revision(&failed)),
            (Code::FailedPrecondition, Some(expected))
        );
        assert!(!failed.metadata().contains_key("raincheck-failed-write"));
    }
    assert!(store.delete_if("lock", revision).await.unwrap());
}

#[tokio::test]
async fn increments_fail_on_text_and_on_overflow() {
    let Fixture { store, .. } = &Fixture::start().await;
    store.put("text", "ten").await.unwrap();
    assert_eq!(store.increment("text", 1).await.unwrap_err().code(), Code::FailedPrecondition);
    store.increment("low", i64::MIN).await.unwrap();
    assert_eq!(store.increment("low", -1).await.unwrap_err().code(), Code::OutOfRange);
}

#[tokio::test]
async fn commit_is_atomic_and_reports_failed_write_index() {
    let fixture = Fixture::start().await;
    let writes = |revision| {
        let check = Kind::Check(Check { key: "a".into(), revision });
        [Kind::Put(put("b", "1")), Kind::Increment(increment("b", 1)), check]
    };
    let revision = fixture.store.put("a", "").await.unwrap();
    let failed = fixture.store.commit(writes(0)).await.unwrap_err();
    assert_eq!(failed.metadata().get("raincheck-failed-write").unwrap(), "2");
    assert_eq!((current_revision(&failed), fixture.get_text("b").await), (Some(revision), None));

    let results = fixture.store.commit(writes(revision)).await.unwrap();
    let sum = write_result::Kind::Increment(IncrementResponse { value: 2, revision: revision + 2 });
    assert_eq!((results.len(), results[1].kind.clone()), (3, Some(sum)));
    assert_eq!(fixture.store.commit([]).await.unwrap(), []);
}

#[tokio::test]
async fn exactly_one_concurrent_conditional_put_succeeds() {
    let Fixture { store, .. } = &Fixture::start().await;
    let claims = join_all((0..100).map(|_| store.put_if("job", "taken", 0))).await;
    assert_eq!(claims.iter().flatten().count(), 1);
}

#[tokio::test]
async fn maximum_key_value_and_commit_sizes_are_accepted() {
    let Fixture { store, .. } = &Fixture::start().await;
    let key = "k".repeat(1024);
    store.put(&key, vec![1; 1 << 20]).await.unwrap();
    assert_eq!(store.get(&key).await.unwrap().unwrap().value.len(), 1 << 20);
    assert_eq!(
        store.commit(vec![Kind::Increment(increment("n", 1)); 1000]).await.unwrap().len(),
        1000
    );
}

#[tokio::test]
async fn oversized_commit_is_not_retried() {
    let Fixture { store, .. } = &Fixture::start().await;
    let large = vec![Kind::Put(put("a", vec![0; 1 << 20])); 4];
    let status = store.commit(large).await.unwrap_err();
    assert_eq!((status.code(), store.channel().stats().attempts), (Code::ResourceExhausted, 1));
    assert!(status.message().ends_with(&limits::MAX_MESSAGE_BYTES.to_string()), "{status}");
}

#[tokio::test]
async fn invalid_request_names_field_and_limit_and_changes_nothing() {
    let fixture = Fixture::start().await;
    let store = &fixture.store;
    let long = "k".repeat(1025);
    let list = ListRequest::default;
    let wait = || WaitRequest { key: "a".into(), ..WaitRequest::default() };
    let good = || Kind::Put(put("good", ""));
    let unset = CommitRequest { writes: vec![Write::default()] };
    let failures: [(Status, &str); _] = [
        (store.put("", "").await.unwrap_err(), "key is empty; it must be 1 to 1024 bytes"),
        (store.get(&long).await.unwrap_err(), "key is 1025 bytes; the limit is 1024"),
        (store.delete(&long).await.unwrap_err(), "key is 1025 bytes; the limit is 1024"),
        (store.increment("", 1).await.unwrap_err(), "key is empty"),
        (
            store.put("a", vec![0; (1 << 20) + 1]).await.unwrap_err(),
            "value is 1048577 bytes; the limit is 1048576",
        ),
        (
            store.commit(vec![good(); 1001]).await.unwrap_err(),
            "writes is 1001 items long; the limit is 1000",
        ),
        (
            store.commit([good(), Kind::Check(Check::default())]).await.unwrap_err(),
            "writes[1]: key is empty",
        ),
        (fixture.raw_client().commit(unset).await.unwrap_err(), "writes[0]: set one of"),
        (
            store.list(ListRequest { page_size: 1001, ..list() }).await.unwrap_err(),
            "page_size is 1001",
        ),
        (
            store.list(ListRequest { prefix: long.clone(), ..list() }).await.unwrap_err(),
            "prefix is 1025",
        ),
        (
            store
                .list(ListRequest { prefix: "b".into(), page_token: "a".into(), ..list() })
                .await
                .unwrap_err(),
            "page_token",
        ),
        (
            store.wait(WaitRequest { max_wait_millis: 300_001, ..wait() }).await.unwrap_err(),
            "max_wait_millis is 300001 ms; the limit is 300000",
        ),
        (store.wait(WaitRequest::default()).await.unwrap_err(), "key is empty"),
        (
            fixture.raw_client().put(with_idempotency_key(&long, put("a", ""))).await.unwrap_err(),
            "idempotency-key must be one value of 1 to 256 bytes",
        ),
    ];
    for (status, expected) in failures {
        assert_eq!(status.code(), Code::InvalidArgument, "{status}");
        assert!(status.message().starts_with(expected), "{status}");
    }
    assert_eq!(store.list(list()).await.unwrap().revision, 0);
}

#[tokio::test]
async fn commit_reads_see_earlier_writes_and_are_replayed() {
    let Fixture { store, .. } = &Fixture::start().await;
    let large = create_random_value(1 << 20);
    store.put("large", large.clone()).await.unwrap();
    let writes = [
        get("large"),
        get("n"),
        Kind::Increment(increment("n", 1)),
        get("n"),
        Kind::Put(put("large", "")),
    ];
    let writer = store.with_idempotency_key("k").unwrap();
    let results = writer.commit(writes.clone()).await.unwrap();
    let values = results.iter().filter_map(|result| match &result.kind {
        Some(write_result::Kind::Get(response)) => {
            Some(response.entry.clone().map(|entry| entry.value))
        }
        _ => None,
    });
    assert!(values.eq([Some(large), None, Some("1".into())]));
    assert!(writer.commit(writes).await.unwrap() == results);
    let entries = store.get_many(["n", "absent"]).await.unwrap();
    assert_eq!((&entries[0].as_ref().unwrap().value[..], &entries[1]), (&b"1"[..], &None));
}

#[tokio::test]
async fn commit_reads_are_limited_to_a_message_and_their_records_export() {
    let fixture = Fixture::start().await;
    let store = &fixture.store;
    store.put("large", vec![0; 1_030_000]).await.unwrap();
    let read_times =
        |count| vec![get("large"); count].into_iter().chain([Kind::Increment(increment("n", 1))]);
    let status = store.commit(read_times(5)).await.unwrap_err();
    assert!(
        status.code() == tonic::Code::OutOfRange && status.message().starts_with("writes[4]"),
        "{status}"
    );
    store.commit(read_times(1)).await.unwrap();
    store.commit(read_times(4)).await.unwrap();
    assert_eq!(fixture.get_text("n").await.unwrap(), "2");
    let request = ExportRequest { include_idempotency_records: true, ..export_request("n") };
    let mut stream = fixture.raw_client().export(request).await.unwrap().into_inner();
    let mut record_count = 0;
    while let Some(message) = stream.message().await.unwrap() {
        record_count += message.idempotency_records.len();
    }
    assert_eq!(record_count, 4);
}
