//! Connecting to real HTTP/2 servers over each kind of socket.

use std::{
    fs,
    path::{Path, PathBuf},
    sync::Arc,
    time::{Duration, UNIX_EPOCH},
};

use bytes::Bytes;
use http::{HeaderMap, HeaderValue, Response};
use raincheck_http2::FieldBuffer;
use raincheck_wire::{
    connect::{
        ConnectError, Connection, Connector, OpenStreamError, Options, RequestHead, SessionEvent,
        StreamError, StreamEvent, TlsOptions,
    },
    fields::build_header_map,
    status::{self, Code},
    tls::{self, rustls},
};
use tokio::{
    io::{AsyncRead, AsyncWrite},
    net::{TcpListener, UnixListener},
};
use tokio_rustls::TlsAcceptor;

/// Resets `/refuse` with REFUSED_STREAM, and responds to every other path with NOT_FOUND.
async fn serve_connection(socket: impl AsyncRead + AsyncWrite + Unpin) {
    let handshake =
        h2::server::Builder::new().max_header_list_size(1000).handshake::<_, Bytes>(socket);
    let Ok(mut connection) = handshake.await else { return };
    while let Some(Ok((request, mut respond))) = connection.accept().await {
        if request.uri().path() == "/refuse" {
            respond.send_reset(h2::Reason::REFUSED_STREAM);
        } else {
            let response = Response::builder().header(status::STATUS, "5").body(()).unwrap();
            respond.send_response(response, true).unwrap();
        }
    }
}

async fn start_server(tls: Option<TlsAcceptor>) -> u16 {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let port = listener.local_addr().unwrap().port();
    tokio::spawn(async move {
        while let Ok((socket, _)) = listener.accept().await {
            match &tls {
                None => serve_connection(socket).await,
                Some(tls) => {
                    if let Ok(socket) = tls.accept(socket).await {
                        serve_connection(socket).await;
                    }
                }
            }
        }
    });
    port
}

async fn send_call(
    target: &str,
    options: Options,
    path: &'static str,
) -> Result<Result<Option<Code>, StreamError>, ConnectError> {
    let mut connection = Connector::new(target.parse().unwrap(), options)?.connect().await?;
    open_stream(&mut connection, path, &HeaderMap::new()).unwrap();
    Ok(receive_code(&mut connection).await)
}

fn open_stream(
    connection: &mut Connection,
    path: &str,
    headers: &HeaderMap,
) -> Result<(), OpenStreamError> {
    let head = RequestHead {
        path,
        headers,
        attempt_headers: &HeaderMap::new(),
        user_agent: None,
        cache_index: None,
    };
    connection.session.open_stream(head, 0).map(drop)
}

/// Returns the status in the headers of the connection's only stream.
async fn receive_code(connection: &mut Connection) -> Result<Option<Code>, StreamError> {
    let mut fields = FieldBuffer::default();
    let mut result = None;
    while result.is_none() {
        let mut input = &connection.read_input().await.unwrap()[..];
        while let Some(event) = connection.session.receive(&mut input, &mut fields).unwrap() {
            result = Some(match event {
                SessionEvent::Stream(_, StreamEvent::Headers { block, .. }) => {
                    Ok(status::read_code(&build_header_map(fields.get(block), 0)))
                }
                SessionEvent::Stream(_, StreamEvent::Failed(error)) => Err(error),
                other => panic!("unexpected {other:?}"),
            });
        }
    }
    result.unwrap()
}

async fn connect_to_new_server() -> Connection {
    let target = format!("127.0.0.1:{}", start_server(None).await).parse().unwrap();
    Connector::new(target, Options::default()).unwrap().connect().await.unwrap()
}

async fn assert_reaches(target: &str, options: Options) {
    assert_eq!(send_call(target, options, "/a").await.unwrap().unwrap(), Some(Code::NotFound));
}

fn write_self_signed_certificate(directory: &Path, name: &str) -> (PathBuf, PathBuf) {
    let certified_key = rcgen::generate_simple_self_signed([name.to_owned()]).unwrap();
    let paths = (directory.join(format!("{name}.pem")), directory.join(format!("{name}.key")));
    fs::write(&paths.0, certified_key.cert.pem()).unwrap();
    fs::write(&paths.1, certified_key.signing_key.serialize_pem()).unwrap();
    paths
}

#[tokio::test]
async fn connects_by_host_name_and_unix_socket() {
    assert_reaches(&format!("localhost:{}", start_server(None).await), Options::default()).await;

    let directory = tempfile::tempdir().unwrap();
    let path = directory.path().join("socket");
    let listener = UnixListener::bind(&path).unwrap();
    tokio::spawn(async move { serve_connection(listener.accept().await.unwrap().0).await });
    assert_reaches(&format!("unix:{}", path.display()), Options::default()).await;
}

/// Starts a server that trusts only the certificate at `client`, and returns its target.
async fn start_mtls_server(client: &Path, server: &(PathBuf, PathBuf)) -> String {
    let verifier = tls::TrustStore::from_pem_file(client).unwrap().into_client_verifier(true);
    let config = rustls::ServerConfig::builder_with_provider(tls::find_crypto_provider().unwrap())
        .with_safe_default_protocol_versions()
        .unwrap()
        .with_client_cert_verifier(verifier.unwrap())
        .with_single_cert(
            tls::read_certificates(&server.0).unwrap(),
            tls::read_key(&server.1).unwrap(),
        );
    format!("localhost:{}", start_server(Some(Arc::new(config.unwrap()).into())).await)
}

#[tokio::test]
async fn rotated_certificate_applies_once_key_matches() {
    let directory = tempfile::tempdir().unwrap();
    let server = write_self_signed_certificate(directory.path(), "localhost");
    let old = write_self_signed_certificate(directory.path(), "old");
    let new = write_self_signed_certificate(directory.path(), "new");
    let active = write_self_signed_certificate(directory.path(), "active");
    // Each copy gets a distinct modification time, regardless of the file system's resolution.
    let mut time = UNIX_EPOCH;
    let mut install = |from: &Path, to: &Path| {
        fs::copy(from, to).unwrap();
        time += Duration::from_secs(60);
        fs::File::options().append(true).open(to).unwrap().set_modified(time).unwrap();
    };
    install(&old.0, &active.0);
    install(&old.1, &active.1);
    let tls = TlsOptions {
        authorities: Some(server.0.clone()),
        identity: Some(active.clone()),
        ..TlsOptions::default()
    };
    let connector = async |trusted| {
        let options = Options { tls: Some(tls.clone()), ..Options::default() };
        Connector::new(start_mtls_server(trusted, &server).await.parse().unwrap(), options).unwrap()
    };
    let connectors = [connector(&old.0).await, connector(&new.0).await];
    let check_connections =
        async || [connectors[0].connect().await.is_ok(), connectors[1].connect().await.is_ok()];

    assert_eq!(check_connections().await, [true, false]);
    install(&new.0, &active.0);
    assert_eq!(check_connections().await, [true, false]);
    install(&new.1, &active.1);
    assert_eq!(check_connections().await, [false, true]);
}

#[tokio::test]
async fn mutual_tls_checks_both_sides() {
    let directory = tempfile::tempdir().unwrap();
    let server = write_self_signed_certificate(directory.path(), "localhost");
    let client = write_self_signed_certificate(directory.path(), "client");
    let target = start_mtls_server(&client.0, &server).await;
    let valid_options = TlsOptions {
        authorities: Some(server.0),
        identity: Some(client.clone()),
        ..TlsOptions::default()
    };
    let build_options = |tls| Options { tls: Some(tls), ..Options::default() };
    let expect_error = async |options| send_call(&target, options, "/a").await.unwrap_err();

    assert_reaches(&target, build_options(valid_options.clone())).await;
    let wrong_authority = TlsOptions { authorities: Some(client.0), ..valid_options.clone() };
    assert!(matches!(
        expect_error(build_options(wrong_authority.clone())).await,
        ConnectError::Tls(..)
    ));
    assert_reaches(&target, build_options(TlsOptions { skip_verify: true, ..wrong_authority }))
        .await;
    let wrong_name = TlsOptions { server_name: Some("other".into()), ..valid_options.clone() };
    assert!(matches!(expect_error(build_options(wrong_name)).await, ConnectError::Tls(..)));
    let anonymous = TlsOptions { identity: None, ..valid_options };
    assert!(matches!(expect_error(build_options(anonymous)).await, ConnectError::Handshake(..)));
    assert!(matches!(expect_error(Options::default()).await, ConnectError::Handshake(..)));
}

#[tokio::test]
async fn unresponsive_peer_times_out() {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let options = Options { timeout: Duration::from_millis(50), ..Options::default() };
    let failure = send_call(&listener.local_addr().unwrap().to_string(), options, "/a").await;
    assert!(matches!(failure, Err(ConnectError::Timeout(..))));
}

#[tokio::test]
async fn refused_stream_is_not_processed() {
    let target = format!("127.0.0.1:{}", start_server(None).await);
    let error = send_call(&target, Options::default(), "/refuse").await.unwrap().unwrap_err();
    assert_eq!(error.code(), Code::Unavailable);
    assert!(error.is_not_processed());
}

#[tokio::test]
async fn invalid_request_leaves_connection_usable() {
    let mut connection = connect_to_new_server().await;
    let mut open_with_header = |name: &str, value: &str| {
        let header = (name.parse().unwrap(), HeaderValue::from_str(value).unwrap());
        open_stream(&mut connection, "/a", &HeaderMap::from_iter([header]))
    };
    for (name, value) in [("connection", "close"), ("keep-alive", "1"), ("te", "gzip")] {
        let expected = OpenStreamError::InvalidHeader(name.parse().unwrap());
        assert_eq!(open_with_header(name, value), Err(expected));
    }
    let Err(OpenStreamError::HeaderListTooLarge { list_bytes, max_bytes: 1000 }) =
        open_with_header("large", &"a".repeat(1000))
    else {
        panic!("the server's limit was not applied");
    };
    // h2 rejects a list of exactly its limit.
    open_with_header("large", &"a".repeat(1000 - (list_bytes - 999))).unwrap();
    assert_eq!(receive_code(&mut connection).await, Ok(Some(Code::NotFound)));
}

#[tokio::test]
async fn last_stream_id_completes_its_call() {
    let mut connection = connect_to_new_server().await;
    connection.session.set_remaining_stream_ids(1);
    open_stream(&mut connection, "/a", &HeaderMap::new()).unwrap();
    let result = open_stream(&mut connection, "/a", &HeaderMap::new());
    assert_eq!(result, Err(OpenStreamError::ConnectionClosed));
    assert_eq!(receive_code(&mut connection).await, Ok(Some(Code::NotFound)));
}

#[tokio::test]
async fn only_unwritten_request_of_failed_connection_is_not_processed() {
    let mut connection = connect_to_new_server().await;
    open_stream(&mut connection, "/a", &HeaderMap::new()).unwrap();
    let cx = &mut std::task::Context::from_waker(std::task::Waker::noop());
    connection.transport.flush(&mut connection.session, cx);
    open_stream(&mut connection, "/a", &HeaderMap::new()).unwrap();
    let failures =
        connection.transport.abort(&mut connection.session, &std::io::Error::other("test"));
    assert!(failures.iter().map(|(_, error)| error.is_not_processed()).eq([false, true]));
    assert!(!connection.session.has_output());
    let result = open_stream(&mut connection, "/a", &HeaderMap::new());
    assert_eq!(result, Err(OpenStreamError::ConnectionClosed));
}

#[tokio::test]
async fn unwritten_output_is_bounded() {
    let mut connection = connect_to_new_server().await;
    let headers =
        HeaderMap::from_iter([("cookie".parse().unwrap(), "a".repeat(500).parse().unwrap())]);
    let opened_count =
        (0..100_000).take_while(|_| open_stream(&mut connection, "/a", &headers).is_ok()).count();
    assert!((1000..10_000).contains(&opened_count), "{opened_count}");
    assert_eq!(open_stream(&mut connection, "/a", &headers), Err(OpenStreamError::StreamLimit));
    connection.read_input().await.unwrap();
    open_stream(&mut connection, "/a", &headers).unwrap();
}

/// Writes a self-signed `CA:TRUE` certificate for `localhost`, as `openssl req -x509` does, after
/// `customize` has changed its parameters. Returns the certificate's path and the key's.
fn write_ca_certificate(
    directory: &Path,
    file_stem: &str,
    customize: impl FnOnce(&mut rcgen::CertificateParams),
) -> (PathBuf, PathBuf) {
    let mut parameters = rcgen::CertificateParams::new(["localhost".to_owned()]).unwrap();
    parameters.is_ca = rcgen::IsCa::Ca(rcgen::BasicConstraints::Unconstrained);
    parameters.distinguished_name.push(rcgen::DnType::CommonName, "Common.Test");
    customize(&mut parameters);
    let key = rcgen::KeyPair::generate().unwrap();
    let path = directory.join(file_stem);
    let paths = (path.with_extension("pem"), path.with_extension("key"));
    fs::write(&paths.0, parameters.self_signed(&key).unwrap().pem()).unwrap();
    fs::write(&paths.1, key.serialize_pem()).unwrap();
    paths
}

/// Connects with mutual TLS. Each side trusts only the certificate at its `trusted_by_*` path.
async fn connect_mutually(
    (server, trusted_by_client): (&(PathBuf, PathBuf), &Path),
    (client, trusted_by_server): (&(PathBuf, PathBuf), &Path),
    server_name: &str,
) -> Result<(), String> {
    let tls = TlsOptions {
        authorities: Some(trusted_by_client.into()),
        identity: Some(client.clone()),
        server_name: Some(server_name.into()),
        skip_verify: false,
    };
    let options = Options { tls: Some(tls), ..Options::default() };
    let response =
        send_call(&start_mtls_server(trusted_by_server, server).await, options, "/a").await;
    response
        .map(|code| assert_eq!(code.unwrap(), Some(Code::NotFound)))
        .map_err(|error| error.to_string())
}

#[tokio::test]
async fn trusted_ca_end_entity_requires_validity_and_purpose() {
    use rcgen::{CertificateParams, ExtendedKeyUsagePurpose::*, date_time_ymd};

    let directory = tempfile::tempdir().unwrap();
    let valid = write_ca_certificate(directory.path(), "valid", |_| {});
    // Each case has the server certificate's expected error, and whether a client may present it.
    type Case = (fn(&mut CertificateParams), Option<&'static str>, bool);
    let cases: [Case; _] = [
        (|_| {}, None, true),
        (|parameters| parameters.not_after = date_time_ymd(2001, 1, 1), Some("expired"), false),
        (
            |parameters| parameters.not_before = date_time_ymd(3001, 1, 1),
            Some("not valid yet"),
            false,
        ),
        (|parameters| parameters.extended_key_usages = vec![ServerAuth], None, false),
        (
            |parameters| parameters.extended_key_usages = vec![ClientAuth],
            Some("InvalidPurpose"),
            true,
        ),
    ];
    for (index, (customize, expected_error, is_valid_for_client)) in cases.into_iter().enumerate() {
        let tested = write_ca_certificate(directory.path(), "tested", customize);
        let tested = (&tested, &*tested.0);
        let valid = (&valid, &*valid.0);
        match (connect_mutually(tested, valid, "localhost").await, expected_error) {
            (Ok(()), None) => {}
            (Err(error), Some(expected)) if error.contains(expected) => {}
            (result, _) => panic!("case {index}: {result:?}"),
        }
        let result = connect_mutually(valid, tested, "localhost").await;
        assert_eq!(result.is_ok(), is_valid_for_client, "case {index}: {result:?}");
    }
}

#[tokio::test]
async fn untrusted_ca_certificate_with_same_names_is_rejected() {
    let directory = tempfile::tempdir().unwrap();
    let trusted = write_ca_certificate(directory.path(), "trusted", |_| {});
    let other = write_ca_certificate(directory.path(), "other", |_| {});
    let matching = (&trusted, &*trusted.0);
    let mismatched = (&other, &*trusted.0);
    let error = connect_mutually(mismatched, matching, "localhost").await.unwrap_err();
    assert!(error.contains("not itself among the trusted certificates"), "{error}");
    connect_mutually(matching, mismatched, "localhost").await.unwrap_err();
}

#[tokio::test]
async fn common_name_applies_only_without_subject_alternative_names() {
    let directory = tempfile::tempdir().unwrap();
    let with_san = write_ca_certificate(directory.path(), "san", |_| {});
    let without_san = write_ca_certificate(directory.path(), "cn", |parameters| {
        parameters.subject_alt_names.clear()
    });
    for (server, valid_name, invalid_name) in
        [(&with_san, "localhost", "common.test"), (&without_san, "common.test", "localhost")]
    {
        let peer = (server, &*server.0);
        connect_mutually(peer, peer, valid_name).await.unwrap();
        let error = connect_mutually(peer, peer, invalid_name).await.unwrap_err();
        assert!(error.contains("not valid for name"), "{error}");
    }
}
