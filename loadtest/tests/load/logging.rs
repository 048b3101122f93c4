//! Diagnostic logging with `RAINCHECK_LOG_LEVEL`.

use crate::support::{
    CommandOutput, TestDirectory,
    mock::{self, Call, Limits},
};

/// Runs a load that sees a retry and a GOAWAY, and returns its standard error.
fn run_with_log_level(log_level: &str) -> String {
    let limits = Limits { streams: None, calls: Some(2) };
    let (server, _) = mock::start(limits, async |call: Call| match call.index {
        0 => call.respond_with_headers(200, &[("grpc-status", "14")]),
        _ => call.respond_ok(),
    });
    let flags = "--call test.Shapes/Unary -q -c 1 -z 500ms --retries 1 -H x-token:long-s3cret";
    let directory = TestDirectory::new();
    let mut command = directory.build_command(&TestDirectory::build_arguments(&server, flags));
    let output =
        CommandOutput::from(command.env("RAINCHECK_LOG_LEVEL", log_level).output().unwrap());
    assert_eq!(output.code, 0, "{}", output.stderr);
    output.stderr
}

#[test]
fn debug_level_logs_state_changes_only() {
    let log = run_with_log_level("debug");
    for event in
        ["connected connection_index=0", "stage started", "retry scheduled", "reconnecting"]
    {
        assert!(log.contains(event), "{event}: {log}");
    }
    assert!(log.lines().all(|line| line.contains(" raincheck")), "{log}");
    assert!(!log.contains("s3cret"), "{log}");
}

#[test]
fn empty_and_info_levels_log_nothing() {
    assert_eq!(run_with_log_level(""), "");
    assert_eq!(run_with_log_level("info"), "");
}

#[test]
fn invalid_level_produces_warning() {
    assert!(run_with_log_level("raincheck=loud").contains("ignoring RAINCHECK_LOG_LEVEL"));
}
