//! Tests that an unauthenticated client's health and reflection calls cannot block other calls.

use futures_util::{StreamExt, stream::FuturesUnordered};
use raincheck::{Caller, Mark};
use tonic::{Code, Status};

use crate::support::*;

const CHECK: &str = "/grpc.health.v1.Health/Check";
const WATCH: &str = "/grpc.health.v1.Health/Watch";
const MAX_BUILTIN_CALLS: usize = 4096;

#[tokio::test]
async fn builtin_calls_take_no_permits_from_other_calls() {
    for method in [
        WATCH,
        CHECK,
        "/grpc.reflection.v1.ServerReflection/ServerReflectionInfo",
        "/grpc.reflection.v1alpha.ServerReflection/ServerReflectionInfo",
    ] {
        let server = server_builder()
            .reflection(raincheck_proto::lab::FILE_DESCRIPTOR_SET)
            .mark("test.Probe/Chat", Mark::LongLived);
        let (server, client, _handlers) = start_with_default_handlers(server).await;
        server.update_limits(|limits| {
            limits.max_in_flight = 1;
            limits.max_long_lived = 1;
        });
        let _open_calls: Vec<_> = (0..3).map(|_| client.open(method, &[])).collect();
        server.wait_until(|stats| stats.long_lived == 3).await;
        assert_eq!(client.call("Chat", "").code().await, Code::Ok, "{method}");
        client.assert_serves().await;
    }
}

#[tokio::test]
async fn builtin_call_limit_does_not_block_other_connections() {
    for (method, reason) in [(WATCH, "long-lived"), (CHECK, "in-flight")] {
        let server = server_builder().mark("test.Probe/Echo", Mark::Critical);
        let (server, client, _handlers) = start_with_default_handlers(server).await;
        let open_call = |_| {
            let mut call = client.open(method, &[("grpc-timeout", "1H")]);
            call.request.send_data(encode_prefix(1), false).unwrap();
            call
        };
        let open_calls: Vec<_> = (0..MAX_BUILTIN_CALLS).map(open_call).collect();
        server.wait_until(|stats| stats.in_flight + stats.long_lived == MAX_BUILTIN_CALLS).await;
        client.call(method, "").response().await.assert_refused(reason);

        let other_client = server.connect().await;
        other_client.assert_serves().await;
        let mut watch = other_client.call(WATCH, "");
        assert!(watch.message().await.is_some());
        for _ in 0..10 {
            assert_eq!(other_client.call(CHECK, "").code().await, Code::Ok);
        }
        drop((open_calls, watch));
        server.wait_until_idle().await;
    }
}

#[tokio::test]
async fn builtin_requests_bypass_memory_budget() {
    let (server, client, _handlers) = start_with_default_handlers(server_builder()).await;
    let declare_message = |_| {
        let mut call = client.open(CHECK, &[]);
        call.request.send_data(encode_prefix(4_000_000), false).unwrap();
        call.response()
    };
    let mut responses: FuturesUnordered<_> = (0..4).map(declare_message).collect();
    let response = responses.next().await.unwrap();
    assert_eq!(response.code, Code::Unavailable);
    assert_eq!(server.control.stats().buffered_bytes, 0);
    assert_eq!(server.connect().await.call(CHECK, "").code().await, Code::Ok);
}

#[tokio::test]
async fn new_connection_evicts_unauthenticated_connection() {
    let token = [("authorization", "secret")];
    let server = server_builder().authenticate(|parts| match parts.headers.get("authorization") {
        Some(_) => Ok(Caller::new("ann")),
        None => Err(Status::unauthenticated("no token")),
    });
    let (server, authenticated, _handlers) = start_with_default_handlers(server).await;
    assert_eq!(authenticated.call_with("Echo", &token, "").code().await, Code::Ok);
    let anonymous = server.connect().await;
    assert_eq!(anonymous.call("Echo", "").code().await, Code::Unauthenticated);
    let mut watch = anonymous.call(WATCH, "");
    assert!(watch.message().await.is_some());
    server.update_limits(|limits| limits.max_connections = 2);

    // Wait until the anonymous connection reaches the minimum age for eviction.
    tokio::time::sleep(std::time::Duration::from_secs(1)).await;
    assert_eq!(server.connect().await.call_with("Echo", &token, "").code().await, Code::Ok);
    assert!(watch.try_message().await.is_err());
    assert_eq!(authenticated.call_with("Echo", &token, "").code().await, Code::Ok);
}
