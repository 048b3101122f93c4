//! No revision is issued twice, even by storage that is new or was rewound.

use raincheck_proto::store::WaitRequest;
use tokio::process::Command;

use crate::{fixture::*, storage::Storage};

#[tokio::test]
async fn new_storage_continues_after_an_earlier_store() {
    let mut last_revision = 0;
    for _ in 0..2 {
        let storage = Storage::new().await;
        let revision = storage.start().await.store().put("lock", "").await.unwrap();
        assert!(revision > last_revision);
        last_revision = revision;
    }
}

#[tokio::test]
async fn copy_of_a_data_directory_continues_after_the_original() {
    let original = Storage::embedded();
    let copy = Storage::embedded();
    original.start().await.terminate().await;
    let mut cp = Command::new("cp");
    cp.arg("-a").arg(original.directory.path().join(".")).arg(copy.directory.path());
    assert!(cp.status().await.unwrap().success());
    let lost_revision = original.start().await.store().put("dir/lost", "").await.unwrap();

    let process = copy.start().await;
    assert!(process.store().put("other", "").await.unwrap() > lost_revision);
    let key = "dir/".into();
    let wait = WaitRequest { key, prefix: true, known_revision: lost_revision, max_wait_millis: 1 };
    assert!(process.store().wait(wait).await.unwrap().changed);
}

#[tokio::test]
#[ignore = "needs PostgreSQL"]
async fn database_rewound_under_a_running_replica_repeats_no_revision() {
    let storage = Storage::postgres().await;
    let replica = storage.start().await;
    let store = replica.store();
    let kept_revision = store.put("a", "").await.unwrap();
    let lost_revision = store.put_if("lock", "first", 0).await.unwrap();
    let rewind = format!(
        "UPDATE raincheck_head SET revision = {kept_revision};
         DELETE FROM raincheck_entries WHERE revision > {kept_revision};
         DELETE FROM raincheck_changes WHERE last_revision > {kept_revision}"
    );
    storage.connect_sql().await.batch_execute(&rewind).await.unwrap();
    assert!(store.put_if("lock", "second", 0).await.unwrap() > lost_revision);
    wait_until(async || replica.get_admin_status("/readyz").await == 200).await;
}

#[tokio::test]
#[ignore = "needs PostgreSQL"]
async fn watch_learns_of_a_rewind_that_another_replica_has_written_past() {
    let storage = Storage::postgres().await;
    let replica = storage.start().await;
    let store = replica.store();
    let kept_revision = store.put("a", "").await.unwrap();
    let mut watch = store.watch(watch_request("")).await.unwrap();
    store.put("lost", "").await.unwrap();
    read_events(&mut watch, 1).await;
    // One transaction, so that no poll comes between the rewind and the later batch.
    let later_revision = kept_revision + 1_000_000;
    let rewind_and_write = format!(
        "UPDATE raincheck_head SET revision = {later_revision};
         UPDATE raincheck_changes SET last_revision = {later_revision}
         WHERE last_revision > {kept_revision}"
    );
    storage.connect_sql().await.batch_execute(&rewind_and_write).await.unwrap();
    let status = with_timeout(watch.next_update()).await.unwrap_err();
    assert_eq!(status.code(), tonic::Code::OutOfRange);
}
