//! Trace context and tokens.

use std::{
    io::{BufRead, BufReader},
    net::TcpListener,
    sync::mpsc,
    thread,
    time::Duration,
};

use crate::support::{CommandOutput, TestDirectory, mock};

#[test]
fn sampled_calls_are_traced_and_slowest_listed() {
    let (sender, seen) = mpsc::channel();
    let (server, _) = mock::start(mock::Limits::default(), move |call| {
        let header =
            |name| call.request.headers().get(name).map(|value| value.to_str().unwrap().to_owned());
        sender.send((header("traceparent"), header("authorization"))).unwrap();
        async move {
            tokio::time::sleep(Duration::from_millis(if call.index == 7 { 2000 } else { 0 })).await;
            call.respond_ok();
        }
    });
    let directory = TestDirectory::new();
    directory.write("token", "a-long-s3cret\r\n");
    let report = directory.run_load(
        &server,
        "--call test.Shapes/Unary -n 100 -c 1 --trace-sample 25% --token-file token",
        0,
    );
    let (parents, tokens): (Vec<_>, Vec<_>) = seen.try_iter().unzip();
    assert_eq!(parents.iter().flatten().filter(|parent| parent.ends_with("-01")).count(), 25);
    assert!(tokens.iter().all(|token| token.as_deref() == Some("Bearer a-long-s3cret")));

    let slowest = &report.measurements.slowest_traced;
    assert_eq!(slowest.len(), 10);
    assert!(parents[7].as_ref().unwrap().contains(&slowest[0].trace_id));
    assert!(!directory.read("report.json").contains("s3cret"));
}

#[test]
fn spans_are_exported_over_http_with_gzip() {
    assert_spans_are_exported("");
}

#[test]
fn spans_are_exported_with_logging_enabled() {
    assert_spans_are_exported("warn");
}

fn assert_spans_are_exported(log_level: &str) {
    let (server, _) =
        mock::start(mock::Limits::default(), async |call: mock::Call| call.respond_ok());
    let collector = TcpListener::bind("127.0.0.1:0").unwrap();
    let directory = TestDirectory::new();
    let endpoint = format!("http://{}/v1/traces", collector.local_addr().unwrap());
    let (sender, heads) = mpsc::channel();
    thread::spawn(move || {
        let lines = BufReader::new(collector.accept().unwrap().0).lines().map_while(Result::ok);
        sender.send(lines.take_while(|line| !line.is_empty()).collect::<Vec<_>>())
    });
    let flags =
        TestDirectory::build_arguments(&server, "--call test.Shapes/Unary -n 1 --trace-sample 1");
    let mut command = directory.build_command(&flags);
    command.env_clear().envs([
        ("OTEL_EXPORTER_OTLP_TRACES_ENDPOINT", endpoint.as_str()),
        ("OTEL_EXPORTER_OTLP_PROTOCOL", "http/protobuf"),
        ("OTEL_EXPORTER_OTLP_COMPRESSION", "gzip"),
        ("RAINCHECK_LOG_LEVEL", log_level),
    ]);
    let output = CommandOutput::from(command.output().unwrap());
    assert_eq!(output.code, 0, "{}", output.stderr);
    let head = heads.recv_timeout(Duration::from_secs(60)).unwrap();
    assert!(head.iter().any(|line| line == "content-encoding: gzip"), "{head:?}");
}
