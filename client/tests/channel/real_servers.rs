//! Tests against real servers: an unmodified tonic server, and a Raincheck server.

use std::{
    cell::Cell,
    fs,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::SeqCst},
    },
    time::{Duration, Instant},
};

use futures_util::{FutureExt, StreamExt, future::join_all};
use raincheck::{ClientCertificates, Tls};
use raincheck_client::{Channel, StatusExt, TlsOptions};
use raincheck_proto::lab::{
    lab_service_client::LabServiceClient,
    lab_service_server::{LabService, LabServiceServer},
    *,
};
use tokio::{
    net::UnixListener,
    sync::{Notify, futures::OwnedNotified},
    task::{unconstrained, yield_now},
};
use tokio_stream::wrappers::UnixListenerStream;
use tonic::{
    Request, Response, Status,
    codec::CompressionEncoding::Gzip,
    transport::{Server, server::TcpIncoming},
};

use crate::mock_server::{ReservedPort, call_echo, with_timeout};

struct TestLabService;

#[tonic::async_trait]
impl LabService for TestLabService {
    async fn echo(&self, request: Request<EchoRequest>) -> Result<Response<EchoResponse>, Status> {
        let (metadata, _, EchoRequest { body }) = request.into_parts();
        let mut response = Response::new(EchoResponse { body });
        metadata.get("token").map(|token| response.metadata_mut().insert("token", token.clone()));
        Ok(response)
    }

    async fn work(&self, _: Request<WorkRequest>) -> Result<Response<WorkResponse>, Status> {
        Err(Status::with_details(tonic::Code::Aborted, "né", "details".into()))
    }

    async fn postpone(
        &self,
        _: Request<PostponeRequest>,
    ) -> Result<Response<PostponeResponse>, Status> {
        Err(Status::unimplemented("not in this test"))
    }

    async fn release(
        &self,
        _: Request<ReleaseRequest>,
    ) -> Result<Response<ReleaseResponse>, Status> {
        Err(Status::unimplemented("not in this test"))
    }
}

#[tokio::test]
async fn tonic_features_work_over_unix_socket() {
    let directory = tempfile::tempdir().unwrap();
    let path = directory.path().join("socket");
    let incoming = UnixListenerStream::new(UnixListener::bind(&path).unwrap());
    let service = LabServiceServer::new(TestLabService).accept_compressed(Gzip);
    tokio::spawn(Server::builder().serve_with_incoming(service, incoming));

    let channel = Channel::new(&format!("unix:{}", path.display())).unwrap();
    let mut client = LabServiceClient::with_interceptor(channel, |mut request: Request<()>| {
        request.metadata_mut().insert("token", "secret".parse().unwrap());
        Ok(request)
    });
    for (mut client, bytes) in
        [(client.clone(), 4_000_000), (client.clone().send_compressed(Gzip), 9000)]
    {
        let request = EchoRequest { body: vec![7; bytes].into() };
        let response = client.echo(request.clone()).await.unwrap();
        assert_eq!(response.metadata().get("token").unwrap(), "secret");
        assert!(response.get_ref().body == request.body);
    }
    let status = client.work(WorkRequest::default()).await.unwrap_err();
    assert_eq!((status.message(), status.details()), ("né", &b"details"[..]));
}

#[tokio::test]
async fn tonic_server_shutdown_fails_no_call() {
    stop_one_of_three_servers(|incoming, stopped| {
        Server::builder().serve_with_incoming_shutdown(
            LabServiceServer::new(TestLabService),
            incoming,
            stopped,
        )
    })
    .await;
}

#[tokio::test]
async fn raincheck_server_shutdown_fails_no_call() {
    stop_one_of_three_servers(|incoming, stopped| {
        let server =
            raincheck::Server::builder().add_service(LabServiceServer::new(TestLabService));
        server.serve_with_incoming_shutdown(incoming, stopped)
    })
    .await;
}

async fn stop_one_of_three_servers<F>(serve: impl Fn(TcpIncoming, OwnedNotified) -> F)
where
    F: Future<Output: Send> + Send + 'static,
{
    let ports = [(); 3].map(|()| ReservedPort::new());
    let servers = ports.each_ref().map(|port| {
        let stop = Arc::new(Notify::new());
        let incoming = TcpIncoming::from(port.listen()).with_nodelay(Some(true));
        (stop.clone(), tokio::spawn(serve(incoming, stop.notified_owned())))
    });
    let targets = ports.each_ref().map(|port| port.address().to_string());
    let channel = Channel::new(&targets.join(",")).unwrap();
    let (stop, server) = &servers[1];
    let call_count = Cell::new(0);
    let workers = (0..300).map(async |_| {
        while call_count.get() < 3000 || !server.is_finished() {
            call_echo(&channel).await.unwrap();
            if call_count.replace(call_count.get() + 1) == 1000 {
                stop.notify_one();
            }
        }
    });
    with_timeout(join_all(workers)).await;
}

/// Serves the lab service. Returns its target and its count of accepted connections.
fn start_server(server: raincheck::Server) -> (String, Arc<AtomicUsize>) {
    let port = ReservedPort::new();
    let connection_count = Arc::<AtomicUsize>::default();
    let counter = connection_count.clone();
    let incoming =
        TcpIncoming::from(port.listen()).inspect(move |_| _ = counter.fetch_add(1, SeqCst));
    let server = server.add_service(LabServiceServer::new(TestLabService));
    tokio::spawn(server.serve_with_incoming_shutdown(incoming, std::future::pending()));
    (port.address().to_string(), connection_count)
}

#[tokio::test]
async fn max_connection_age_fails_no_call() {
    let max_age = Duration::from_secs(1);
    let (target, connection_count) =
        start_server(raincheck::Server::builder().max_connection_age(max_age));
    let channel = Channel::new(&target).unwrap();
    let started_at = Instant::now();
    let workers = (0..50).map(async |_| {
        while started_at.elapsed() < 3 * max_age || connection_count.load(SeqCst) < 3 {
            call_echo(&channel).await.unwrap();
        }
    });
    with_timeout(join_all(workers)).await;
}

#[tokio::test]
async fn connection_survives_mass_cancellation() {
    let (target, connection_count) = start_server(raincheck::Server::builder());
    let channel = Channel::new(&target).unwrap();
    call_echo(&channel).await.unwrap();
    for _ in 0..50 {
        let mut calls: Vec<_> =
            (0..100).map(|_| Box::pin(unconstrained(call_echo(&channel)))).collect();
        assert!(calls.iter_mut().all(|call| call.now_or_never().is_none()));
        // Lets the connection's task send the requests.
        yield_now().await;
        drop(calls);
        call_echo(&channel).await.unwrap();
    }
    assert!(channel.stats().attempts > 5000);
    assert_eq!(connection_count.load(SeqCst), 1);
}

#[tokio::test]
async fn tls_requires_matching_server_name() {
    let directory = tempfile::tempdir().unwrap();
    let certificate = directory.path().join("certificate");
    let key = directory.path().join("key");
    let certified_key = rcgen::generate_simple_self_signed(["lab.test".to_owned()]).unwrap();
    fs::write(&certificate, certified_key.cert.pem()).unwrap();
    fs::write(&key, certified_key.signing_key.serialize_pem()).unwrap();
    let tls = Tls::from_pem_files(&certificate, &key, ClientCertificates::Ignored).unwrap();
    let (target, _) = start_server(raincheck::Server::builder().tls_config(tls));
    let build_channel = |name: &str| {
        let authorities = Some(certificate.clone());
        let server_name = Some(name.into());
        let options = TlsOptions { authorities, server_name, ..TlsOptions::default() };
        Channel::builder(&target).tls(options).attempt_limit(1).build().unwrap()
    };
    let request = EchoRequest { body: vec![7; 1 << 20].into() };
    let response =
        with_timeout(LabServiceClient::new(build_channel("lab.test")).echo(request.clone())).await;
    assert!(response.unwrap().get_ref().body == request.body);
    let status = call_echo(&build_channel("other.test")).await.unwrap_err();
    assert!(status.never_ran() && status.message().starts_with("TLS with"), "{status}");
}
