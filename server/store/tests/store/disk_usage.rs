//! The embedded engine frees the disk space of dead data, even when it is idle.

use std::{fs, path::Path};

use futures_util::future::join_all;
use raincheck_proto::store::write::Kind;
use raincheck_store::engine::Embedded;

use crate::{fixture::*, storage::Storage};

/// Ignores a file that the store deletes meanwhile.
fn measure_bytes(path: &Path) -> u64 {
    match fs::read_dir(path) {
        Ok(entries) => entries.flatten().map(|entry| measure_bytes(&entry.path())).sum(),
        Err(_) => path.metadata().map_or(0, |metadata| metadata.len()),
    }
}

#[tokio::test]
async fn idle_store_frees_deleted_and_overwritten_values() {
    let cases =
        [(1 << 20, "delete"), (1 << 20, "overwrite"), (4000, "overwrite"), (1800, "delete")];
    let checks = cases.map(async |(value_bytes, operation)| {
        let storage = Storage::embedded();
        let process = storage.start().await;
        let store = process.store();
        let measure_mebibytes =
            || measure_bytes(&storage.directory.path().join("fjall/keyspaces")) >> 20;
        let value = create_random_value(value_bytes);
        store.put("kept", value.clone()).await.unwrap();
        // With the smallest values, there are enough keys for a bulk delete.
        let keys: Vec<_> =
            (0..(18 << 20) / value_bytes).map(|index| format!("dir/{index}")).collect();
        let put_all = async |value: bytes::Bytes| {
            for keys in keys.chunks((1 << 20) / value_bytes) {
                store
                    .commit(keys.iter().map(|key| Kind::Put(put(key, value.clone()))))
                    .await
                    .unwrap();
            }
        };
        put_all(value.clone()).await;
        wait_until(async || measure_mebibytes() >= 8).await;
        match operation {
            "delete" => _ = store.delete_prefix("dir/").await.unwrap(),
            _ => put_all("".into()).await,
        }
        wait_until(async || measure_mebibytes() < 4).await;
        process.kill().await;
        assert!(Embedded::verify(&storage.directory).unwrap().is_empty());
        assert_eq!(storage.start().await.store().get("kept").await.unwrap().unwrap().value, value);
    });
    join_all(checks).await;
}
