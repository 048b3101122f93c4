//! `raincheck-store restore`.

use std::fs;

use raincheck_proto::store::{write::Kind, *};
use raincheck_store_common::backup::Writer;
use tempfile::NamedTempFile;
use tokio_stream::StreamExt;

use crate::{
    fixture::*,
    storage::Storage,
    store_process::{StoreProcess, assert_fails_with, create_base_command},
};

fn write_backup(messages: &[ExportResponse]) -> NamedTempFile {
    let mut writer = Writer::new(NamedTempFile::new().unwrap()).unwrap();
    messages.iter().for_each(|message| writer.write(message).unwrap());
    writer.finish().unwrap()
}

async fn run_restore(storage: &Storage, file: &NamedTempFile) {
    let output = storage.create_command().arg("restore").arg(file.path()).output().await.unwrap();
    assert!(output.status.success(), "{output:?}");
}

#[tokio::test]
async fn restore_loads_live_entries_and_repeats_no_revision() {
    let original = Storage::embedded();
    let source = original.start().await;
    let store = source.store();
    for round in 0..3 {
        store
            .commit((0..1000).map(|n| Kind::Put(put(&format!("{round}/\0é{n}"), vec![0, 255]))))
            .await
            .unwrap();
    }
    let mut messages = export(source.raw_client(), "").await;
    let expected: Vec<_> = messages.iter().flat_map(|message| message.entries.clone()).collect();
    let create_lease_entry = |key: &str, ttl_remaining_millis| Entry {
        key: key.into(),
        ttl_remaining_millis,
        ..Entry::default()
    };
    messages[1]
        .entries
        .extend([create_lease_entry("live", 7_200_000), create_lease_entry("past", 60_000)]);
    messages[1].time_millis -= 3_600_000;
    let backup = write_backup(&messages);
    let mut last_revision = store.put("after the backup", "").await.unwrap();

    for _ in 0..2 {
        let storage = Storage::new().await;
        run_restore(&storage, &backup).await;
        let process = storage.start().await;
        let mut entries: Vec<_> = export(process.raw_client(), "")
            .await
            .into_iter()
            .flat_map(|message| message.entries)
            .collect();
        assert!((3_000_000..=3_600_000).contains(&entries.pop().unwrap().ttl_remaining_millis));
        assert_eq!(entries, expected);
        let next = process.store().put("next", "").await.unwrap();
        assert!(std::mem::replace(&mut last_revision, next) < next);
        process.kill().await;
        assert_fails_with(
            storage.create_command().arg("restore").arg(backup.path()),
            "already holds keys",
        )
        .await;
    }
}

#[tokio::test]
async fn retry_after_restore_replays_original_outcome() {
    // Enough commits for their records to span several Export messages.
    const COMMIT_COUNT: usize = 100;
    let original = Storage::new().await;
    let source = original.start().await;
    let run_commits = async |process: &StoreProcess| {
        let mut outcomes = Vec::new();
        for index in 0..COMMIT_COUNT {
            let writes = commit(vec![Kind::Increment(increment("n", 1)); 1000]);
            let response =
                process.raw_client().commit(with_idempotency_key(&index.to_string(), writes)).await;
            outcomes.push(get_last_revision(&response.unwrap().get_ref().results));
        }
        outcomes
    };
    let expected = run_commits(&source).await;
    assert_eq!(export(source.raw_client(), "").await.len(), 1, "records are sent only on request");
    let request = ExportRequest { include_idempotency_records: true, ..export_request("") };
    let stream = source.raw_client().export(request).await.unwrap().into_inner();
    let messages: Vec<_> = stream.map(Result::unwrap).collect().await;
    assert!(messages.len() > 2);

    let storage = Storage::new().await;
    run_restore(&storage, &write_backup(&messages)).await;
    let restored = storage.start().await;
    assert_eq!(run_commits(&restored).await, expected);
    assert_eq!(restored.store().get("n").await.unwrap().unwrap().value, "100000");
}

#[tokio::test]
async fn truncated_or_corrupt_backup_loads_nothing() {
    let messages = ["a", "b", "c"].map(|key| ExportResponse {
        entries: vec![Entry { key: key.into(), revision: 1, ..Entry::default() }],
        revision: 3,
        ..ExportResponse::default()
    });
    let backup = write_backup(&messages);
    let storage = Storage::new().await;
    let complete = fs::read(&backup).unwrap();
    let mut corrupt = complete.clone();
    corrupt[complete.len() - 22] ^= 1;
    for (content, cause) in [
        (&complete[..complete.len() - 12], "truncated"),
        (&corrupt, "corrupt"),
        (b"key,value\n", "not a backup"),
    ] {
        fs::write(&backup, content).unwrap();
        assert_fails_with(storage.create_command().arg("restore").arg(backup.path()), cause).await;
    }
    let process = storage.start().await;
    assert_eq!(process.store().list(list_request("")).await.unwrap(), ListResponse::default());
    process.kill().await;
    fs::write(&backup, complete).unwrap();
    run_restore(&storage, &backup).await;
}

#[tokio::test]
async fn highest_priority_setting_source_selects_storage() {
    // The scheme is rejected before any connection is attempted.
    const URL: &str = "other://";
    let entries = vec![Entry { key: "a".into(), revision: 1, ..Entry::default() }];
    let backup = write_backup(&[ExportResponse { entries, ..ExportResponse::default() }]);
    let directory = tempfile::tempdir().unwrap();
    let create_restore_command = |config: &str, leading_args: &[&str], trailing_args: &[&str]| {
        fs::write(directory.path().join("rc.toml"), config).unwrap();
        let mut command = create_base_command();
        command.current_dir(&directory).arg("--config=rc.toml").args(leading_args);
        command.arg("restore").arg(backup.path()).args(trailing_args);
        command
    };
    let in_file = format!("postgres = '{URL}'");
    let flag = format!("--postgres={URL}");

    let assert_restores = async |command: &mut tokio::process::Command, data: &str| {
        let output = command.output().await.unwrap();
        assert!(output.status.success(), "{output:?}");
        let process = StoreProcess::start(&directory.path().join(data)).await;
        assert!(process.store().get("a").await.unwrap().is_some());
    };
    assert_restores(&mut create_restore_command(&in_file, &[], &["--data-dir=a"]), "a").await;
    assert_restores(create_restore_command(&in_file, &[], &[]).env("RAINCHECK_DATA_DIR", "b"), "b")
        .await;
    assert_restores(
        create_restore_command("", &[], &["--data-dir=c"]).env("RAINCHECK_POSTGRES", URL),
        "c",
    )
    .await;
    assert_fails_with(
        &mut create_restore_command("data-dir = 'd'", &[&flag], &[]),
        "expected a URL",
    )
    .await;

    assert_fails_with(
        &mut create_restore_command("", &[&flag], &["--data-dir=e"]),
        "cannot be used with",
    )
    .await;
    let both = format!("{in_file}\ndata-dir = 'f'");
    assert_fails_with(
        &mut create_restore_command(&both, &[], &[]),
        "rc.toml: --postgres cannot be used with",
    )
    .await;
}
