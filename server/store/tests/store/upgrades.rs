//! Data that an earlier release stored opens completely.

use std::path::{Path, PathBuf};

use tokio::process::Command;

use crate::{fixture::*, storage::Storage, store_process::StoreProcess};

pub(crate) const LAST_REVISION: u64 = 27;

pub(crate) fn get_fixture_path(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/fixtures/format-1").join(name)
}

async fn assert_entries(process: &StoreProcess) {
    let entries = process.store().list(list_request("")).await.unwrap().entries;
    let actual = entries.iter().map(|entry| (&*entry.key, entry.revision, &entry.value[..]));
    let expected: [(_, _, &[u8]); _] = [
        ("balance", 4, b"100"),
        ("binary", 26, &[0, 255]),
        ("flushed", 25, b"new"),
        ("lease", 27, b"owner"),
        ("text/é", 2, b"plain"),
    ];
    assert_eq!(actual.collect::<Vec<_>>(), expected);
    let expiring = entries.iter().filter(|entry| entry.ttl_remaining_millis > 0);
    assert_eq!(expiring.map(|entry| &*entry.key).collect::<Vec<_>>(), ["lease"]);
}

/// The second start reads the data as the migration and a later write left it.
async fn assert_opens_twice(storage: &Storage) {
    for _ in 0..2 {
        let process = storage.start().await;
        assert_entries(&process).await;
        let retry = with_idempotency_key("payment-1", increment("balance", 100));
        let replayed = process.raw_client().increment(retry).await.unwrap().into_inner();
        assert_eq!((replayed.value, replayed.revision), (100, 4));
        assert!(process.store().put("new", "").await.unwrap() > LAST_REVISION);
        process.store().delete("new").await.unwrap();
        process.kill().await;
    }
}

#[tokio::test]
async fn format_1_data_directory_opens() {
    let storage = Storage::embedded();
    let mut tar = Command::new("tar");
    tar.arg("-xzmf").arg(get_fixture_path("data-directory.tar.gz")).current_dir(&storage.directory);
    assert!(tar.status().await.unwrap().success());
    assert_opens_twice(&storage).await;
}

#[tokio::test]
#[ignore = "needs PostgreSQL"]
async fn format_1_database_opens_under_a_publication() {
    let storage = Storage::postgres_database().await;
    let dump = std::fs::read_to_string(get_fixture_path("postgres.sql")).unwrap();
    let script = dump + "CREATE PUBLICATION everything FOR ALL TABLES";
    storage.connect_sql().await.batch_execute(&script).await.unwrap();
    assert_opens_twice(&storage).await;
}

#[tokio::test]
async fn format_1_backup_restores() {
    let storage = Storage::new().await;
    let mut restore = storage.create_command();
    let output = restore.arg("restore").arg(get_fixture_path("store.backup")).output().await;
    assert!(output.as_ref().unwrap().status.success(), "{output:?}");
    assert_entries(&storage.start().await).await;
}
