//! A server that changes its stream limit while the connection is open.

use std::sync::{
    Arc,
    atomic::{AtomicUsize, Ordering::SeqCst},
};

use raincheck_http2::{Config, Connection, Event, FieldBuffer, OutgoingField as Field};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::TcpStream,
};

use crate::support::{Server, TestDirectory, get_call_counts, mock::EMPTY_MESSAGE};

/// Responds to each batch of requests, and sets a limit of 2 streams with its first responses.
/// Stores the size of the largest later batch in `max_batch_size`.
async fn serve_connection(mut socket: TcpStream, max_batch_size: Arc<AtomicUsize>) {
    let mut server = Connection::new_server(Config::default()).unwrap();
    let mut buffer = vec![0; 1 << 16];
    let mut is_limited = false;
    while socket.write_all_buf(server.output_mut()).await.is_ok()
        && let Ok(byte_count @ 1..) = socket.read(&mut buffer).await
    {
        let mut input = &buffer[..byte_count];
        let mut stream_ids = Vec::new();
        while let Some(event) = server.receive(&mut input, &mut FieldBuffer::default()).unwrap() {
            if let Event::Data { stream_id, is_end: true, .. } = event {
                stream_ids.push(stream_id);
            }
        }
        if is_limited {
            max_batch_size.fetch_max(stream_ids.len(), SeqCst);
        } else if !stream_ids.is_empty() {
            server.set_max_concurrent_streams(2);
            is_limited = true;
        }
        for stream_id in stream_ids {
            let headers = [(":status", "200"), ("content-type", "application/grpc")];
            let headers = headers.map(|(name, value)| Field::indexed(name, value));
            server.send_headers(stream_id, headers, false).unwrap();
            server.send_data(stream_id, &mut &EMPTY_MESSAGE[..], false).unwrap();
            server.send_headers(stream_id, [Field::indexed("grpc-status", "0")], true).unwrap();
        }
    }
}

#[test]
fn calls_wait_after_stream_limit_is_lowered() {
    let max_batch_size = Arc::new(AtomicUsize::new(0));
    let recorded_size = max_batch_size.clone();
    let server = Server::start(async move |listener| {
        serve_connection(listener.accept().await.unwrap().0, recorded_size).await;
    });
    let flags = "--call test.Shapes/Unary -n 200 -c 20 --connections 1";
    let report = TestDirectory::new().run_load(&server, flags, 0);
    assert_eq!(get_call_counts(&report), [200, 200, 0, 0]);
    assert_eq!((report.total.attempts.sent, max_batch_size.load(SeqCst)), (200, 2));
}
