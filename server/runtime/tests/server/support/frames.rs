//! A client that writes HTTP/2 frames directly, for frames that h2's client cannot send or expose.

use std::net::SocketAddr;

pub(crate) use raincheck_wire::frames::*;
use tokio::{
    io::{AsyncWriteExt, BufReader},
    net::{
        TcpStream,
        tcp::{OwnedReadHalf, OwnedWriteHalf},
    },
};

use super::with_timeout;

pub(crate) struct FrameClient {
    reader: BufReader<OwnedReadHalf>,
    writer: OwnedWriteHalf,
}

pub(crate) fn stream_ids(stream_count: u32) -> impl Iterator<Item = u32> {
    (1..2 * stream_count).step_by(2)
}

fn encode_frame(kind: u8, flags: u8, stream: u32, payload: &[u8]) -> Vec<u8> {
    let mut frame = Vec::new();
    append_frame(&mut frame, kind, flags, stream, payload);
    frame
}

pub(crate) fn encode_headers(stream: u32, path: &str, metadata: &[(&str, &str)]) -> Vec<u8> {
    let required = [(":authority", "test"), (":path", path), ("content-type", "application/grpc")];
    let block =
        [&POST_HTTP, &encode_literals(required.iter().chain(metadata).copied())[..]].concat();
    encode_frame(HEADERS, END_HEADERS, stream, &block)
}

pub(crate) fn encode_data(stream: u32, bytes: &[u8], is_last: bool) -> Vec<u8> {
    encode_frame(DATA, if is_last { END_STREAM } else { 0 }, stream, bytes)
}

pub(crate) fn encode_reset(stream: u32) -> Vec<u8> {
    encode_frame(RST_STREAM, 0, stream, CANCEL)
}

/// Frames that raise the windows and the maximum frame size to 16 MiB, similar to gRPC's C core.
pub(crate) fn encode_max_size_settings() -> Vec<u8> {
    let size = [0, 0xff, 0xff, 0xff];
    let initial_window_size = [0, 4];
    let max_frame_size = [0, 5];
    let settings = [&initial_window_size[..], &size, &max_frame_size, &size].concat();
    [encode_frame(SETTINGS, 0, 0, &settings), encode_frame(WINDOW_UPDATE, 0, 0, &size)].concat()
}

impl FrameClient {
    pub(crate) async fn connect(address: SocketAddr) -> Self {
        let mut peer = Self::from_io(TcpStream::connect(address).await.unwrap());
        peer.send(PREFACE).await;
        peer
    }

    pub(crate) fn from_io(socket: TcpStream) -> Self {
        let (reader, writer) = socket.into_split();
        Self { reader: BufReader::new(reader), writer }
    }

    pub(crate) async fn send(&mut self, bytes: &[u8]) {
        self.try_send(bytes).await.unwrap();
    }

    pub(crate) async fn try_send(&mut self, bytes: &[u8]) -> std::io::Result<()> {
        self.writer.write_all(bytes).await
    }

    /// Sends `bytes` and a PING, and waits for the acknowledgement, which shows that the server has
    /// read everything. Panics if the server closes the connection.
    pub(crate) async fn send_and_ping(&mut self, mut bytes: Vec<u8>) {
        bytes.extend(encode_frame(PING, 0, 0, b"all read"));
        let pong =
            async { while read_frame(&mut self.reader).await.unwrap().payload != b"all read" {} };
        with_timeout(async { tokio::join!(self.writer.write_all(&bytes), pong) }).await.0.unwrap();
    }

    /// Reads the next frame with a nonzero stream ID.
    pub(crate) async fn next(&mut self) -> Frame {
        self.read_until(|frame| frame.stream != 0).await
    }

    /// Reads until the next GOAWAY, and returns its last stream ID.
    pub(crate) async fn next_goaway(&mut self) -> u32 {
        let goaway = self.read_until(|frame| frame.kind == GOAWAY).await;
        u32::from_be_bytes(*goaway.payload.first_chunk().unwrap())
    }

    async fn read_until(&mut self, predicate: impl Fn(&Frame) -> bool) -> Frame {
        loop {
            let frame = with_timeout(read_frame(&mut self.reader))
                .await
                .expect("the connection was closed");
            if predicate(&frame) {
                return frame;
            }
        }
    }
}
