//! Idempotency keys.

use std::{fs, time::Duration};

use futures_util::future::join_all;
use raincheck::Server;
use raincheck_proto::store::{Check, DeleteRequest, write::Kind};
use raincheck_store::Settings;
use tonic::Code;

use crate::fixture::*;

#[tokio::test]
async fn concurrent_duplicates_apply_once_and_get_same_response() {
    let fixture = Fixture::start().await;
    let calls = (0..200).map(async |call| {
        let request = with_idempotency_key(&(call % 4).to_string(), increment("n", 1));
        fixture.raw_client().increment(request).await.unwrap().into_inner()
    });
    let responses = join_all(calls).await;
    assert!(responses.chunks(4).all(|chunk| chunk == &responses[..4]));
    assert_eq!(fixture.get_text("n").await.unwrap(), "4");
}

#[tokio::test]
async fn idempotency_key_reuse_with_different_request_is_refused() {
    let fixture = Fixture::start().await;
    let mut client = fixture.raw_client();
    client.put(with_idempotency_key("k", put("a", "1"))).await.unwrap();
    for status in [
        client.put(with_idempotency_key("k", put("a", "2"))).await.unwrap_err(),
        client
            .commit(with_idempotency_key("k", commit([Kind::Put(put("a", "1"))])))
            .await
            .unwrap_err(),
    ] {
        assert_eq!(status.code(), Code::InvalidArgument);
        assert!(status.message().starts_with("idempotency-key was already used"));
    }
    assert_eq!(fixture.get_text("a").await.unwrap(), "1");
}

#[tokio::test]
async fn retried_write_requires_idempotency_key() {
    let fixture = Fixture::start().await;
    let mut client = fixture.raw_client();
    const ATTEMPTS: &str = "grpc-previous-rpc-attempts";
    let check = || Kind::Check(Check { key: "a".into(), revision: 0 });
    let writes = commit([check(), Kind::Put(put("a", ""))]);
    let delete = DeleteRequest { key: "a".into(), if_revision: None };
    for status in [
        client.increment(with_header(ATTEMPTS, "1", increment("n", 1))).await.unwrap_err(),
        client.commit(with_header(ATTEMPTS, "2", writes)).await.unwrap_err(),
        client.put(with_header(ATTEMPTS, "1", put("a", ""))).await.unwrap_err(),
        client.delete(with_header(ATTEMPTS, "1", delete)).await.unwrap_err(),
    ] {
        assert_eq!(status.code(), Code::InvalidArgument);
        assert!(status.message().contains("send a unique idempotency-key"));
    }
    client.commit(with_header(ATTEMPTS, "1", commit([check()]))).await.unwrap();
    let mut request = with_idempotency_key("k", increment("n", 1));
    request.metadata_mut().insert(ATTEMPTS, 1.into());
    assert_eq!(client.increment(request).await.unwrap().get_ref().value, 1);
}

#[tokio::test]
async fn idle_store_deletes_expired_records_from_disk() {
    let settings = Settings { retention: Duration::from_secs(1), ..Settings::default() };
    let fixture = Fixture::start_with(Server::builder(), settings, |engine| engine).await;
    let keyspaces_path = fixture.directory.path().join("fjall/keyspaces");
    // An empty placeholder takes the id after that of each dropped keyspace.
    for (expected, keyspace_id) in [(1, "2"), (2, "4")] {
        let sum = fixture
            .raw_client()
            .increment(with_idempotency_key("k", increment("n", 1)))
            .await
            .unwrap();
        assert_eq!(sum.get_ref().value, expected);
        wait_until(async || !fs::exists(keyspaces_path.join(keyspace_id)).unwrap()).await;
        assert_eq!(fs::read_dir(&keyspaces_path).unwrap().count(), 3);
    }
}
