//! Tests a server that has the user's own health service.

use raincheck::{Server, testing};
use tokio::time::sleep;
use tonic::{Code, service::Routes};
use tonic_health::{
    ServingStatus,
    pb::{HealthCheckRequest, health_client::HealthClient},
    server::health_reporter,
};

use crate::support::*;

const SERVING: i32 = 1;
const NOT_SERVING: i32 = 2;

fn build_request(service: &str) -> HealthCheckRequest {
    HealthCheckRequest { service: service.into() }
}

#[tokio::test(start_paused = true)]
async fn custom_health_is_served_until_the_drain_delay_overrides_it() {
    for is_in_routes in [false, true] {
        let (reporter, health) = health_reporter();
        reporter.set_service_status("readiness", ServingStatus::Serving).await;
        let server = match is_in_routes {
            true => Server::builder().add_routes(Routes::new(health)),
            false => Server::builder().add_service(health),
        };
        let server = server.drain_delay(seconds(10));
        let (channel, serving) =
            testing::serve_with_shutdown(server, sleep(seconds(5))).await.unwrap();
        let client = HealthClient::new(channel);
        let check = async |service| {
            let response = client.clone().check(build_request(service)).await;
            response.map(|response| response.get_ref().status).map_err(|status| status.code())
        };
        let mut watch =
            client.clone().watch(build_request("readiness")).await.unwrap().into_inner();
        assert_eq!(watch.message().await.unwrap().unwrap().status, SERVING);
        assert_eq!(check("readiness").await, Ok(SERVING));

        let (change, duration) = measure_seconds(watch.message()).await;
        assert_eq!((change.unwrap().unwrap().status, duration), (NOT_SERVING, 5));
        reporter.set_service_status("readiness", ServingStatus::Serving).await;
        assert_eq!([check("").await, check("readiness").await], [Ok(NOT_SERVING); 2]);
        assert_eq!(check("unknown").await, Err(Code::NotFound));
        assert_eq!(watch.message().await.unwrap_err().code(), Code::Unavailable);
        serving.await.unwrap().unwrap();
    }
}

#[tokio::test]
async fn builtin_health_is_served_beside_routes_without_one() {
    let handler = async |body: bytes::Bytes| body;
    let with_fallback = Routes::from(axum::Router::new().fallback(handler));
    let with_wildcards = ["/{*rest}", "/{bucket}/{*rest}", "/{bucket}/Check"]
        .map(|path| Routes::from(axum::Router::new().route(path, axum::routing::any(handler))));
    for routes in [Routes::default(), Routes::new(default_service().0), with_fallback]
        .into_iter()
        .chain(with_wildcards)
    {
        let channel = testing::serve(Server::builder().add_routes(routes)).await.unwrap();
        let response = HealthClient::new(channel).check(build_request("")).await;
        assert_eq!(response.unwrap().get_ref().status, SERVING);
    }
}
