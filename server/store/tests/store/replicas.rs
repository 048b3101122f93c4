//! Replicas on one PostgreSQL database, and its outages.

use std::time::Duration;

use futures_util::future::join_all;
use raincheck_proto::store::{write::Kind, *};
use tonic::Code;

use crate::{
    fault_proxy::{FaultProxy, ProxyMode},
    fixture::*,
    storage::Storage,
    store_process::{assert_fails_with, create_command_with},
};

#[tokio::test]
#[ignore = "needs PostgreSQL"]
async fn concurrently_started_replicas_share_keys_records_waits_and_expiry() {
    let storage = Storage::postgres().await;
    let mut replicas = join_all([(); 3].map(|()| storage.start())).await;
    let duplicates = replicas.iter().cycle().take(90).zip(0..).map(async |(replica, call)| {
        let request = with_idempotency_key(&(call % 10).to_string(), increment("n", 1));
        replica.raw_client().increment(request).await.unwrap();
    });
    join_all(duplicates).await;
    let first = replicas[0].store();
    let second = replicas[1].store();
    assert_eq!(second.get("n").await.unwrap().unwrap().value, "10");

    let wait = |key: &str, known_revision, max_wait_millis, prefix| {
        second.wait(WaitRequest { key: key.into(), known_revision, max_wait_millis, prefix })
    };
    // Each replica's first change makes the revision jump, which may wake any wait.
    first.put("n", "").await.unwrap();
    let before = second.put("n", "").await.unwrap();
    let (by_key, by_prefix, _) =
        tokio::join!(wait("a/1", 0, 0, false), wait("a/", before, 0, true), first.put("a/1", ""));
    assert!(by_key.unwrap().changed && by_prefix.unwrap().changed);
    first.delete("a/1").await.unwrap();
    assert!(wait("a/", before + 1, 1, true).await.unwrap().changed);
    assert!(!wait("b/", before, 1, true).await.unwrap().changed);

    // Another replica must delete the lease, since the one that wrote it is killed.
    let lease = Kind::Put(PutRequest { ttl_millis: 300, ..put("lease", "") });
    let lease_revision = get_last_revision(&first.commit([lease]).await.unwrap());
    replicas.remove(0).kill().await;
    wait_until(async || {
        second.list(list_request("other")).await.unwrap().revision > lease_revision
    })
    .await;
}

#[tokio::test]
#[ignore = "needs PostgreSQL"]
async fn calls_fail_fast_during_outage_and_succeed_after_recovery() {
    let storage = Storage::postgres().await;
    let proxy = FaultProxy::start(&storage).await;
    let replica = proxy.start_replica().await;
    for outage in [ProxyMode::Disconnect, ProxyMode::Blackhole] {
        proxy.set_mode(outage);
        wait_until(async || replica.get_admin_status("/readyz").await == 503).await;
        assert_eq!(replica.get_admin_status("/healthz").await, 200);
        for _ in 0..20 {
            let mut client = replica.raw_client();
            let calls = async {
                let get = client.get(GetRequest { key: "a".into() }).await.unwrap_err();
                [
                    get,
                    client.list(list_request("")).await.unwrap_err(),
                    client.put(put("a", "")).await.unwrap_err(),
                ]
            };
            // Shorter than the pool's operation timeout, so the calls must fail without waiting.
            let refusals = tokio::time::timeout(Duration::from_secs(10), calls).await.unwrap();
            assert_eq!(refusals.map(|status| status.code()), [Code::Unavailable; 3]);
        }
        proxy.set_mode(ProxyMode::Forward);
        wait_until(async || replica.get_admin_status("/readyz").await == 200).await;
        replica.raw_client().put(put("a", "")).await.unwrap();
    }
}

#[tokio::test]
#[ignore = "needs PostgreSQL"]
async fn commit_with_lost_response_is_not_repeated() {
    let storage = Storage::postgres().await;
    let proxy = FaultProxy::start(&storage).await;
    let replica = proxy.start_replica().await;
    let mut client = replica.raw_client();
    proxy.set_mode(ProxyMode::DropCommitResponse);
    assert_eq!(client.increment(increment("n", 1)).await.unwrap_err().code(), Code::Unknown);
    proxy.set_mode(ProxyMode::DropCommitResponse);
    let create_request = || with_idempotency_key("k", increment("n", 1));
    assert_eq!(client.increment(create_request()).await.unwrap_err().code(), Code::Unavailable);
    assert_eq!(client.increment(create_request()).await.unwrap().get_ref().value, 2);
}

#[tokio::test]
#[ignore = "needs PostgreSQL"]
async fn replica_partitioned_mid_write_loses_lock() {
    let storage = Storage::postgres().await;
    let proxy = FaultProxy::start(&storage).await;
    let partitioned = proxy.start_replica().await;
    let other = storage.start().await;
    proxy.set_mode(ProxyMode::StallMidWrite);
    let mut client = partitioned.raw_client();
    let (unconfirmed, next) = tokio::join!(client.put(put("a", "")), async {
        wait_until(async || proxy.has_mode(ProxyMode::Blackhole)).await;
        other.store().put("b", "").await
    });
    next.unwrap();
    assert_eq!(unconfirmed.unwrap_err().code(), Code::Unknown);
    assert_eq!(other.store().get("a").await.unwrap(), None);
}

#[tokio::test]
#[ignore = "needs PostgreSQL"]
async fn replica_hung_mid_read_loses_lock() {
    let storage = Storage::postgres().await;
    let other = storage.start().await;
    let hung_session = storage.connect_sql().await;
    hung_session.batch_execute("BEGIN; SELECT FROM raincheck_head FOR UPDATE").await.unwrap();
    let large = "SELECT repeat('x', 100000) FROM generate_series(1, $1)";
    let _unread = hung_session.query_raw(large, [10_000]).await.unwrap();
    other.store().put("a", "").await.unwrap();
}

#[tokio::test]
#[ignore = "needs PostgreSQL"]
async fn idle_connections_close_after_one_times_out() {
    let storage = Storage::postgres().await;
    let proxy = FaultProxy::start(&storage).await;
    let replica = proxy.start_replica().await;
    let list = async || replica.raw_client().list(list_request("")).await.unwrap();
    while proxy.connection_count() < 5 {
        join_all((0..20).map(|_| list())).await;
    }
    proxy.set_mode(ProxyMode::BlackholeExisting);
    let previous_count = proxy.connection_count();
    wait_until(async || proxy.connection_count() > previous_count).await;
    list().await;
}

#[tokio::test]
#[ignore = "needs PostgreSQL"]
async fn write_rejected_by_database_returns_unavailable() {
    let storage = Storage::postgres().await;
    let replica = storage.start().await;
    let full = "ALTER TABLE raincheck_entries ADD CONSTRAINT full_disk CHECK (key <> 'a')";
    storage.connect_sql().await.batch_execute(full).await.unwrap();
    let refused = replica.raw_client().put(put("a", "secret")).await.unwrap_err();
    assert_eq!(refused.code(), Code::Unavailable);
    assert!(refused.message().ends_with("\"full_disk\""), "{refused}");
    replica.store().put("b", "").await.unwrap();
    assert_eq!(replica.store().get("a").await.unwrap(), None);
}

#[tokio::test]
#[ignore = "needs PostgreSQL"]
async fn expired_records_and_old_changes_and_versions_are_deleted() {
    let storage = Storage::postgres().await;
    let mut command = storage.create_command();
    let replica =
        crate::store_process::StoreProcess::spawn(command.arg("--idempotency-retention=1s")).await;
    let store = replica.store();
    store.commit(["a", "b"].map(|key| Kind::Put(put(key, "")))).await.unwrap();
    store.list(ListRequest { page_size: 1, ..list_request("") }).await.unwrap();
    for _ in 0..70 {
        store.put("a", vec![0; 1 << 20]).await.unwrap();
    }
    let sql = storage.connect_sql().await;
    let count = async |table| {
        sql.query_one(&format!("SELECT count(*) FROM {table}"), &[]).await.unwrap().get::<_, i64>(0)
    };
    wait_until(async || {
        count("raincheck_records").await == 0
            && count("raincheck_changes").await == 64
            && count("raincheck_versions").await == 64
    })
    .await;
}

#[tokio::test]
#[ignore = "needs PostgreSQL"]
async fn newer_schema_is_refused() {
    let storage = Storage::postgres().await;
    storage.start().await.kill().await;
    storage
        .connect_sql()
        .await
        .batch_execute("UPDATE raincheck_schema SET version = 99")
        .await
        .unwrap();
    assert_fails_with(&mut storage.create_command(), "its schema has version 99").await;
}

#[tokio::test]
#[ignore = "needs PostgreSQL"]
async fn migration_lock_timeout_fails_startup() {
    // The lock covers a whole database, so this test needs its own.
    let storage = Storage::postgres_database().await;
    let holder = storage.connect_sql().await;
    holder.batch_execute("SELECT pg_advisory_lock(8241984707309495651)").await.unwrap();
    assert_fails_with(&mut storage.create_command(), "no response within 15s").await;
}

#[tokio::test]
async fn invalid_url_error_omits_password() {
    for (url, cause) in [
        ("mysql://ann:sesame@127.0.0.1", "expected a URL"),
        ("postgres://ann:sesame@127.0.0.1/?sslmode=on", "sslmode must be"),
        ("postgres://ann:sesame@127.0.0.1/?colour=red", "colour"),
        ("postgres://ann:sesame@127.0.0.1/?sslrootcert=missing.pem", "missing.pem"),
    ] {
        assert!(
            !assert_fails_with(&mut create_command_with("--postgres", url), cause)
                .await
                .contains("sesame")
        );
    }
}
