//! Tests that layers and the `on_call_end` hook see the status that the client gets.

use std::convert::Infallible;

use bytes::Bytes;
use futures_util::{FutureExt, StreamExt, future::BoxFuture};
use http_body_util::BodyExt;
use raincheck::{
    CallEnd, Caller, Limits, RequestExt, Router, Server, retry_cache::RetryCacheLayer, testing,
};
use tokio::time::sleep;
use tonic::{Code, Status, body::Body};
use tower::{Service, ServiceExt, layer::layer_fn, service_fn, util::MapRequestLayer};

use crate::support::*;

type LayerFuture = BoxFuture<'static, Result<http::Response<Body>, Infallible>>;

/// Serves `service` behind a layer that reports each status, and where it was found.
async fn serve_with_status_layer(
    server: Server,
    service: ClosureService,
) -> (ProbeClient, HandlerOutputs<(&'static str, Code)>) {
    let (send_to_test, statuses) = output_channel();
    let report = move |part, headers: &http::HeaderMap| {
        Status::from_header_map(headers).inspect(|status| send_to_test((part, status.code())));
    };
    let layer = layer_fn(move |router: Router| {
        let report = report.clone();
        router.map_response(move |response: http::Response<Body>| {
            report("headers", response.headers());
            response.map(|body| {
                body.map_frame(move |frame| {
                    frame.trailers_ref().inspect(|trailers| report("trailers", trailers));
                    frame
                })
            })
        })
    });
    let channel = testing::serve(server.add_service(service).layer(layer)).await.unwrap();
    (ProbeClient(channel), statuses)
}

#[tokio::test(start_paused = true)]
async fn layer_sees_the_result_of_holds() {
    let (service, mut handlers) = default_service();
    let (client, mut statuses) = serve_with_status_layer(Server::builder(), service).await;
    for (request, failure, expected) in [
        ("", None, ("trailers", Code::Ok)),
        ("", Some(Status::data_loss("")), ("headers", Code::DataLoss)),
        ("fail", Some(Status::data_loss("")), ("headers", Code::NotFound)),
    ] {
        let client = client.clone();
        let call = tokio::spawn(async move { client.call("Hold", request).await });
        let hold = handlers.holds.next().await;
        let mut other_hold = Some(hold.fork());
        sleep(seconds(1)).await;
        assert!(statuses.is_empty() && !call.is_finished());
        match failure {
            Some(status) => hold.fail(status),
            None => hold.release(),
        }
        sleep(seconds(1)).await;
        // Only a hold's failure after the handler's success does not wait for the other hold.
        assert_eq!(call.is_finished(), expected.1 == Code::DataLoss);
        other_hold.take().unwrap().release();
        let code = call.await.unwrap().map_or_else(|status| status.code(), |_| Code::Ok);
        assert_eq!((code, statuses.next().await), (expected.1, expected));
    }
}

#[tokio::test(start_paused = true)]
async fn layer_sees_statuses_that_the_server_decides() {
    let service = default_service()
        .0
        .unary("Wait", |_| std::future::pending())
        .unary("Leak", async |request| {
            std::mem::forget(request.postpone()?);
            Ok(Bytes::new())
        })
        .unary("Drop", async |request| {
            drop(request.postpone()?);
            Ok(Bytes::new())
        })
        .streaming("Endless", |_| Ok(pace_messages(usize::MAX, seconds(1)).map(Ok)));
    let server = Server::builder().timeout(seconds(5));
    let control = server.control();
    let (client, mut statuses) = serve_with_status_layer(server, service).await;
    for (method, request_bytes, expected) in [
        ("Wait", 0, Code::DeadlineExceeded),
        ("Leak", 0, Code::DeadlineExceeded),
        ("Drop", 0, Code::Internal),
        ("Echo", 5 << 20, Code::ResourceExhausted),
    ] {
        let request = futures_util::stream::iter([vec![0; request_bytes].into()]);
        assert_eq!(client.stream(method, request).await.unwrap_err().code(), expected);
        assert_eq!(statuses.next().await, ("headers", expected), "{method}");
    }
    let (result, ()) =
        tokio::join!(client.call("Endless", ""), sleep(seconds(3)).map(|()| control.fail("")));
    assert_eq!(result.unwrap_err().code(), Code::Unavailable);
    assert_eq!(statuses.next().await, ("trailers", Code::Unavailable));
}

#[tokio::test(start_paused = true)]
async fn hold_inside_the_response_stream_ends_below_a_layer() {
    let service = ClosureService::default().streaming("Download", |request| {
        let mut hold = Some(request.postpone()?);
        Ok(pace_messages(5, seconds(1)).map(move |body| {
            hold.take().into_iter().for_each(raincheck::Hold::release);
            Ok(body)
        }))
    });
    let (client, mut statuses) = serve_with_status_layer(Server::builder(), service).await;
    assert_eq!(client.call("Download", "").await.unwrap().len(), 5);
    assert_eq!(statuses.next().await, ("trailers", Code::Ok));
}

#[tokio::test(start_paused = true)]
async fn layer_releases_its_own_hold_after_the_response() {
    let layer = layer_fn(|router: Router| {
        service_fn(move |request: http::Request<Body>| -> LayerFuture {
            let hold = request.postpone().unwrap();
            let response = router.clone().call(request);
            async move {
                let fork = hold.fork();
                hold.release();
                response.await.inspect(|_| fork.release())
            }
            .boxed()
        })
    });
    let server = Server::builder().add_service(default_service().0).layer(layer);
    let client = ProbeClient(testing::serve(server).await.unwrap());
    assert_eq!(client.call("Echo", "hello").await.unwrap(), ["hello"]);
}

#[tokio::test(start_paused = true)]
async fn call_end_hook_sees_every_call_with_its_phases() {
    let (send_to_test, mut ends) = output_channel();
    let record_end = move |end: &CallEnd<'_>| {
        let CallEnd { method, caller, code, refusal, held, waiting, .. } = end;
        send_to_test(format!("{method} {caller} {code:?} {refusal:?} {held:?} {waiting:?}"));
        assert_ne!(end.code, Code::Cancelled, "a panic in the hook must not affect other calls");
    };
    let service = default_service().0.unary("Slow", async |request| {
        sleep(seconds(2)).await;
        let hold = request.postpone()?;
        tokio::spawn(sleep(seconds(3)).map(|()| hold.fail(Status::data_loss(""))));
        Ok(Bytes::new())
    });
    let server = Server::builder()
        .add_closure_service(service)
        .limits(Limits { max_in_flight: 1, ..Limits::default() })
        .authenticate(|head| match head.uri.path().ends_with("Secret") {
            true => Err(Status::unauthenticated("")),
            false => Ok(Caller::new("ann")),
        })
        .on_call_end(record_end);
    let client = ProbeClient(testing::serve(server).await.unwrap());
    _ = tokio::time::timeout(seconds(1), client.call("Slow", "")).await;
    assert_eq!(ends.next().await, "test.Probe/Slow ann Cancelled None 0ns 1s");
    sleep(seconds(1)).await;
    _ = tokio::join!(client.call("Slow", ""), sleep(seconds(1)).then(|()| client.call("Echo", "")));
    _ = client.call("Secret", "").await;
    client.call("Echo", "").await.unwrap();
    for expected in [
        r#"test.Probe/Echo ann Unavailable Some("in-flight") 0ns 0ns"#,
        "test.Probe/Slow ann DataLoss None 3s 2s",
        "test.Probe/Secret 127.0.0.1 Unauthenticated None 0ns 0ns",
        "test.Probe/Echo ann Ok None 0ns 0ns",
    ] {
        assert_eq!(ends.next().await, expected);
    }
    assert!(ends.is_empty());
}

#[tokio::test(start_paused = true)]
async fn full_memory_budget_loses_no_committed_response() {
    let (send_hold, mut holds) = output_channel();
    let respond = move |request: tonic::Request<Message>| {
        send_hold(request.postpone().unwrap());
        async { Ok(Bytes::from(vec![0; 100_000])) }
    };
    let service = ClosureService::default().unary("Plain", respond.clone()).unary("Keyed", respond);
    let add_key = MapRequestLayer::new(|mut request: http::Request<Body>| {
        request.headers_mut().insert("idempotency-key", "k".parse().unwrap());
        request
    });
    let server = Server::builder().layer(add_key).layer(RetryCacheLayer::new(["test.Probe/Keyed"]));
    let control = server.control();
    let client = ProbeClient(testing::serve(server.add_service(service)).await.unwrap());
    #[expect(clippy::async_yields_async, reason = "the returned future finishes the call later")]
    let mut start_call = async |method| {
        let client = client.clone();
        let call = tokio::spawn(async move { client.call(method, "").await.map(drop) });
        let hold = holds.next().await;
        sleep(seconds(1)).await;
        async move {
            hold.release();
            call.await.unwrap().map_err(|status| status.code())
        }
    };
    let set_budget = |max_buffered_bytes| {
        control.set_limits(Limits { max_buffered_bytes, ..Limits::default() }).unwrap()
    };
    let (first, second) = (start_call("Plain").await, start_call("Plain").await);
    set_budget(260_000);
    let keyed = start_call("Keyed").await;
    assert_eq!(keyed.await, Err(Code::Unavailable));
    set_budget(120_000);
    assert_eq!([first.await, second.await], [Ok(()); 2]);
    client.call("Keyed", "").await.unwrap();
    assert!(holds.is_empty(), "the keyed call ran again");
}
