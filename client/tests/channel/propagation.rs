//! What a handler's outgoing calls inherit from its own call.

use std::{sync::Arc, time::Duration};

use futures_util::FutureExt;
use http::HeaderMap;
use raincheck::Limits;
use raincheck_client::{Channel, in_current_call, propagate_context, without_deadline};
use raincheck_proto::lab::{EchoRequest, lab_service_client::LabServiceClient};
use raincheck_wire::{deadline, timeout};
use tonic::{Code, Request, transport::Endpoint};

use crate::{handler_server::*, mock_server::*};

const TRACE_ID: &str = "0af7651916cd43dd8448eb211c80319c";
const BAGGAGE: &str = "tenant=YQ==;tier=1,user=J%C3%BC%25";

#[derive(Clone, Copy, Debug)]
enum Caller {
    Channel,
    /// A channel whose builder sets this default timeout.
    ChannelWithTimeout(Duration),
    TonicInterceptor,
    Spawned,
    SpawnedInCurrentCall,
    WithoutDeadline,
    SpawnedWithoutDeadline,
}

async fn call_backend(caller: Caller, target: String, request: Request<EchoRequest>) -> EchoResult {
    let mut builder = Channel::builder(&target);
    match caller {
        Caller::ChannelWithTimeout(timeout) => builder = builder.timeout(timeout),
        Caller::TonicInterceptor => {
            let channel = Endpoint::new(format!("http://{target}")).unwrap().connect_lazy();
            return LabServiceClient::with_interceptor(channel, propagate_context)
                .echo(request)
                .await;
        }
        _ => {}
    }
    let call = async { LabServiceClient::new(builder.build().unwrap()).echo(request).await };
    match caller {
        Caller::Spawned => tokio::spawn(call).await.unwrap(),
        Caller::SpawnedInCurrentCall => tokio::spawn(in_current_call(call)).await.unwrap(),
        Caller::WithoutDeadline => without_deadline(call).await,
        Caller::SpawnedWithoutDeadline => tokio::spawn(without_deadline(call)).await.unwrap(),
        _ => call.await,
    }
}

fn build_request(metadata: &[(&'static str, &str)]) -> Request<EchoRequest> {
    let mut request = Request::new(EchoRequest::default());
    for (name, value) in metadata {
        request.metadata_mut().insert(*name, value.parse().unwrap());
    }
    request
}

/// Sends `incoming` metadata to a middle tier, whose handler sends `outgoing` metadata to a backend.
/// Returns the headers that the backend receives.
async fn call_through_tier(
    server_kind: ServerKind,
    caller: Caller,
    incoming: &[(&'static str, &str)],
    outgoing: &'static [(&'static str, &'static str)],
) -> HeaderMap {
    let backend = MockServer::start(&[MockAction::Echo]);
    let target = backend.target();
    let handler: EchoHandler = Arc::new(move |_| {
        let target = target.clone();
        async move {
            // Another poll, possibly on another thread, must see the same call.
            tokio::time::sleep(Duration::from_millis(1)).await;
            call_backend(caller, target, build_request(outgoing)).await
        }
        .boxed()
    });
    let channel = Channel::new(&start_server(server_kind, Limits::default(), handler)).unwrap();
    with_timeout(LabServiceClient::new(channel).echo(build_request(incoming))).await.unwrap();
    backend.state.attempts.lock().remove(0).1
}

/// Rounds `grpc-timeout` up to whole hours, so that the time that a test takes has no effect.
fn read_timeout_hours(headers: &HeaderMap) -> Option<u64> {
    assert!(headers.get_all(timeout::HEADER).iter().count() <= 1);
    let timeout = timeout::parse(headers.get(timeout::HEADER)?.as_bytes()).unwrap();
    Some(timeout.as_secs().div_ceil(3600))
}

#[tokio::test]
async fn shorter_of_remaining_time_and_own_timeout_is_sent() {
    let hours = Duration::from_hours;
    let five_hours = &[("grpc-timeout", "5H")][..];
    for (caller, incoming, outgoing, expected_hours) in [
        (Caller::Channel, five_hours, &[][..], Some(5)),
        (Caller::Channel, five_hours, &[("grpc-timeout", "9H")], Some(5)),
        (Caller::Channel, five_hours, &[("grpc-timeout", "2H")], Some(2)),
        (Caller::Channel, &[], &[], None),
        (Caller::ChannelWithTimeout(hours(9)), five_hours, &[], Some(5)),
        (Caller::ChannelWithTimeout(hours(2)), five_hours, &[], Some(2)),
        (Caller::TonicInterceptor, five_hours, &[], Some(5)),
        (Caller::TonicInterceptor, five_hours, &[("grpc-timeout", "9H")], Some(5)),
        (Caller::TonicInterceptor, five_hours, &[("grpc-timeout", "2H")], Some(2)),
        (Caller::TonicInterceptor, &[], &[], None),
        (Caller::Spawned, five_hours, &[], None),
        (Caller::SpawnedInCurrentCall, five_hours, &[], Some(5)),
        (Caller::WithoutDeadline, five_hours, &[], None),
        (Caller::WithoutDeadline, five_hours, &[("grpc-timeout", "9H")], Some(9)),
    ] {
        let headers = call_through_tier(ServerKind::Raincheck, caller, incoming, outgoing).await;
        assert_eq!(read_timeout_hours(&headers), expected_hours, "{caller:?} {outgoing:?}");
    }
}

#[tokio::test]
async fn baggage_and_trace_context_reach_next_tier() {
    let traceparent = format!("00-{TRACE_ID}-b7ad6b7169203331-01");
    for server_kind in [ServerKind::Raincheck, ServerKind::TracingRaincheck] {
        for caller in [
            Caller::Channel,
            Caller::TonicInterceptor,
            Caller::SpawnedInCurrentCall,
            Caller::SpawnedWithoutDeadline,
        ] {
            let incoming = [("baggage", BAGGAGE), ("traceparent", &traceparent)];
            let headers = call_through_tier(server_kind, caller, &incoming, &[]).await;
            assert_eq!(headers["baggage"], BAGGAGE, "{server_kind:?} {caller:?}");
            assert!(headers["traceparent"].to_str().unwrap().contains(TRACE_ID));
        }
        let incoming = [("baggage", BAGGAGE)];
        let headers = call_through_tier(server_kind, Caller::Channel, &incoming, &[]).await;
        assert_eq!(headers["baggage"], BAGGAGE, "{server_kind:?} without a trace");
        let own = &[("baggage", "own=1")];
        let headers = call_through_tier(server_kind, Caller::Channel, &incoming, own).await;
        assert!(headers.get_all("baggage").iter().eq(["own=1"]));
    }
}

#[tokio::test]
async fn inherited_deadline_is_enforced_locally() {
    let backend = MockServer::start(&[STALL]);
    for (caller, remaining_time) in [
        (Caller::Channel, Duration::ZERO),
        (Caller::TonicInterceptor, Duration::ZERO),
        (Caller::Channel, Duration::from_millis(50)),
    ] {
        let call = call_backend(caller, backend.target(), build_request(&[]));
        let deadline = Some(std::time::Instant::now() + remaining_time);
        let call = deadline::in_scope(deadline, || in_current_call(call));
        let status = with_timeout(call).await.unwrap_err();
        assert_eq!(status.code(), Code::DeadlineExceeded, "{caller:?}");
        if remaining_time.is_zero() {
            assert_eq!(status.message(), "deadline exceeded before the call could be sent");
        }
    }
}
