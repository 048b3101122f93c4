//! Tests the retry cache in a real server with one handler thread.

use std::{
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::SeqCst},
    },
    time::Duration,
};

use parking_lot::Mutex;
use raincheck::{Control, Handlers, Hold, RequestExt, Server, retry_cache::RetryCacheLayer};
use raincheck_proto::lab::{
    lab_service_client::LabServiceClient,
    lab_service_server::{LabService, LabServiceServer},
    *,
};
use tokio::{
    net::TcpListener,
    sync::Semaphore,
    task::JoinHandle,
    time::{sleep, timeout},
};
use tokio_stream::wrappers::TcpListenerStream;
use tonic::{
    Code, Request, Response, Status,
    service::interceptor::{InterceptedService, InterceptorLayer},
    transport::Channel,
};
use tower::Layer;

/// A lab service whose `Postpone` takes the requested holds, then runs the scenario that the
/// request's `name` selects.
struct MockLab {
    run_count: AtomicU64,
    holds: Mutex<Vec<Hold>>,
    resume: Semaphore,
}

#[tonic::async_trait]
impl LabService for MockLab {
    async fn echo(&self, request: Request<EchoRequest>) -> Result<Response<EchoResponse>, Status> {
        self.run_count.fetch_add(1, SeqCst);
        Ok(Response::new(EchoResponse { body: request.into_inner().body }))
    }

    async fn work(&self, _: Request<WorkRequest>) -> Result<Response<WorkResponse>, Status> {
        Ok(Response::new(WorkResponse { sequence: self.run_count.fetch_add(1, SeqCst) }))
    }

    async fn postpone(
        &self,
        request: Request<PostponeRequest>,
    ) -> Result<Response<PostponeResponse>, Status> {
        for _ in 0..request.get_ref().holds {
            self.holds.lock().push(request.postpone()?);
        }
        let sequence = self.run_count.fetch_add(1, SeqCst);
        match (&*request.get_ref().name, sequence) {
            ("fail once", 0) => return Err(Status::unavailable("injected failure")),
            ("panic once", 0) => std::panic::resume_unwind(Box::new(())),
            ("pause", _) => self.resume.acquire().await.unwrap().forget(),
            ("postpone late", 0) => {
                request.call()?.caller_left().await;
                self.resume.acquire().await.unwrap().forget();
                self.holds.lock().push(request.postpone()?);
            }
            ("block", 0) => {
                while !request.call()?.has_caller_left() {
                    std::thread::sleep(Duration::from_millis(1));
                }
                self.holds.lock().push(request.postpone()?);
            }
            _ => {}
        }
        Ok(Response::new(PostponeResponse { sequence }))
    }

    async fn release(
        &self,
        _: Request<ReleaseRequest>,
    ) -> Result<Response<ReleaseResponse>, Status> {
        Err(Status::unimplemented("the tests release holds directly"))
    }
}

/// Where the cache and the interceptor are added.
enum Placement {
    AroundService,
    ServerLayer,
}

struct Fixture {
    lab: Arc<MockLab>,
    client: LabServiceClient<Channel>,
    control: Control,
}

fn new_cache() -> RetryCacheLayer {
    RetryCacheLayer::new([
        "raincheck.lab.v1.LabService/Postpone",
        "raincheck.lab.v1.LabService/Echo",
    ])
}

fn with_key<M>(key: &str, message: M) -> Request<M> {
    let mut request = Request::new(message);
    request.metadata_mut().insert("idempotency-key", key.parse().unwrap());
    request
}

fn postpone_request(key: &str, name: &str, holds: u32) -> Request<PostponeRequest> {
    with_key(key, PostponeRequest { name: name.into(), holds })
}

async fn wait_until(condition: impl Fn() -> bool) {
    let poll = async {
        while !condition() {
            sleep(Duration::from_millis(2)).await;
        }
    };
    timeout(Duration::from_secs(30), poll).await.expect("timed out waiting for the condition");
}

impl Fixture {
    async fn start(cache: &RetryCacheLayer) -> Self {
        Self::start_on(Server::builder(), cache).await
    }

    async fn start_on(server: Server, cache: &RetryCacheLayer) -> Self {
        Self::start_with(server, cache, Placement::AroundService).await
    }

    async fn start_with(server: Server, cache: &RetryCacheLayer, placement: Placement) -> Self {
        let lab = Arc::new(MockLab {
            run_count: 0.into(),
            holds: Mutex::default(),
            resume: Semaphore::new(0),
        });
        let interceptor_lab = lab.clone();
        let interceptor = move |request: Request<()>| {
            if request.metadata().contains_key("outer-hold") {
                interceptor_lab.holds.lock().push(request.postpone()?);
            }
            match request.metadata().contains_key("revoked") {
                true => Err(Status::unauthenticated("revoked")),
                false => Ok(request),
            }
        };
        let service = LabServiceServer::from_arc(lab.clone());
        let server = server.handlers(Handlers::Fixed(1));
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let address = listener.local_addr().unwrap();
        let control = server.control();
        let incoming = TcpListenerStream::new(listener);
        match placement {
            Placement::AroundService => {
                let service = InterceptedService::new(cache.layer(service), interceptor);
                tokio::spawn(server.add_service(service).serve_with_incoming(incoming))
            }
            Placement::ServerLayer => {
                let server = server.layer(InterceptorLayer::new(interceptor)).layer(cache.clone());
                tokio::spawn(server.add_service(service).serve_with_incoming(incoming))
            }
        };
        Self {
            lab,
            client: LabServiceClient::connect(format!("http://{address}")).await.unwrap(),
            control,
        }
    }

    fn send(&self, request: Request<PostponeRequest>) -> JoinHandle<Result<u64, Code>> {
        let mut client = self.client.clone();
        tokio::spawn(async move {
            client
                .postpone(request)
                .await
                .map(|response| response.get_ref().sequence)
                .map_err(|status| status.code())
        })
    }

    async fn call(&self, request: Request<PostponeRequest>) -> Result<u64, Code> {
        self.send(request).await.unwrap()
    }

    async fn wait_for_run_count(&self, run_count: u64) {
        wait_until(|| self.lab.run_count.load(SeqCst) == run_count).await;
    }

    fn take_hold(&self) -> Hold {
        self.lab.holds.lock().remove(0)
    }
}

#[tokio::test]
async fn duplicates_wait_for_holds_without_blocking_thread() {
    let fixture = Fixture::start(&new_cache()).await;
    let calls: Vec<_> = (0..50).map(|_| fixture.send(postpone_request("k", "", 2))).collect();
    wait_until(|| fixture.control.stats().in_flight == 50).await;
    fixture.wait_for_run_count(1).await;
    fixture.take_hold().release();
    assert_eq!(fixture.call(postpone_request("other", "", 0)).await, Ok(1));
    assert!(!calls.iter().any(JoinHandle::is_finished));

    fixture.take_hold().release();
    for call in calls {
        assert_eq!(call.await.unwrap(), Ok(0));
    }
    assert_eq!(fixture.call(postpone_request("k", "", 2)).await, Ok(0));
}

#[tokio::test]
async fn retry_runs_after_failure() {
    for (name, code) in [("fail once", Code::Unavailable), ("panic once", Code::Internal)] {
        let fixture = Fixture::start(&new_cache()).await;
        for expected in [Err(code), Ok(1), Ok(1)] {
            assert_eq!(fixture.call(postpone_request("k", name, 0)).await, expected);
        }
    }
}

#[tokio::test]
async fn duplicate_runs_when_original_hold_fails() {
    let fixture = Fixture::start(&new_cache()).await;
    let original = fixture.send(postpone_request("k", "", 1));
    fixture.wait_for_run_count(1).await;
    let duplicate = fixture.send(postpone_request("k", "", 1));
    wait_until(|| fixture.control.stats().in_flight == 2).await;
    fixture.take_hold().fail(Status::aborted("the write failed"));
    fixture.wait_for_run_count(2).await;
    fixture.take_hold().release();
    assert_eq!([original.await.unwrap(), duplicate.await.unwrap()], [Err(Code::Aborted), Ok(1)]);
}

#[tokio::test]
async fn cancelled_original_runs_only_once() {
    for name in ["return immediately", "pause"] {
        let fixture = Fixture::start(&new_cache()).await;
        let original = fixture.send(postpone_request("k", name, 1));
        fixture.wait_for_run_count(1).await;
        original.abort();
        let hold = fixture.take_hold();
        hold.call().caller_left().await;
        let retry = fixture.send(postpone_request("k", name, 1));
        wait_until(|| fixture.control.stats().in_flight == 2).await;
        fixture.lab.resume.add_permits(1);
        hold.release();
        assert_eq!(retry.await.unwrap(), Ok(0), "{name}");
    }
}

#[tokio::test]
async fn detached_original_can_take_holds() {
    for name in ["postpone late", "block"] {
        for (is_released, expected_sequence) in [(true, 0), (false, 1)] {
            let fixture = Fixture::start(&new_cache()).await;
            let original = fixture.send(postpone_request("k", name, 0));
            fixture.wait_for_run_count(1).await;
            original.abort();
            fixture.lab.resume.add_permits(1);
            wait_until(|| fixture.lab.holds.lock().len() == 1).await;
            let retry = fixture.send(postpone_request("k", name, 0));
            wait_until(|| fixture.control.stats().in_flight == 2).await;
            match is_released {
                true => fixture.take_hold().release(),
                false => fixture.take_hold().fail(Status::aborted("the write failed")),
            }
            assert_eq!(retry.await.unwrap(), Ok(expected_sequence), "{name}");
            wait_until(|| fixture.control.stats().in_flight == 0).await;
        }
    }
}

#[tokio::test]
async fn detached_original_keeps_permit_until_it_ends() {
    // The retention does not limit the original's lifetime.
    let fixture = Fixture::start(&new_cache().bounds(Duration::ZERO, 10_000)).await;
    let original = fixture.send(postpone_request("k", "pause", 1));
    fixture.wait_for_run_count(1).await;
    original.abort();
    let hold = fixture.take_hold();
    hold.call().caller_left().await;
    hold.release();
    // The only handler thread drops the cancelled task before it runs these calls.
    for sequence in 1..=3 {
        assert_eq!(
            fixture.call(postpone_request(&sequence.to_string(), "", 0)).await,
            Ok(sequence)
        );
    }
    sleep(Duration::from_millis(50)).await;
    wait_until(|| fixture.control.stats().in_flight == 1).await;
    fixture.lab.resume.add_permits(1);
    wait_until(|| fixture.control.stats().in_flight == 0).await;
}

#[tokio::test]
async fn cancelled_outer_hold_keeps_cached_response() {
    for placement in [Placement::AroundService, Placement::ServerLayer] {
        let fixture = Fixture::start_with(Server::builder(), &new_cache(), placement).await;
        let mut request = postpone_request("k", "pause", 0);
        request.metadata_mut().insert("outer-hold", "1".parse().unwrap());
        let original = fixture.send(request);
        fixture.wait_for_run_count(1).await;
        original.abort();
        let outer_hold = fixture.take_hold();
        outer_hold.call().caller_left().await;
        drop((outer_hold.fork(), outer_hold));
        fixture.lab.resume.add_permits(2);
        assert_eq!(fixture.call(postpone_request("k", "pause", 0)).await, Ok(0));
    }
}

#[tokio::test]
async fn key_is_scoped_to_request_caller_and_listed_method() {
    let Fixture { client, .. } = &mut Fixture::start(&new_cache()).await;
    let with_header = |header: &'static str| {
        let mut request = postpone_request("k", "", 0);
        request.metadata_mut().insert(header, "Bearer other".parse().unwrap());
        request
    };
    assert_eq!(client.postpone(postpone_request("k", "", 0)).await.unwrap().get_ref().sequence, 0);
    assert_eq!(client.postpone(with_header("authorization")).await.unwrap().get_ref().sequence, 1);
    assert_eq!(
        client.postpone(with_header("revoked")).await.unwrap_err().code(),
        Code::Unauthenticated
    );
    for status in [
        client.postpone(postpone_request("k", "another", 0)).await.unwrap_err(),
        client.echo(with_key("k", EchoRequest::default())).await.unwrap_err(),
        client.echo(with_key("", EchoRequest::default())).await.unwrap_err(),
    ] {
        assert_eq!(status.code(), Code::InvalidArgument);
    }
    for expected in [2, 3] {
        let unlisted = client.work(with_key("k", WorkRequest::default())).await.unwrap();
        assert_eq!(unlisted.get_ref().sequence, expected);
    }
}

#[tokio::test]
async fn key_follows_authenticated_caller_across_tokens() {
    let server = Server::builder()
        .authenticate(|parts| Ok(raincheck::Caller::new(parts.headers["user"].to_str().unwrap())));
    let fixture = Fixture::start_on(server, &new_cache()).await;
    for (user, token, sequence) in [("ann", "old", 0), ("bob", "old", 1), ("ann", "new", 0)] {
        let mut request = postpone_request("k", "", 0);
        request.metadata_mut().insert("user", user.parse().unwrap());
        request.metadata_mut().insert("authorization", token.parse().unwrap());
        assert_eq!(fixture.call(request).await, Ok(sequence), "{user} with the {token} token");
    }
}

#[tokio::test]
async fn full_cache_refuses_new_keys_without_evicting() {
    let cache = new_cache().bounds(Duration::from_secs(3600), 10_000).max_request_bytes(30_000);
    let mut fixture = Fixture::start(&cache).await;
    let running = fixture.send(postpone_request("running", "", 1));
    fixture.wait_for_run_count(1).await;

    let echo_request = |key, bytes| with_key(key, EchoRequest { body: vec![0; bytes].into() });
    let client = &mut fixture.client;
    assert_eq!(
        client.echo(echo_request("large", 20_000)).await.unwrap().get_ref().body.len(),
        20_000
    );
    assert_eq!(
        client.echo(echo_request("large", 20_000)).await.unwrap_err().code(),
        Code::AlreadyExists
    );
    assert_eq!(
        client.echo(echo_request("huge", 40_000)).await.unwrap_err().code(),
        Code::ResourceExhausted
    );

    let mut results = Vec::new();
    for key in 0..40 {
        results.push(fixture.call(postpone_request(&key.to_string(), "", 0)).await);
    }
    assert_eq!([results[0], results[39]], [Ok(2), Err(Code::ResourceExhausted)]);
    fixture.take_hold().release();
    assert_eq!(running.await.unwrap(), Ok(0));
    assert_eq!(fixture.call(postpone_request("running", "", 1)).await, Ok(0));
    assert_eq!(fixture.call(postpone_request("0", "", 0)).await, Ok(2));
    assert!((7_000..=10_000).contains(&cache.used_bytes()));
}

#[tokio::test]
async fn expired_key_releases_capacity() {
    let cache = new_cache().bounds(Duration::ZERO, 2_000);
    let fixture = Fixture::start(&cache).await;
    for sequence in 0..20 {
        assert_eq!(
            fixture.call(postpone_request(&(sequence % 7).to_string(), "", 0)).await,
            Ok(sequence)
        );
    }
}
