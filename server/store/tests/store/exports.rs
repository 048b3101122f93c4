//! The Export method.

use raincheck_proto::store::{write::Kind, *};
use tokio_stream::StreamExt;
use tonic::{Code, Streaming};

use crate::{fixture::*, storage::Storage, store_process::StoreProcess};

/// At 1 MiB each, these exceed the buffers between the store and a client that does not read.
const LARGE_VALUE_COUNT: usize = 24;

async fn start_with_large_values(storage: &Storage) -> StoreProcess {
    let process = storage.start().await;
    let store = process.store();
    for n in 0..LARGE_VALUE_COUNT {
        store.put(n.to_string(), vec![0; 1 << 20]).await.unwrap();
    }
    process
}

async fn open_export(process: &StoreProcess) -> Streaming<ExportResponse> {
    process.raw_client().export(export_request("")).await.unwrap().into_inner()
}

#[tokio::test]
async fn export_reads_one_snapshot_without_blocking_writes() {
    let fixture = Fixture::start().await;
    let store = &fixture.store;
    let empty = export(fixture.raw_client(), "").await;
    assert!(matches!(&empty[..], [only] if only.entries.is_empty() && only.revision == 0));
    let first = store.put("other", "").await.unwrap();
    for n in 10..30 {
        store.put(format!("dir/{n}"), vec![n; 1 << 20]).await.unwrap();
    }
    let request = export_request("dir/");
    let mut stream = fixture.raw_client().export(request).await.unwrap().into_inner();
    store
        .commit([Kind::Put(put("dir/29", "changed")), Kind::Put(put("dir/30", ""))])
        .await
        .unwrap();
    let mut entries = Vec::new();
    while let Some(message) = stream.message().await.unwrap() {
        assert_eq!(message.revision, first + 20);
        entries.extend(message.entries);
    }
    assert!(entries.iter().map(|entry| entry.value[0]).eq(10..30));
}

#[tokio::test]
async fn export_includes_estimate_on_request() {
    let fixture = Fixture::start().await;
    fixture
        .store
        .commit(["a", "b/1", "b/2", "c"].map(|key| Kind::Put(put(key, ""))))
        .await
        .unwrap();
    assert_eq!(export(fixture.raw_client(), "b/").await[0].estimated_entries, 0);
    // On a slow machine, the count may finish after the only message is sent.
    wait_until(async || {
        let stream = fixture
            .raw_client()
            .export(ExportRequest { estimate: true, ..export_request("b/") })
            .await;
        stream.unwrap().into_inner().message().await.unwrap().unwrap().estimated_entries == 2
    })
    .await;
}

#[tokio::test]
async fn fifth_concurrent_export_is_refused() {
    let storage = Storage::new().await;
    let process = start_with_large_values(&storage).await;
    let mut running = Vec::new();
    for _ in 0..4 {
        running.push(open_export(&process).await);
    }
    assert_eq!(
        process.raw_client().export(export_request("")).await.unwrap_err().code(),
        Code::Unavailable
    );
    running.pop();
    wait_until(async || process.raw_client().export(export_request("none")).await.is_ok()).await;
}

#[tokio::test]
async fn sigterm_ends_a_watch_and_lets_an_export_finish() {
    let storage = Storage::new().await;
    let process = start_with_large_values(&storage).await;
    let export = open_export(&process).await;
    let request = WatchRequest { key: "absent".into(), ..WatchRequest::default() };
    let watch = process.raw_client().watch(request).await.unwrap().into_inner();
    let read_both = async {
        let status = watch.filter_map(Result::err).next().await.unwrap();
        assert_eq!(status.code(), Code::Unavailable);
        export.fold(0, |sum, message| sum + message.unwrap().entries.len()).await
    };
    let (entry_count, ()) = tokio::join!(read_both, process.terminate());
    assert_eq!(entry_count, LARGE_VALUE_COUNT);
}

#[tokio::test]
#[ignore = "needs PostgreSQL"]
async fn stalled_export_keeps_no_transaction_open() {
    let mut storage = Storage::postgres().await;
    let sql = storage.connect_sql().await;
    let name = format!("export-{}", fastrand::u64(..));
    storage.url = storage.url.map(|url| format!("{url}&application_name={name}"));
    let process = start_with_large_values(&storage).await;
    let stalled = open_export(&process).await;
    let open_transactions_sql =
        "SELECT FROM pg_stat_activity WHERE application_name = $1 AND xact_start IS NOT NULL";
    wait_until(async || sql.query(open_transactions_sql, &[&name]).await.unwrap().is_empty()).await;
    let entries = stalled.fold(0, |sum, message| sum + message.unwrap().entries.len()).await;
    assert_eq!(entries, LARGE_VALUE_COUNT);
}
