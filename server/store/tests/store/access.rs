//! Authentication and authorization, tested through the binary and its configuration files.

use std::{fs, os::fd::OwnedFd, path::Path};

use raincheck_proto::store::{store_service_client::StoreServiceClient, write::Kind, *};
use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, IsCa, KeyPair};
use tonic::{
    Code, Request,
    transport::{Certificate, ClientTlsConfig, Endpoint, Identity},
};

use crate::{
    fixture::*,
    storage::Storage,
    store_process::{StoreProcess, assert_fails_with},
};

pub(crate) const PRINCIPALS: &str = r#"
    [principals.ann]
    token = "ann-token"
    read = "shared/"
    write = "ann/"

    [principals.bob]
    token = "bob-token"
    write = ""
"#;

pub(crate) fn with_token<M>(token: &str, mut request: Request<M>) -> Request<M> {
    request.metadata_mut().insert("authorization", format!("Bearer {token}").parse().unwrap());
    request
}

pub(crate) fn with_ann_token<M>(message: M) -> Request<M> {
    with_token("ann-token", Request::new(message))
}

/// Starts a store. Each `(flag, content)` pair is written to a file, whose path is passed as
/// `--flag`.
pub(crate) async fn start_with_files(storage: &Storage, files: &[(&str, &str)]) -> StoreProcess {
    let mut command = storage.create_command();
    for (flag, content) in files {
        let path = storage.directory.path().join(flag);
        fs::write(&path, content).unwrap();
        command.arg(format!("--{flag}")).arg(path);
    }
    StoreProcess::spawn(&mut command).await
}

#[tokio::test]
async fn every_method_enforces_principal_prefixes() {
    let storage = Storage::new().await;
    let process = start_with_files(&storage, &[("access", PRINCIPALS)]).await;
    let mut client = process.raw_client();
    for (key, may_read, may_write) in [
        ("ann/a", true, true),
        ("shared/a", true, false),
        ("bob/a", false, false),
        ("ann", false, false),
    ] {
        let wait =
            |prefix| WaitRequest { key: key.into(), prefix, max_wait_millis: 1, known_revision: 0 };
        let check = Kind::Check(Check { key: key.into(), revision: 0 });
        let reads = [
            client.get(with_ann_token(GetRequest { key: key.into() })).await.err(),
            client.list(with_ann_token(list_request(key))).await.err(),
            client.wait(with_ann_token(wait(false))).await.err(),
            client.wait(with_ann_token(wait(true))).await.err(),
            client.export(with_ann_token(export_request(key))).await.err(),
            client.commit(with_ann_token(commit([check]))).await.err(),
            client.commit(with_ann_token(commit([get(key)]))).await.err(),
            client.watch(with_ann_token(watch_request(key))).await.err(),
        ];
        let renewals = vec![renewal(key, 1000)];
        let lock = LockRequest { key: key.into(), ttl_millis: 1000, ..LockRequest::default() };
        let writes = [
            client.lock(with_ann_token(lock)).await.err(),
            client.renew(with_ann_token(RenewRequest { renewals })).await.err(),
            client.delete_prefix(with_ann_token(delete_prefix(key))).await.err(),
            client.put(with_ann_token(put(key, "1"))).await.err(),
            client.increment(with_ann_token(increment(key, 1))).await.err(),
            client
                .delete(with_ann_token(DeleteRequest { key: key.into(), if_revision: None }))
                .await
                .err(),
            client
                .commit(with_ann_token(commit(["ann/b", key].map(|key| Kind::Put(put(key, ""))))))
                .await
                .err(),
        ];
        let is_allowed = |error: Option<tonic::Status>| {
            error.is_none_or(|status| status.code() != Code::PermissionDenied)
        };
        assert_eq!(reads.map(is_allowed), [may_read; 8], "{key}");
        assert_eq!(writes.map(is_allowed), [may_write; 7], "{key}");
    }
    assert_eq!(
        client.list(with_ann_token(list_request(""))).await.unwrap_err().code(),
        Code::PermissionDenied
    );
    assert_eq!(client.list(list_request("ann/")).await.unwrap_err().code(), Code::Unauthenticated);
    let all = client
        .list(with_token("bob-token", Request::new(list_request(""))))
        .await
        .unwrap()
        .into_inner();
    assert_eq!(all.entries.len(), 2);
}

#[tokio::test]
async fn idempotency_keys_are_scoped_to_principal() {
    let storage = Storage::new().await;
    let process = start_with_files(&storage, &[("access", PRINCIPALS)]).await;
    for (token, expected) in [("ann-token", 1), ("bob-token", 2), ("ann-token", 1)] {
        let sum = process
            .raw_client()
            .increment(with_token(token, with_idempotency_key("k", increment("ann/n", 1))))
            .await;
        assert_eq!(sum.unwrap().get_ref().value, expected);
    }
}

#[tokio::test]
async fn export_of_other_principals_records_requires_full_read_access() {
    let storage = Storage::new().await;
    let process = start_with_files(&storage, &[("access", PRINCIPALS)]).await;
    for token in ["ann-token", "bob-token"] {
        process
            .raw_client()
            .put(with_token(token, with_idempotency_key("k", put("ann/a", ""))))
            .await
            .unwrap();
    }
    for (token, expected_count) in [("ann-token", 1), ("bob-token", 2)] {
        let request = ExportRequest { include_idempotency_records: true, ..export_request("ann/") };
        let stream =
            process.raw_client().export(with_token(token, Request::new(request))).await.unwrap();
        let mut stream = stream.into_inner();
        let mut record_count = 0;
        while let Some(message) = stream.message().await.unwrap() {
            record_count += message.idempotency_records.len();
        }
        assert_eq!(record_count, expected_count, "{token}");
    }
}

#[tokio::test]
async fn read_only_principal_creates_no_idempotency_record() {
    let storage = Storage::new().await;
    let principals = format!("{PRINCIPALS}\n[principals.eve]\ntoken = 'eve-token'\nread = ''");
    let process = start_with_files(&storage, &[("access", &principals)]).await;
    let check = Kind::Check(Check { key: "ann/a".into(), revision: 0 });
    // Reuse of a key with a different request is detected only if a record was stored.
    for (token, is_recorded) in [("eve-token", false), ("ann-token", true)] {
        process
            .raw_client()
            .commit(with_token(token, with_idempotency_key("k", commit([]))))
            .await
            .unwrap();
        let other = process
            .raw_client()
            .commit(with_token(token, with_idempotency_key("k", commit([check.clone()]))))
            .await;
        assert_eq!(other.is_err(), is_recorded, "{token}");
    }
}

#[tokio::test]
async fn public_systemd_socket_requires_authentication() {
    let storage = Storage::embedded();
    let socket = std::net::TcpListener::bind("0.0.0.0:0").unwrap();
    let expected = format!("anyone who reaches {} could call", socket.local_addr().unwrap());
    let mut command = tokio::process::Command::new("sh");
    command.args(["-c", r#"LISTEN_PID=$$ LISTEN_FDS=1 exec "$@" 3<&0 </dev/null"#, "sh"]);
    command.args([env!("CARGO_BIN_EXE_raincheck-store"), "--listen=127.0.0.1:0", "--admin=off"]);
    command.arg("--data-dir").arg(storage.directory.path()).stdin(OwnedFd::from(socket));
    assert_fails_with(command.kill_on_drop(true), &expected).await;
}

#[tokio::test]
async fn token_file_is_reloaded_without_restart() {
    let storage = Storage::embedded();
    let process = start_with_files(&storage, &[("token-file", "\u{feff}old\r\n")]).await;
    let list = async |token| {
        process.raw_client().list(with_token(token, Request::new(list_request("")))).await
    };
    list("old").await.unwrap();
    assert_eq!(list("new").await.unwrap_err().code(), Code::Unauthenticated);
    fs::write(storage.directory.path().join("token-file"), "new").unwrap();
    wait_until(async || list("new").await.is_ok()).await;
    assert_eq!(list("old").await.unwrap_err().code(), Code::Unauthenticated);
}

struct Authority(CertifiedIssuer<'static, KeyPair>);

impl Authority {
    fn new() -> Self {
        let mut parameters = CertificateParams::default();
        parameters.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        Self(CertifiedIssuer::self_signed(parameters, KeyPair::generate().unwrap()).unwrap())
    }

    fn issue(&self, name: &str) -> (String, String) {
        let key = KeyPair::generate().unwrap();
        let leaf = CertificateParams::new([name.into()]).unwrap().signed_by(&key, &self.0).unwrap();
        (leaf.pem(), key.serialize_pem())
    }

    /// Puts `key` over TLS, trusting this authority. Returns `None` if the handshake fails.
    async fn put(
        &self,
        process: &StoreProcess,
        (chain, secret): &(String, String),
        key: &str,
    ) -> Option<Code> {
        let tls = ClientTlsConfig::new()
            .domain_name("localhost")
            .ca_certificate(Certificate::from_pem(self.0.pem()))
            .identity(Identity::from_pem(chain, secret));
        let endpoint = Endpoint::try_from(format!("https://{}", process.address)).unwrap();
        let channel = endpoint.tls_config(tls).unwrap().connect().await.ok()?;
        let response = StoreServiceClient::new(channel).put(put(key, "")).await;
        Some(response.map_or_else(|status| status.code(), |_| Code::Ok))
    }
}

#[tokio::test]
async fn client_certificate_selects_principal_and_server_certificate_reloads() {
    let storage = Storage::embedded();
    let authority = Authority::new();
    let next_authority = Authority::new();
    let (chain, key) = authority.issue("localhost");
    let principals = "[principals.web]\ncertificate = 'web.test'\nwrite = 'web/'";
    let roots = authority.0.pem();
    let files = [
        ("tls-cert", &*chain),
        ("tls-key", &key),
        ("tls-client-ca", &roots),
        ("access", principals),
    ];
    let process = start_with_files(&storage, &files).await;
    let web = authority.issue("web.test");
    let unknown_client = authority.issue("other.test");
    assert_eq!(authority.put(&process, &web, "web/a").await, Some(Code::Ok));
    assert_eq!(authority.put(&process, &web, "a").await, Some(Code::PermissionDenied));
    assert_eq!(
        authority.put(&process, &unknown_client, "web/a").await,
        Some(Code::Unauthenticated)
    );
    assert_ne!(
        authority.put(&process, &next_authority.issue("web.test"), "web/a").await,
        Some(Code::Ok)
    );
    assert_eq!(process.get_admin_status("/readyz").await, 200);

    let (chain, key) = next_authority.issue("localhost");
    let write = |name, content| fs::write(storage.directory.path().join(name), content).unwrap();
    write(Path::new("tls-cert"), chain);
    write(Path::new("tls-key"), key);
    wait_until(async || next_authority.put(&process, &web, "web/a").await == Some(Code::Ok)).await;
}

#[tokio::test]
async fn startup_rejects_anonymous_public_address_and_invalid_credentials() {
    let storage = Storage::embedded();
    assert_fails_with(storage.create_command().arg("--listen=0.0.0.0:0"), "--allow-anonymous")
        .await;
    assert_fails_with(
        storage.create_command().arg("--token-file=/dev/null"),
        "/dev/null: the token is empty",
    )
    .await;
    assert_fails_with(storage.create_command().arg("--tls-cert=chain.pem"), "--tls-key").await;
}
