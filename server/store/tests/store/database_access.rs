//! How a replica connects to its PostgreSQL database, and what it reports when it cannot.

use std::fs;

use tokio::net::TcpListener;

use crate::{
    fixture::*,
    storage::Storage,
    store_process::{StoreProcess, assert_fails_with, create_command_with},
};

async fn wait_for_readiness(replica: &StoreProcess, expected_status: u16) {
    wait_until(async || replica.get_admin_status("/readyz").await == expected_status).await;
}

#[tokio::test]
#[ignore = "needs PostgreSQL"]
async fn unresponsive_first_host_is_skipped() {
    let mut storage = Storage::postgres().await;
    let unresponsive = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let hosts = format!("@{},", unresponsive.local_addr().unwrap());
    storage.url = storage.url.map(|url| url.replace('@', &hosts));
    storage.start().await.store().put("a", "").await.unwrap();
}

#[tokio::test]
#[ignore = "needs PostgreSQL"]
async fn schemas_separate_stores_under_a_publication() {
    let storage = Storage::postgres_database().await;
    let publish = "CREATE PUBLICATION everything FOR ALL TABLES";
    storage.connect_sql().await.batch_execute(publish).await.unwrap();
    for schema in ["raincheck_first", "Second-one"] {
        let replica =
            StoreProcess::spawn(storage.create_command().args(["--postgres-schema", schema])).await;
        replica.store().put_if("key", schema, 0).await.unwrap();
    }
    assert_fails_with(
        storage.create_command().arg("--postgres-schema=a\"b"),
        "must be 1 to 63 ASCII",
    )
    .await;
}

#[tokio::test]
#[ignore = "needs PostgreSQL"]
async fn readiness_follows_privileges_and_a_rotated_url_file() {
    let storage = Storage::postgres_database().await;
    let sql = storage.connect_sql().await;
    let old_role = format!("role_{}", fastrand::u64(..));
    let new_role = format!("role_{}", fastrand::u64(..));
    let create_roles = format!(
        "CREATE ROLE {old_role} LOGIN; CREATE ROLE {new_role} LOGIN IN ROLE {old_role};
         GRANT CREATE ON SCHEMA public TO {old_role}"
    );
    sql.batch_execute(&create_roles).await.unwrap();
    let url_file = storage.directory.path().join("url");
    let write_url = |role: &str| {
        let url = storage.url.as_ref().unwrap().replace("tests@", &format!("{role}@"));
        fs::write(&url_file, format!("\u{feff}{url}\r\n")).unwrap();
    };
    write_url(&old_role);
    let replica = StoreProcess::spawn(&mut create_command_with("--postgres-file", &url_file)).await;

    for (statement, expected_status) in [
        (format!("REVOKE UPDATE ON raincheck_head FROM {old_role}"), 503),
        (format!("GRANT UPDATE ON raincheck_head TO {old_role}"), 200),
    ] {
        sql.batch_execute(&statement).await.unwrap();
        wait_for_readiness(&replica, expected_status).await;
    }

    // Open connections still work, so only a call that needs a new one reveals this.
    sql.batch_execute(&format!("ALTER ROLE {old_role} NOLOGIN")).await.unwrap();
    wait_until(async || {
        let calls = (0..20).map(async |_| replica.raw_client().list(list_request("")).await);
        futures_util::future::join_all(calls).await;
        replica.get_admin_status("/readyz").await == 503
    })
    .await;
    write_url(&new_role);
    wait_for_readiness(&replica, 200).await;
    replica.store().put("a", "").await.unwrap();
}

#[tokio::test]
async fn security_variable_is_never_ignored() {
    for (variable, value, expected) in [
        ("PGSSLMODE", "on", "sslmode must be"),
        ("PGSSLROOTCERT", "missing.pem", "missing.pem"),
        ("PGSSLCRL", "revoked.pem", "sslcrl (PGSSLCRL) is not supported"),
    ] {
        let mut command = create_command_with("--postgres", "postgres://ann@127.0.0.1/store");
        assert_fails_with(command.env(variable, value), expected).await;
    }
}
