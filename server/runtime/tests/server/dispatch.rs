//! Tests that direct dispatch is taken where it applies, and behaves as tower dispatch does.

use std::{process::Command, sync::atomic::Ordering::SeqCst};

use bytes::Bytes;
use raincheck::Caller;
use raincheck_wire::framing::frame_message;
use tonic::{Code, Response, Status, metadata::MetadataMap};

use crate::support::*;

/// The tests of what both paths share run again, in a process that dispatches directly.
#[test]
fn shared_behavior_holds_with_direct_dispatch() {
    let modules = [
        "access::",
        "deadlines::",
        "drain::",
        "holds::",
        "inline::",
        "limits::",
        "memory::",
        "paused_clock::",
        "protocol::",
        "spans::",
        "timeouts::",
    ];
    let mut command = Command::new(std::env::current_exe().unwrap());
    let output = command.env(DIRECT_DISPATCH_VARIABLE, "1").args(modules).output().unwrap();
    let report = String::from_utf8_lossy(&output.stdout);
    assert!(
        output.status.success() && modules.iter().all(|module| report.contains(module)),
        "{report}"
    );
}

fn new_service() -> ClosureService {
    let new_metadata = || {
        let mut metadata = MetadataMap::new();
        for name in ["x-kept", "grpc-status", "te", "content-type", "raincheck-refused"] {
            metadata.insert(name, "9".parse().unwrap());
        }
        metadata
    };
    default_service()
        .0
        .unary("Describe", |request| {
            let values: Vec<_> = request.metadata().get_all("x-a").iter().collect();
            let description = format!("{values:?} {}", request.remote_addr().unwrap().ip());
            async { Ok(description.into()) }
        })
        .unary_with_metadata("Metadata", move |request| async move {
            Ok(Response::from_parts(new_metadata(), request.into_inner(), Default::default()))
        })
        .unary("Fail", move |_| async move {
            Err(Status::with_details_and_metadata(
                Code::NotFound,
                "é 100%",
                "details".into(),
                new_metadata(),
            ))
        })
        .unary("Huge", |_| async { Ok(vec![0; MAX_RESPONSE_BYTES].into()) })
        .unary("Panic", |_| async { panic!("expected by the test") })
}

/// Returns what the client sees, and whether the call came through tower.
async fn observe_call(
    is_direct: bool,
    method: &str,
    metadata: &[(&str, &str)],
    body: &[u8],
) -> (String, Code, bool) {
    let service = new_service();
    let tower_call_count = service.tower_call_count.clone();
    let server = start_server(match is_direct {
        true => server_builder().add_generated_service(service),
        false => server_builder().add_service(service),
    });
    let client = server.connect().await;
    // On this runtime's one thread, the client sends the headers and the body in one write.
    let mut call = client.open(method, metadata);
    call.request.send_data(Bytes::copy_from_slice(body), true).unwrap();
    let mut headers = Vec::new();
    for name in ["x-kept", "grpc-status", "te", "content-type", "raincheck-refused"] {
        headers.push(call.header(name).await);
    }
    let response = call.response().await;
    (format!("{headers:?} {response:?}"), response.code, tower_call_count.load(SeqCst) > 0)
}

#[tokio::test]
async fn both_paths_give_the_same_response() {
    let message = encode_message("hello").to_vec();
    let cases: [(_, &[_], _, _, _); _] = [
        ("Echo", &[], message.clone(), Code::Ok, false),
        ("Echo", &[], frame_message(b"", false), Code::Ok, false),
        ("Echo", &[("grpc-encoding", "identity")], message.clone(), Code::Ok, false),
        ("Describe", &[("x-a", "1"), ("x-a", "")], message.clone(), Code::Ok, false),
        ("Metadata", &[], message.clone(), Code::Ok, false),
        ("Fail", &[], message.clone(), Code::NotFound, false),
        ("Panic", &[], message.clone(), Code::Internal, false),
        ("Echo", &[], frame_message(b"\xff", false), Code::Internal, false),
        ("Echo", &[("grpc-encoding", "snappy")], message.clone(), Code::Unimplemented, true),
        ("Echo", &[], frame_message(b"", true), Code::Internal, true),
        ("Echo", &[], message.repeat(2), Code::Internal, true),
        ("Echo", &[], message[..7].to_vec(), Code::Internal, true),
        ("Echo", &[], Vec::new(), Code::Internal, true),
    ];
    for (method, metadata, body, expected_code, needs_tower) in cases {
        let (expected, ..) = observe_call(false, method, metadata, &body).await;
        let observed = observe_call(true, method, metadata, &body).await;
        assert_eq!(observed, (expected, expected_code, needs_tower), "{method} {body:?}");
    }
}

#[tokio::test]
async fn both_paths_limit_the_response_size() {
    for is_direct in [false, true] {
        let (_, code, used_tower) = observe_call(is_direct, "Huge", &[], &encode_message("")).await;
        assert_eq!((code, used_tower), (Code::ResourceExhausted, !is_direct));
    }
}

#[tokio::test]
async fn layer_sees_every_call_of_a_generated_service() {
    let redirect = || {
        tower::util::MapRequestLayer::new(|mut request: http::Request<tonic::body::Body>| {
            *request.uri_mut() = "/test.Probe/Fail".parse().unwrap();
            request
        })
    };
    let layer_first = server_builder().layer(redirect()).add_generated_service(new_service());
    let layer_last = server_builder().add_generated_service(new_service()).layer(redirect());
    for server in [layer_first, layer_last] {
        let server = start_server(server);
        assert_eq!(server.connect().await.call("Echo", "").code().await, Code::NotFound);
    }
}

#[tokio::test]
async fn first_service_of_a_name_is_used() {
    let first = ClosureService::default().unary("Echo", |_| async { Ok("first".into()) });
    let server =
        start_server(server_builder().add_service(first).add_generated_service(new_service()));
    assert_eq!(server.connect().await.call("Echo", "").response().await.messages, ["first"]);
}

#[tokio::test]
async fn hook_that_rewrites_the_path_selects_the_method() {
    let server = server_builder().add_generated_service(new_service()).authenticate(|head| {
        head.uri = "/test.Probe/Fail".parse().unwrap();
        Ok(Caller::new("ann"))
    });
    let server = start_server(server);
    assert_eq!(server.connect().await.call("Echo", "").code().await, Code::NotFound);
}
