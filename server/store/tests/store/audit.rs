//! The audit log.

use std::{fs, path::Path};

use raincheck_proto::store::write::Kind;
use serde_json::{Value, json};
use tonic::Code;

use crate::{
    access::{PRINCIPALS, start_with_files, with_ann_token},
    fixture::*,
    storage::Storage,
};

fn read_last_record(path: &Path) -> Value {
    serde_json::from_str(fs::read_to_string(path).unwrap().lines().last().unwrap()).unwrap()
}

#[tokio::test]
async fn audit_record_precedes_response_and_names_requester() {
    let storage = Storage::new().await;
    let process =
        start_with_files(&storage, &[("access", PRINCIPALS), ("audit-log", "{\"torn")]).await;
    let path = storage.directory.path().join("audit-log");
    let mut client = process.raw_client();
    let writes = [Kind::Put(put("ann/\n\"", "secret")), Kind::Increment(increment("ann/n", 1))];
    client.commit(with_ann_token(commit(writes))).await.unwrap();
    let line = read_last_record(&path);
    assert_eq!(line["writes"], json!([{ "put": "ann/\n\"" }, { "increment": "ann/n" }]));
    assert_eq!((&line["principal"], &line["allowed"]), (&json!("ann"), &json!(true)));
    assert!(line["peer"].as_str().unwrap().starts_with("127.0.0.1:"));
    assert!(!["secret", "ann-token"].iter().any(|word| line.to_string().contains(word)));

    fs::rename(&path, path.with_extension("1")).unwrap();
    client.put(with_ann_token(put("bob/a", ""))).await.unwrap_err();
    assert_eq!(read_last_record(&path)["allowed"], false);
}

#[tokio::test]
async fn unwritable_audit_log_blocks_writes_and_loses_no_record() {
    let storage = Storage::new().await;
    let process = start_with_files(&storage, &[("audit-log", "")]).await;
    let path = storage.directory.path().join("audit-log");
    let mut client = process.raw_client();
    fs::remove_file(&path).and_then(|()| fs::create_dir(&path)).unwrap();
    assert_eq!(client.put(put("unconfirmed", "")).await.unwrap_err().code(), Code::Unknown);
    assert_eq!(client.put(put("refused", "")).await.unwrap_err().code(), Code::Unavailable);
    fs::remove_dir(&path).unwrap();
    wait_until(async || client.put(put("later", "")).await.is_ok()).await;
    let log = fs::read_to_string(&path).unwrap();
    assert_eq!(
        ["unconfirmed", "refused", "later"].map(|key| log.contains(key)),
        [true, false, true]
    );
    assert_eq!(process.store().get("refused").await.unwrap(), None);
}

#[tokio::test]
async fn audit_record_keeps_its_json_field_names() {
    let storage = Storage::new().await;
    let process = start_with_files(&storage, &[("audit-log", "")]).await;
    let writes = [
        Kind::Check(raincheck_proto::store::Check { key: "a".into(), revision: 0 }),
        Kind::Put(put("b", "")),
        Kind::Increment(increment("c", 1)),
        Kind::Delete(raincheck_proto::store::DeleteRequest { key: "d".into(), if_revision: None }),
        get("e"),
        Kind::DeletePrefix(delete_prefix("f")),
        Kind::Renew(renewal("g", 1)),
    ];
    process.raw_client().commit(commit(writes)).await.unwrap();
    let record = read_last_record(&storage.directory.path().join("audit-log"));
    let expected = json!({
        "time": record["time"].as_str().unwrap(),
        "principal": null,
        "peer": record["peer"].as_str().unwrap(),
        "allowed": true,
        "writes": [{ "check": "a" }, { "put": "b" }, { "increment": "c" },
            { "delete": "d" }, { "get": "e" }, { "delete_prefix": "f" }, { "renew": "g" }],
    });
    assert_eq!(record, expected);
}
