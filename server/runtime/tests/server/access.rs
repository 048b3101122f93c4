//! Tests TLS, client certificates and authentication.

use std::path::PathBuf;

use raincheck::{Caller, ClientCertificates, ServerTlsConfig, Tls};
use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, IsCa, KeyPair};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::TcpStream,
};
use tonic::{
    Code, Status,
    transport::{Certificate, ClientTlsConfig, Endpoint, Identity, server::TcpConnectInfo},
};
use tonic_health::pb::{HealthCheckRequest, health_client::HealthClient};
use tonic_prost::ProstCodec;

use crate::support::*;

/// A certificate authority, and one `localhost` certificate from it for use by client or server.
pub(crate) struct TestCa(tempfile::TempDir);

impl TestCa {
    pub(crate) fn new() -> Self {
        let mut parameters = CertificateParams::default();
        parameters.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        let issuer =
            CertifiedIssuer::self_signed(parameters, KeyPair::generate().unwrap()).unwrap();
        let key = KeyPair::generate().unwrap();
        let leaf =
            CertificateParams::new(["localhost".into()]).unwrap().signed_by(&key, &issuer).unwrap();
        let ca = Self(tempfile::tempdir().unwrap());
        for (name, pem) in
            [("ca", issuer.pem()), ("leaf", leaf.pem()), ("key", key.serialize_pem())]
        {
            std::fs::write(ca.path(name), pem).unwrap();
        }
        ca
    }

    pub(crate) fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    pub(crate) fn tls(&self, clients: ClientCertificates<'_>) -> Tls {
        Tls::from_pem_files(&self.path("leaf"), &self.path("key"), clients).unwrap()
    }

    /// Calls `Identity`, trusting this authority and presenting the certificate of `client_ca`.
    async fn call(&self, server: &TestServer, client_ca: Option<&Self>) -> Option<bytes::Bytes> {
        let read = |ca: &Self, name| std::fs::read(ca.path(name)).unwrap();
        let mut tls = ClientTlsConfig::new()
            .domain_name("localhost")
            .ca_certificate(Certificate::from_pem(read(self, "ca")));
        if let Some(client_ca) = client_ca {
            tls = tls.identity(Identity::from_pem(read(client_ca, "leaf"), read(client_ca, "key")));
        }
        let endpoint = Endpoint::try_from(format!("https://{}", server.address))
            .unwrap()
            .tls_config(tls)
            .unwrap();
        let mut client = tonic::client::Grpc::new(with_timeout(endpoint.connect()).await.ok()?);
        client.ready().await.ok()?;
        let request = tonic::Request::new(Message { body: vec![0; 300_000].into() });
        let response = client.unary(
            request,
            "/test.Probe/Identity".parse().unwrap(),
            ProstCodec::<_, Message>::default(),
        );
        Some(with_timeout(response).await.ok()?.into_inner().body)
    }
}

fn identity_service() -> ClosureService {
    ClosureService::default().unary("Identity", |request| async move {
        request.extensions().get::<TcpConnectInfo>().expect("layers read it under TLS too");
        let certificates = request.peer_certs().map_or(0, |chain| chain.len());
        Ok(format!("{} with {certificates}", request.remote_addr().unwrap().ip()).into())
    })
}

#[tokio::test]
async fn handler_receives_client_certificate() {
    let ca = TestCa::new();
    let tls = ca.tls(ClientCertificates::Optional(&ca.path("ca")));
    let server =
        start_server(server_builder().tls_config(tls).add_closure_service(identity_service()));
    assert_eq!(ca.call(&server, Some(&ca)).await.unwrap(), "127.0.0.1 with 1");
    assert_eq!(ca.call(&server, None).await.unwrap(), "127.0.0.1 with 0");
}

#[tokio::test]
async fn mtls_rejects_unauthenticated_client() {
    let ca = TestCa::new();
    let other_ca = TestCa::new();
    let tls = ca.tls(ClientCertificates::Optional(&ca.path("ca")));
    let server =
        start_server(server_builder().tls_config(tls).add_closure_service(identity_service()));
    assert!(ca.call(&server, Some(&ca)).await.is_some());
    assert_eq!(ca.call(&server, Some(&other_ca)).await, None);

    server.control.set_tls_config(other_ca.tls(ClientCertificates::Required(&ca.path("ca"))));
    assert_eq!(other_ca.call(&server, Some(&ca)).await.unwrap(), "127.0.0.1 with 1");
    assert_eq!(other_ca.call(&server, None).await, None);
    // The server no longer presents a certificate from `ca`.
    assert_eq!(ca.call(&server, Some(&ca)).await, None);
}

#[tokio::test]
async fn server_tls_config_has_the_settings_of_tonic() {
    let ca = TestCa::new();
    let read = |name| std::fs::read(ca.path(name)).unwrap();
    let base =
        ServerTlsConfig::new().identity(raincheck::Identity::from_pem(read("leaf"), read("key")));
    let start = |config| {
        start_server(
            server_builder()
                .tls_config::<ServerTlsConfig>(config)
                .unwrap()
                .add_closure_service(identity_service()),
        )
    };
    let required = base.clone().client_ca_root(Certificate::from_pem(read("ca")));
    let server = start(required.clone());
    assert_eq!(ca.call(&server, Some(&ca)).await.unwrap(), "127.0.0.1 with 1");
    assert_eq!(ca.call(&server, None).await, None);
    assert!(ca.call(&start(required.client_auth_optional(true)), None).await.is_some());

    let server = start(base.clone().timeout(std::time::Duration::from_millis(1)));
    let mut silent = TcpStream::connect(server.address).await.unwrap();
    // The default timeout is 10 s.
    let closed = tokio::time::timeout(std::time::Duration::from_secs(9), silent.read_u8()).await;
    closed.unwrap().unwrap_err();

    for (config, expected) in [
        (ServerTlsConfig::new(), "no identity"),
        (base.clone().identity(raincheck::Identity::from_pem(read("leaf"), "")), "private key"),
        (base.client_ca_root("text"), "certificate"),
    ] {
        let error = server_builder().tls_config(config).unwrap_err().to_string();
        assert!(error.contains(expected), "{error}");
    }
}

#[tokio::test]
async fn stalled_handshakes_do_not_block_other_clients() {
    let ca = TestCa::new();
    let server = start_server(
        server_builder()
            .tls_config(ca.tls(ClientCertificates::Ignored))
            .add_closure_service(identity_service()),
    );
    let mut stalled = Vec::new();
    for _ in 0..50 {
        let mut socket = TcpStream::connect(server.address).await.unwrap();
        socket.write_all(&[0x16, 3, 1, 2, 0, 1]).await.unwrap();
        stalled.push(socket);
    }
    assert!(ca.call(&server, None).await.is_some());
    assert!(server.control.stats().connections >= 50);
}

#[tokio::test]
async fn authentication_precedes_admission_and_exempts_health() {
    let server = server_builder().authenticate(|parts| match parts.headers.get("authorization") {
        Some(token) if token == "panic" => panic!("injected panic"),
        Some(token) => Ok(Caller::new(token.to_str().unwrap())),
        None => Err(Status::unauthenticated("no token")),
    });
    let (server, client, mut handlers) = start_with_default_handlers(server).await;
    server.update_limits(|limits| limits.quotas = vec!["rate=1/h".parse().unwrap()]);
    let call = |token| client.call_with("Block", &[("authorization", token)], "");
    let _ann_call = call("ann");
    let _block = handlers.blocks.next().await;
    assert_eq!(client.call("Echo", "").code().await, Code::Unauthenticated);
    assert_eq!(call("panic").code().await, Code::Internal);
    call("ann").response().await.assert_refused("quota");
    let _bob_call = call("bob");
    server.wait_until(|stats| stats.queued == 1).await;
    HealthClient::new(server.channel().await).check(HealthCheckRequest::default()).await.unwrap();
}

#[cfg(target_os = "linux")]
#[tokio::test]
async fn default_caller_is_peer_address_without_port() {
    let (server, first, _handlers) = start_with_default_handlers(server_builder()).await;
    server.update_limits(|limits| limits.quotas = vec!["rate=1/h".parse().unwrap()]);
    first.assert_serves().await;
    server.connect().await.call("Echo", "").response().await.assert_refused("quota");

    let other_address_socket = tokio::net::TcpSocket::new_v4().unwrap();
    other_address_socket.bind("127.0.0.2:0".parse().unwrap()).unwrap();
    let socket = other_address_socket.connect(server.address).await.unwrap();
    RawClient::from_io(socket, 65_535).await.assert_serves().await;
}

#[tokio::test]
async fn identified_caller_overrides_principal() {
    let server = server_builder()
        .authenticate(|_| Ok(Caller::new("proxy")))
        .identify_by_metadata(http::HeaderName::from_static("user"));
    let (server, client, _handlers) = start_with_default_handlers(server).await;
    server.update_limits(|limits| limits.quotas = vec!["rate=1/h".parse().unwrap()]);
    for metadata in [&[][..], &[("user", "ann")], &[("user", "bob")]] {
        assert_eq!(client.call_with("Echo", metadata, "").code().await, Code::Ok);
        client.call_with("Echo", metadata, "").response().await.assert_refused("quota");
    }
}
