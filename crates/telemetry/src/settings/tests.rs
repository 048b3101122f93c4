use std::{ffi::OsString, os::unix::ffi::OsStringExt};

use super::*;

/// `assignments` is `NAME=VALUE;...`, with `OTEL_` and `EXPORTER_OTLP_` omitted from each name.
fn read_settings(assignments: &str) -> (Settings, Vec<String>) {
    let lookup = |name: &str| {
        let prefix = format!("{}=", name.replace("OTEL_", "").replace("EXPORTER_OTLP_", ""));
        assignments.split(';').find_map(|pair| pair.strip_prefix(&prefix)).map(Into::into)
    };
    let mut variables = Variables::new(&lookup);
    (Settings::read(&mut variables), variables.warnings)
}

fn read_trace_settings(assignments: &str) -> TraceSettings {
    let (settings, warnings) = read_settings(&format!("{assignments};TRACES_ENDPOINT=https://a"));
    assert!(warnings.is_empty(), "{assignments}: {warnings:?}");
    settings.traces.unwrap()
}

#[test]
fn variables_select_protocol_and_endpoint() {
    for (assignments, expected, warning_count) in [
        ("", "", 0),
        ("ENDPOINT=;TRACES_EXPORTER=", "", 0),
        ("METRICS_ENDPOINT=http://a:4317", "", 0),
        ("ENDPOINT=http://a;TRACES_EXPORTER=None", "", 0),
        ("ENDPOINT=http://a;SDK_DISABLED=TRUE", "", 0),
        ("TRACES_EXPORTER=console", "", 1),
        ("TRACES_EXPORTER=OTLP", "Grpc http://localhost:4317", 0),
        ("TRACES_EXPORTER=otlp, console", "Grpc http://localhost:4317", 1),
        ("TRACES_EXPORTER=none,otlp,", "Grpc http://localhost:4317", 0),
        ("TRACES_EXPORTER=otlp;PROTOCOL=HTTP/Protobuf", "Http http://localhost:4318/v1/traces", 0),
        ("ENDPOINT=http://a:4318;TRACES_ENDPOINT=http://a:4317", "Grpc http://a:4317", 0),
        ("ENDPOINT=HTTPS://a;TRACES_ENDPOINT=;INSECURE=true", "Grpc https://a", 0),
        ("ENDPOINT=a:4317", "Grpc https://a:4317", 0),
        ("ENDPOINT=a:4317;INSECURE=True;TRACES_INSECURE=", "Grpc http://a:4317", 0),
        ("ENDPOINT=a:4317;INSECURE=true;TRACES_INSECURE=1", "Grpc https://a:4317", 1),
        ("ENDPOINT=a:4318", "Http https://a:4318/v1/traces", 0),
        ("ENDPOINT=a:4318/base/;INSECURE=true", "Http http://a:4318/base/v1/traces", 0),
        ("TRACES_ENDPOINT=http://a:4318/spans", "Http http://a:4318/spans", 0),
        ("ENDPOINT=http://a:43180", "Grpc http://a:43180", 0),
        ("ENDPOINT=http://[1::4318]", "Grpc http://[1::4318]", 0),
        ("ENDPOINT=unix:///run/otlp.sock", "Grpc unix:///run/otlp.sock", 0),
        ("ENDPOINT=http://a;PROTOCOL=http/json", "Http http://a/v1/traces", 1),
        (
            "ENDPOINT=http://a;PROTOCOL=http/protobuf;TRACES_PROTOCOL=x",
            "Http http://a/v1/traces",
            1,
        ),
        ("ENDPOINT=http://a;TRACES_ENDPOINT=ftp://a", "", 1),
        ("TRACES_ENDPOINT=http://a:99999", "", 1),
        ("TRACES_ENDPOINT=http://:1", "", 1),
        ("TRACES_ENDPOINT=a b", "", 1),
        ("TRACES_ENDPOINT=https://a;CLIENT_KEY=key.pem", "", 1),
        ("TRACES_ENDPOINT=https://a;CLIENT_CERTIFICATE=client.pem", "", 1),
    ] {
        let (settings, warnings) = read_settings(assignments);
        let exporter = settings.traces.map(|traces| traces.exporter);
        let actual =
            exporter.map(|exporter| format!("{:?} {}", exporter.protocol, exporter.endpoint));
        assert_eq!(actual.unwrap_or_default(), expected, "{assignments}");
        assert_eq!(warnings.len(), warning_count, "{assignments}: {warnings:?}");
    }
}

#[test]
fn invalid_value_warns_once_and_is_ignored() {
    let defaults = format!("{:?}", read_settings("ENDPOINT=http://a").0);
    for (name, invalid_values) in [
        ("SDK_DISABLED", "yes 1"),
        ("TRACES_EXPORTER", "console zipkin prometheus"),
        ("METRICS_EXPORTER", "console"),
        ("PROTOCOL", "thrift"),
        ("INSECURE", "no"),
        ("CERTIFICATE", "unused.pem"),
        ("COMPRESSION", "brotli"),
        ("TIMEOUT", "10s -1 99999999999999999999"),
        ("METRICS_TEMPORALITY_PREFERENCE", "gauge"),
        ("TRACES_SAMPLER", "xray"),
        ("PROPAGATORS", "b3"),
        ("RESOURCE_ATTRIBUTES", "production"),
        ("SPAN_EVENT_COUNT_LIMIT", "-1"),
        ("BSP_MAX_QUEUE_SIZE", "0 2147483647"),
        ("BSP_MAX_EXPORT_BATCH_SIZE", "0"),
        ("BSP_SCHEDULE_DELAY", "0 1.5"),
        ("BSP_EXPORT_TIMEOUT", "1s"),
        ("METRIC_EXPORT_INTERVAL", "0 18446744073709551615"),
        ("METRIC_EXPORT_TIMEOUT", "1s"),
    ] {
        for value in invalid_values.split(' ').chain([""]) {
            let (settings, warnings) = read_settings(&format!("ENDPOINT=http://a;{name}={value}"));
            assert_eq!(format!("{settings:?}"), defaults, "{name}={value}");
            assert_eq!(warnings.len(), usize::from(!value.is_empty()), "{name}: {warnings:?}");
            assert!(
                warnings.iter().all(|warning| warning.contains(name) && warning.contains(value)),
                "{warnings:?}"
            );
        }
    }
}

#[test]
fn non_utf8_value_causes_warning() {
    let lookup = |_: &str| Some(OsString::from_vec(vec![0xff]));
    let mut variables = Variables::new(&lookup);
    let settings = Settings::read(&mut variables);
    assert!(settings.traces.is_none() && settings.metrics.is_none());
    assert!(
        variables.warnings.iter().any(|warning| warning.starts_with("traces are not exported"))
    );
}

#[test]
fn prometheus_does_not_fall_back_to_otlp() {
    for (exporters, uses_otlp) in [("prometheus", false), ("otlp,Prometheus", true)] {
        let (settings, warnings) =
            read_settings(&format!("ENDPOINT=http://a;METRICS_EXPORTER={exporters}"));
        assert_eq!((settings.metrics.is_some(), warnings.len()), (uses_otlp, 1));
    }
}

#[test]
fn sampler_ignores_case_and_invalid_ratio() {
    for (sampler, ratio, expected, warning_count) in [
        ("", "", "ParentBased(AlwaysOn)", 0),
        ("ALWAYS_OFF", "", "AlwaysOff", 0),
        ("parentbased_TraceIdRatio", "0.25", "ParentBased(TraceIdRatioBased(0.25))", 0),
        ("traceidratio", "", "TraceIdRatioBased(1.0)", 0),
        ("traceidratio", "-0.5", "TraceIdRatioBased(1.0)", 1),
        ("traceidratio", "NaN", "TraceIdRatioBased(1.0)", 1),
    ] {
        let (settings, warnings) = read_settings(&format!(
            "ENDPOINT=http://a;TRACES_SAMPLER={sampler};TRACES_SAMPLER_ARG={ratio}"
        ));
        assert_eq!(format!("{:?}", settings.traces.unwrap().sampler), expected);
        assert_eq!(warnings.len(), warning_count, "{warnings:?}");
    }
}

#[test]
fn nonempty_signal_variable_overrides_general_one() {
    let ExporterSettings { tls, headers, uses_gzip, timeout, .. } = read_trace_settings(
        "CERTIFICATE=general.pem;TRACES_CERTIFICATE=traces.pem;CLIENT_CERTIFICATE=client.pem;\
         TRACES_CLIENT_CERTIFICATE=;TRACES_CLIENT_KEY=key.pem;HEADERS=api-key=a%20b;\
         TRACES_HEADERS=;COMPRESSION=GZIP;TIMEOUT=5;TRACES_TIMEOUT=0",
    )
    .exporter;
    let tls = tls.unwrap();
    assert_eq!(tls.authorities, Some("traces.pem".into()));
    assert_eq!(tls.identity, Some(("client.pem".into(), "key.pem".into())));
    assert_eq!(headers["api-key"], "a b");
    assert_eq!((uses_gzip, timeout), (true, Duration::from_millis(MAX_INTEGER)));
}

#[test]
fn warnings_quote_no_credentials() {
    for assignments in
        ["TRACES_ENDPOINT=ftp://user:s3cret@a", "ENDPOINT=a:1;HEADERS=a=b,key: s3cret"]
    {
        let (_, warnings) = read_settings(assignments);
        assert!(warnings.len() == 1 && !warnings[0].contains("s3cret"), "{warnings:?}");
    }
}
