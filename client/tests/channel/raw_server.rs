//! The server side of a connection at the frame level, for frames that h2 would not send or expose.

pub(crate) use raincheck_wire::frames::*;
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt, BufStream},
    net::{TcpListener, TcpStream},
};

use crate::mock_server::with_timeout;

/// The stream of a connection's first call.
pub(crate) const FIRST_STREAM_ID: u32 = 1;

pub(crate) const STATUS_200: (&str, &str) = (":status", "200");
pub(crate) const GRPC_CONTENT_TYPE: (&str, &str) = ("content-type", "application/grpc");

pub(crate) const MAX_CONCURRENT_STREAMS: u16 = 3;
pub(crate) const INITIAL_WINDOW_SIZE: u16 = 4;
pub(crate) const MAX_HEADER_LIST_SIZE: u16 = 6;

pub(crate) struct RawConnection(BufStream<TcpStream>);

impl RawConnection {
    /// Returns once the first call's headers have arrived.
    pub(crate) async fn accept_call(listener: &TcpListener) -> Self {
        let mut peer = Self(BufStream::new(with_timeout(listener.accept()).await.unwrap().0));
        let mut preface = [0; 24];
        with_timeout(peer.0.read_exact(&mut preface)).await.unwrap();
        peer.send_frame(SETTINGS, 0, 0, &[]).await;
        peer.read_next(HEADERS).await;
        peer.send_frame(SETTINGS, ACK, 0, &[]).await;
        peer
    }

    /// Buffers the frame until the next flush or read.
    pub(crate) async fn send_frame(&mut self, kind: u8, flags: u8, stream: u32, payload: &[u8]) {
        let mut frame = Vec::new();
        append_frame(&mut frame, kind, flags, stream, payload);
        self.0.write_all(&frame).await.unwrap();
    }

    pub(crate) async fn send_headers(&mut self, flags: u8, fields: &[(&str, &str)]) {
        self.send_frame(
            HEADERS,
            flags | END_HEADERS,
            FIRST_STREAM_ID,
            &encode_literals(fields.iter().copied()),
        )
        .await;
    }

    /// Returns once the client has applied the setting.
    pub(crate) async fn change_setting(&mut self, id: u16, value: u32) {
        self.send_frame(SETTINGS, 0, 0, &[&id.to_be_bytes()[..], &value.to_be_bytes()].concat())
            .await;
        self.wait_until_read().await;
    }

    /// Returns once the client's connection has read every frame sent so far.
    pub(crate) async fn wait_until_read(&mut self) {
        self.send_frame(PING, 0, 0, &[0; 8]).await;
        self.read_next(PING).await;
    }

    pub(crate) async fn flush(&mut self) {
        self.0.flush().await.unwrap();
    }

    /// Returns the payload of the next frame of type `kind`.
    pub(crate) async fn read_next(&mut self, kind: u8) -> Vec<u8> {
        self.flush().await;
        loop {
            let frame = with_timeout(read_frame(&mut self.0)).await.unwrap();
            if frame.kind == kind {
                return frame.payload;
            }
        }
    }
}
