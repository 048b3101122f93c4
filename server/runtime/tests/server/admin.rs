//! Tests the admin port, and the metrics that it shares with OpenTelemetry.

use std::{net::SocketAddr, time::Duration};

use opentelemetry::metrics::MeterProvider;
use opentelemetry_sdk::metrics::{InMemoryMetricExporter, SdkMeterProvider};
use raincheck::{Metric, RequestExt, Server};
use serde_json::{Value, json};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::TcpStream,
};
use tonic::Code;

use crate::support::*;

struct AdminClient(SocketAddr);

async fn start_with_admin(server: Server) -> (TestServer, RawClient, DefaultHandlers, AdminClient) {
    let listener = raincheck::listen("127.0.0.1:0".parse().unwrap()).unwrap();
    let admin = AdminClient(listener.local_addr().unwrap());
    let (test_server, client, handlers) = start_with_default_handlers(server.admin(listener)).await;
    (test_server, client, handlers, admin)
}

impl AdminClient {
    async fn request(&self, line: &str) -> (u16, String) {
        let mut socket = TcpStream::connect(self.0).await.unwrap();
        socket.write_all(format!("{line} HTTP/1.0\r\n\r\n").as_bytes()).await.unwrap();
        let mut response = String::new();
        with_timeout(socket.read_to_string(&mut response)).await.unwrap();
        (response[9..12].parse().unwrap(), response.split_once("\r\n\r\n").unwrap().1.into())
    }

    async fn get_json(&self, path: &str) -> Value {
        serde_json::from_str(&self.request(&format!("GET {path}")).await.1).unwrap()
    }

    /// Polls `/status.json` until it satisfies `condition`.
    async fn wait_for_status(&self, condition: impl Fn(&Value) -> bool) -> Value {
        with_timeout(async {
            loop {
                let status = self.get_json("/status.json").await;
                if condition(&status) {
                    return status;
                }
                tokio::time::sleep(Duration::from_millis(50)).await;
            }
        })
        .await
    }

    /// Scrapes `/metrics`. The returned function takes space-separated patterns, and returns the
    /// values of the series that contain them all.
    async fn scrape_metrics(&self) -> impl Fn(&str) -> Vec<f64> {
        let (_, text) = self.request("GET /metrics").await;
        move |patterns| {
            let lines = text.lines().filter(|line| {
                !line.starts_with('#') && patterns.split(' ').all(|pattern| line.contains(pattern))
            });
            lines.map(|line| line.rsplit(' ').next().unwrap().parse().unwrap()).collect()
        }
    }
}

#[tokio::test]
async fn call_is_counted_once_with_final_status() {
    let (server, client, mut handlers, admin) = start_with_admin(server_builder()).await;
    server.update_limits(|limits| limits.max_in_flight = 1);
    let mut held = client.call("Hold", "");
    let hold = handlers.holds.next().await;
    with_timeout(async {
        while admin.scrape_metrics().await("raincheck_server_calls_held") != [1.0] {}
    })
    .await;
    assert!(held.stays_unanswered().await);
    client
        .call_with("Echo", &[("grpc-previous-rpc-attempts", "1")], "")
        .response()
        .await
        .assert_refused("in-flight");
    let metric = admin.scrape_metrics().await;
    assert!(metric("rpc_server_call_duration_seconds_count Hold").is_empty());
    assert!(metric("raincheck_server_hold_oldest_age_seconds")[0] >= 0.1);

    hold.fail(tonic::Status::data_loss(""));
    assert_eq!(held.code().await, Code::DataLoss);
    let metric = admin.scrape_metrics().await;
    assert_eq!(metric("rpc_server_call_duration_seconds_count"), [1.0, 1.0]);
    assert_eq!(
        metric(
            r#"duration_seconds_count rpc_method="test.Probe/Hold" rpc_status_code="DATA_LOSS" error_type="DATA_LOSS""#
        ),
        [1.0]
    );
    assert!(metric(r#"phase_duration_seconds_sum Hold "held""#)[0] > 0.0);
    assert_eq!(metric(r#"refusals_total "in-flight""#), [1.0]);
    assert_eq!((metric("retries_total"), metric("calls_held")), (vec![1.0], vec![0.0]));
}

#[tokio::test]
async fn failed_stream_is_counted_by_trailer_status() {
    let (_server, client, _handlers, admin) = start_with_admin(server_builder()).await;
    let mut chat = client.open("Chat", &[]);
    chat.send("fine");
    assert_eq!(chat.message().await.unwrap(), "fine");
    chat.request.send_data([&encode_prefix(1)[..], &[0xff]].concat().into(), true).unwrap();
    assert_eq!(chat.code().await, Code::Internal);
    let series = r#"call_duration_seconds_count rpc_system_name="grpc" code="INTERNAL""#;
    assert_eq!(admin.scrape_metrics().await(series), [1.0]);
}

#[tokio::test]
async fn call_labels_follow_conventions_and_omit_client_input() {
    let (_server, client, _handlers, admin) = start_with_admin(server_builder()).await;
    client.assert_serves().await;
    for index in 0..20 {
        let call = client.call_with(&format!("/unknown.Service/Method{index}"), &[], "");
        assert_eq!(call.code().await, Code::Unimplemented);
    }
    let metric = admin.scrape_metrics().await;
    let name = "rpc_server_call_duration_seconds";
    assert_eq!(metric(&format!("{name}_count")).len(), 2);
    for (labels, expected_count) in [
        (r#"rpc_method="test.Probe/Echo",rpc_status_code="OK""#, 1.0),
        (r#"rpc_method="_OTHER",rpc_status_code="UNIMPLEMENTED",error_type="UNIMPLEMENTED""#, 20.0),
    ] {
        let series = format!(r#"{name}_count{{rpc_system_name="grpc",{labels}}}"#);
        assert_eq!(metric(&series), [expected_count], "{series}");
    }
    assert_eq!(metric(&format!(r#"{name}_bucket Echo le="0.013""#)).len(), 1);
}

#[tokio::test]
async fn admin_port_evicts_idle_connections_for_probe() {
    let (_server, _wire, _handlers, admin) = start_with_admin(server_builder()).await;
    let mut idle = Vec::new();
    for _ in 0..100 {
        idle.push(TcpStream::connect(admin.0).await.unwrap());
    }
    assert_eq!(admin.request("GET /healthz").await.0, 200);
    for closed in &mut idle[..37] {
        assert_eq!(with_timeout(closed.read(&mut [0])).await.unwrap(), 0);
    }
    assert!(stays_pending(idle[37].read(&mut [0])).await);
}

#[tokio::test]
async fn queue_peak_reports_burst_once() {
    let (server, client, mut handlers, admin) = start_with_admin(server_builder()).await;
    let _running = client.call("Block", "");
    let block = handlers.blocks.next().await;
    let _queued: Vec<_> = (0..7).map(|_| client.call("Echo", "")).collect();
    server.wait_until(|stats| stats.queued == 7).await;
    drop(block);
    server.wait_until_idle().await;
    admin.get_json("/status.json").await;
    assert_eq!(admin.scrape_metrics().await("queue_peak"), [7.0]);
    assert_eq!(admin.scrape_metrics().await("queue_peak"), [0.0]);
}

#[tokio::test]
async fn unknown_methods_create_no_labels() {
    let (_server, client, _handlers, admin) = start_with_admin(server_builder()).await;
    for index in 0..1500 {
        assert_eq!(
            client.call(&format!("/no.Such/Unknown{index}"), "").code().await,
            Code::Unimplemented
        );
    }
    let metric = admin.scrape_metrics().await;
    assert_eq!(
        (metric("Unknown"), metric("call_duration_seconds_count _OTHER")),
        (vec![], vec![1500.0])
    );
}

#[tokio::test]
async fn calls_page_lists_holds_after_disconnect() {
    let (server, client, mut handlers, admin) =
        start_with_admin(server_builder().identify_by_metadata("user".parse().unwrap())).await;
    let trace_id = "0af7651916cd43dd8448eb211c80319c";
    let metadata = [
        ("user", "<b>\"ann\""),
        ("traceparent", &format!("00-{trace_id}-b7ad6b7169203331-01")),
        ("authorization", "Bearer secret"),
    ];
    let _held = client.call_with("Hold", &metadata, "secret");
    let hold = handlers.holds.next().await.named("journal");
    let fork_line = line!() + 1;
    let _fork = hold.fork();
    let _running = client.call("Block", "");
    let _queued = client.call("Echo", "");
    let block = handlers.blocks.next().await;
    server.wait_until(|stats| stats.queued == 1).await;

    let listing = admin.get_json("/calls").await;
    let phases: Vec<_> =
        listing["calls"].as_array().unwrap().iter().map(|call| &call["phase"]).collect();
    assert_eq!(phases, ["held", "running", "queued"]);
    let held = &listing["calls"][0];
    assert_eq!(
        [&held["method"], &held["caller"], &held["trace_id"]],
        ["test.Probe/Hold", metadata[0].1, trace_id]
    );
    assert_eq!(held["holds"][0]["name"], "journal");
    assert_eq!(held["holds"][1]["source"], format!("{}:{fork_line}", file!()));
    assert!(!format!("{listing}{}", admin.get_json("/status.json").await).contains("secret"));

    drop(block);
    client.connection.abort();
    server.wait_until(|stats| (stats.connections, stats.in_flight) == (0, 1)).await;
    assert_eq!(admin.get_json("/calls").await["calls"][0]["caller_has_left"], true);
}

#[tokio::test]
async fn status_attributes_refusals_to_reason_method_and_caller() {
    let (server, client, mut handlers, admin) =
        start_with_admin(server_builder().identify_by_metadata("user".parse().unwrap())).await;
    client.assert_serves().await;
    server.update_limits(|limits| limits.quotas = vec!["rate=1/h,caller=bob".parse().unwrap()]);
    let call_echo = async |user| client.call_with("Echo", &[("user", user)], "").response().await;
    call_echo("bob").await;
    call_echo("bob").await.assert_refused("quota");
    let status = admin.wait_for_status(|status| !status["diagnosis"].is_null()).await;
    assert_eq!(
        status["diagnosis"],
        json!({
            "overloaded": false, "symptom": "refused", "reason": "quota",
            "method": "test.Probe/Echo", "caller": "bob",
        })
    );

    server.update_limits(|limits| limits.max_in_flight = 1);
    let _held = client.call("Hold", "");
    let _hold = handlers.holds.next().await;
    call_echo("ann").await.assert_refused("in-flight");
    let status = admin.wait_for_status(|status| status["diagnosis"]["overloaded"] == true).await;
    assert_eq!(
        [&status["diagnosis"]["reason"], &status["diagnosis"]["caller"]],
        ["in-flight", "ann"]
    );
    assert_eq!(
        status["callers"][0]["refused_per_second"],
        status["reasons"]["in-flight"]["per_second"]
    );
}

#[tokio::test]
async fn status_reports_overload_before_first_refusal() {
    let (_server, client, mut handlers, admin) =
        start_with_admin(server_builder().identify_by_metadata("user".parse().unwrap())).await;
    let _running = client.call("Block", "");
    let _block = handlers.blocks.next().await;
    let _queued = client.call_with("Echo", &[("user", "ann")], "");
    let status = admin.wait_for_status(|status| !status["diagnosis"].is_null()).await;
    assert_eq!(
        status["diagnosis"],
        json!({
            "overloaded": true, "symptom": "delayed", "reason": "queue-delay",
            "method": "test.Probe/Echo", "caller": "ann",
        })
    );
    // Neither call arrived or ended in the seconds that have passed since.
    let next_second = status["uptime_seconds"].as_f64().unwrap() as u64 + 1;
    admin
        .wait_for_status(|status| {
            status["history"].as_array().unwrap().iter().any(|bucket| {
                [&bucket["second"], &bucket["peak_in_flight"], &bucket["peak_queued"]]
                    == [next_second, 2, 1]
            })
        })
        .await;
}

#[tokio::test]
async fn readiness_fails_only_on_drain_or_set_serving() {
    let (mut server, client, mut handlers, admin) =
        start_with_admin(server_builder().drain_delay(Duration::from_secs(600))).await;
    let probe_statuses =
        async || [admin.request("GET /healthz").await.0, admin.request("GET /readyz").await.0];
    server.update_limits(|limits| limits.max_in_flight = 1);
    let _running = client.call("Block", "");
    let _block = handlers.blocks.next().await;
    client.call("Echo", "").response().await.assert_refused("in-flight");
    assert_eq!(probe_statuses().await, [200, 200]);
    server.control.set_serving(false);
    assert_eq!(probe_statuses().await, [200, 503]);
    server.control.set_serving(true);
    server.begin_drain();
    server.wait_until(|_| !server.control.is_serving()).await;
    assert_eq!(probe_statuses().await, [200, 503]);
    assert_eq!(admin.request("POST /status.json").await.0, 405);
}

#[tokio::test]
async fn opentelemetry_exports_same_metrics() {
    let exporter = InMemoryMetricExporter::default();
    let provider = SdkMeterProvider::builder().with_periodic_exporter(exporter.clone()).build();
    let (server, client, _handlers, admin) =
        start_with_admin(server_builder().meter(provider.meter("test"))).await;
    server
        .control
        .histogram(Metric {
            name: "test.batch.size",
            unit: "{write}",
            help: "Writes",
            bounds: &[1.0, 10.0],
        })
        .record(7.0);
    client.assert_serves().await;
    assert_eq!(admin.scrape_metrics().await("test_batch_size_bucket"), [0.0, 1.0, 1.0]);

    tokio::time::sleep(Duration::from_millis(60)).await;
    provider.force_flush().unwrap();
    let batches = exporter.get_finished_metrics().unwrap();
    let data = |name| {
        let mut metrics = batches
            .iter()
            .flat_map(|batch| batch.scope_metrics())
            .flat_map(|scope| scope.metrics());
        format!("{:?}", metrics.find(|metric| metric.name() == name).expect(name).data())
    };
    let calls = data("rpc.server.call.duration");
    assert!(calls.contains("test.Probe/Echo") && calls.contains("rpc.status_code"), "{calls}");
    assert!(!calls.contains("error.type"), "{calls}");
    assert!(data("test.batch.size").contains("sum: 7.0"));
    assert!(data("raincheck.server.connections").contains("value: 1.0"));
}

#[tokio::test]
async fn hold_that_outlasts_an_inline_call_is_reported() {
    let (send_hold, mut holds) = output_channel();
    let service = ClosureService::default().unary("Leak", move |request| {
        let hold = request.postpone().unwrap();
        send_hold(hold.fork());
        hold.fail(tonic::Status::aborted(""));
        async { Ok(bytes::Bytes::new()) }
    });
    let listener = raincheck::listen("127.0.0.1:0".parse().unwrap()).unwrap();
    let admin = AdminClient(listener.local_addr().unwrap());
    let server = start_server(Server::builder().admin(listener).add_closure_service(service));
    let client = server.connect().await;
    assert_eq!(client.call("Leak", "").code().await, Code::Aborted);
    let hold = holds.next().await;
    let find_values = admin.scrape_metrics().await;
    assert_eq!(["calls_outlived", "io_inline_calls_total"].map(find_values), [[1.0], [1.0]]);
    hold.release();
    server.wait_until_idle().await;
}
