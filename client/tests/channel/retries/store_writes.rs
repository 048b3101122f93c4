//! Retries of writes to the store, which rejects a possible duplicate that has no idempotency key.

use std::collections::HashSet;

use raincheck::Limits;
use raincheck_client::{
    Channel, ServiceConfig,
    store::{
        SERVICE_CONFIG, Store,
        proto::{store_service_client::StoreServiceClient, write::Kind, *},
    },
};
use raincheck_store::{Settings, engine::Embedded};
use tokio_stream::wrappers::TcpListenerStream;
use tonic::Code;

use crate::mock_server::{MockAction, MockServer, ReservedPort, UNAVAILABLE};

#[tokio::test]
async fn unkeyed_writes_succeed_after_refusals() {
    let directory = tempfile::tempdir().unwrap();
    let quotas = vec!["rate=2/s,burst=1".parse().unwrap()];
    let server = raincheck::Server::builder().limits(Limits { quotas, ..Limits::default() });
    let engine = Embedded::open(directory.path().join("data")).unwrap();
    let server = raincheck_store::add_to(server, engine, Settings::default()).unwrap();
    let listener = ReservedPort::new().listen();
    let target = listener.local_addr().unwrap().to_string();
    let incoming = TcpListenerStream::new(listener);
    tokio::spawn(server.serve_with_incoming_shutdown(incoming, std::future::pending()));

    let config = ServiceConfig::from_json(SERVICE_CONFIG).unwrap();
    let channel = Channel::builder(&target).service_config(config).build().unwrap();
    let [mut put, mut delete, mut increment, mut commit] =
        std::array::repeat(StoreServiceClient::new(channel.clone()));
    let increment_request =
        |key: &str| IncrementRequest { key: key.into(), delta: 1, ..IncrementRequest::default() };
    let writes = vec![Write { kind: Some(Kind::Increment(increment_request("d"))) }];
    // The quota admits one write at a time, and refuses the others.
    tokio::try_join!(
        put.put(PutRequest { key: "a".into(), ..PutRequest::default() }),
        delete.delete(DeleteRequest { key: "b".into(), if_revision: None }),
        increment.increment(increment_request("c")),
        commit.commit(CommitRequest { writes }),
    )
    .unwrap();
    assert!(channel.stats().attempts > 4, "{channel:?}");
}

#[tokio::test]
async fn typed_client_sends_one_key_for_each_write() {
    let server = MockServer::start(&[UNAVAILABLE, MockAction::Fail(Code::Aborted, &[])].repeat(4));
    let store = Store::new(&server.target()).unwrap();
    store.put("a", "b").await.unwrap_err();
    store.delete("a").await.unwrap_err();
    store.increment("a", 1).await.unwrap_err();
    store.commit([]).await.unwrap_err();
    let keys = server.header_values("idempotency-key");
    assert!(keys.chunks(2).all(|pair| !pair[0].is_empty() && pair[0] == pair[1]), "{keys:?}");
    assert_eq!(HashSet::<_>::from_iter(keys).len(), 4);
}
