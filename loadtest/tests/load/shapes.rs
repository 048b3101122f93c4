//! The four call shapes, against plain tonic.

use crate::support::{
    TestDirectory, get_call_counts, mock,
    shapes::{Reflection, Shapes},
};

#[test]
fn each_call_shape_counts_expected_messages() {
    let directory = TestDirectory::new();
    let (server, shapes) = Shapes::start(Reflection::None);
    for (flags, sent, received) in [
        (r#"Download -d {"count":4}"#, 1, 4),
        (r#"Download -d {"count":0}"#, 1, 0),
        (r#"Download -d {"count":1000000} --stream-call-count 3"#, 1, 3),
        ("Upload -d [{},{},{}]", 3, 1),
        (r#"Upload -d '{"text":"{{randomString 9000}}"}' --stream-call-count 300"#, 300, 1),
        ("Chat -d [{},{}] --stream-call-count 5 --stream-interval 1ms", 5, 5),
    ] {
        let report =
            directory.run_load(&server, &format!("-n 6 -c 2 --call test.Shapes/{flags}"), 0);
        assert_eq!(get_call_counts(&report), [6, 6, 0, 0], "{flags}");
        let stream = report.total.stream.unwrap();
        assert_eq!([stream.messages_sent, stream.messages_received], [6 * sent, 6 * received]);
        assert_eq!(stream.first_message_ms.count(), 6 * received.min(1));
        assert_eq!(stream.message_gap_ms.count(), 6 * received.saturating_sub(1));
        assert_eq!(shapes.take_texts().len() as u64, 6 * sent);
    }
}

#[test]
fn stream_follows_interval_and_duration() {
    let directory = TestDirectory::new();
    let (server, shapes) = Shapes::start(Reflection::None);
    let paced =
        r#"Chat -d {"text":"{{messageCounter}}"} --stream-call-count 3 --stream-interval 100ms"#;
    let endless = r#"Download -d {"count":1000000,"delayMillis":20} --stream-call-duration 200ms"#;
    let timed = "Upload --stream-interval 20ms --stream-call-duration 200ms";
    for flags in [paced, endless, timed] {
        let report = directory.run_load(&server, &format!("-n 1 --call test.Shapes/{flags}"), 0);
        assert_eq!(get_call_counts(&report), [1, 1, 0, 0], "{flags}");
        assert!(report.total.latency_ms.millis(0.5).unwrap() >= 200.0, "{flags}");
        let texts = shapes.take_texts();
        assert!(flags != paced || texts == ["0", "1", "2"]);
    }
}

#[test]
fn two_way_stream_that_stays_open_ends_as_ok() {
    let (server, _) = mock::start(mock::Limits::default(), async |mut call: mock::Call| {
        let mut response = http::Response::new(());
        *response.headers_mut() = mock::build_header_map(&[("content-type", "application/grpc")]);
        let mut stream = call.responder.send_response(response, false).unwrap();
        stream.send_data(mock::EMPTY_MESSAGE.into(), false).unwrap();
        mock::hang(call).await;
    });
    // The client has half-closed, is still sending, or is blocked by flow control.
    for flags in ["--stream-call-count 1", "--stream-interval 50ms", "--stream-interval 0s"] {
        let flags = format!("--call test.Shapes/Chat -n 1 --stream-call-duration 200ms {flags}");
        let report = TestDirectory::new().run_load(&server, &flags, 0);
        assert_eq!(get_call_counts(&report), [1, 1, 0, 0], "{flags}");
        assert!(report.total.latency_ms.millis(0.5).unwrap() >= 199.0, "{flags}");
    }
}

#[test]
fn status_after_half_close_is_reported() {
    let (server, _) = mock::start(mock::Limits::default(), async |mut call: mock::Call| {
        while call.request.body_mut().data().await.is_some() {}
        let headers = [("content-type", "application/grpc"), ("grpc-status", "10")];
        call.respond_with_headers(200, &headers);
    });
    let flags = "--call test.Shapes/Chat -n 1 --stream-call-duration 100ms --stream-interval 20ms";
    assert_eq!(TestDirectory::new().run_load(&server, flags, 1).total.statuses["ABORTED"], 1);
}

#[test]
fn upload_respects_flow_control() {
    let (server, _) = mock::start(mock::Limits::default(), mock::hang);
    let flags = r#"--call test.Shapes/Upload -d '{"text":"{{randomString 1000}}"}' -n 1 -t 300ms"#;
    let report = TestDirectory::new().run_load(
        &server,
        &format!("{flags} --stream-call-count 1000000000"),
        1,
    );
    assert_eq!(report.total.statuses["DEADLINE_EXCEEDED"], 1);
    assert!(report.total.stream.unwrap().messages_sent < 200);
}

#[test]
fn compressed_requests_arrive_intact() {
    let directory = TestDirectory::new();
    let (server, shapes) = Shapes::start(Reflection::None);
    for (flag, name) in [("-e", "gzip"), ("--compression zstd", "zstd")] {
        let data = r#"[{"text":"fixed"},{"text":"call {{counter}}"}]"#;
        let report = directory.run_load(
            &server,
            &format!("--call test.Shapes/Unary -n 4 -d '{data}' {flag}"),
            0,
        );
        assert_eq!(get_call_counts(&report), [4, 4, 0, 0]);
        assert_eq!(shapes.take_texts(), ["call 1", "call 3", "fixed", "fixed"]);
        assert_eq!(shapes.headers.lock().last().unwrap()["grpc-encoding"], name);
    }
}
