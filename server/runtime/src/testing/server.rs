//! A server without sockets or threads.

use std::{
    convert::Infallible,
    future::{pending, ready},
    io,
    net::{Ipv4Addr, SocketAddr},
    pin::Pin,
    task::{Context, Poll},
};

use bytes::Bytes;
use futures_util::{FutureExt, StreamExt, future::poll_immediate, stream};
use http::{Request, Response};
use hyper_util::rt::TokioIo;
use tokio::{
    io::{AsyncRead, AsyncWrite, DuplexStream, ReadBuf, duplex},
    sync::mpsc,
    task::JoinHandle,
};
use tokio_stream::wrappers::ReceiverStream;
use tonic::{
    body::Body,
    transport::{
        Channel, Endpoint,
        server::{Connected, TcpConnectInfo},
    },
};
use tower::{BoxError, Layer, Service, service_fn};

use crate::{
    error::Error,
    server::{Router, Server},
};

const SOCKET_BUFFER_BYTES: usize = 256 << 10;

/// Serves `server` in memory until the current runtime shuts down, and returns a channel to it.
///
/// Connections and handlers are tasks of that runtime, so the server follows a paused clock. Its
/// HTTP/2, hooks, admission, layers, deadlines and holds are the real ones. It differs in that:
///
/// - It starts no threads. As on tonic, a handler that blocks blocks a thread of the runtime.
/// - It uses no TLS, and `remote_addr()` is a loopback address.
///
/// A paused clock advances whenever the runtime is idle. So if another thread ends a hold, use the
/// real clock, or the call will time out first.
///
/// ```
/// # #[tokio::main(flavor = "current_thread")] async fn main() -> Result<(), Box<dyn std::error::Error>> {
/// use tonic_health::pb::{HealthCheckRequest, health_client::HealthClient};
///
/// let channel = raincheck::testing::serve(raincheck::Server::builder()).await?;
/// HealthClient::new(channel).check(HealthCheckRequest::default()).await?;
/// # Ok(()) }
/// ```
pub async fn serve<L, S, B>(server: Server<L>) -> Result<Channel, Error>
where
    L: Layer<Router, Service = S> + Send + 'static,
    S: Service<Request<Body>, Response = Response<B>> + Clone + Send + Sync + 'static,
    S::Future: Send,
    S::Error: Into<BoxError>,
    B: http_body::Body<Data = Bytes> + Send + 'static,
    B::Error: Into<BoxError>,
{
    Ok(serve_with_shutdown(server, pending()).await?.0)
}

/// Like [`serve`], but drains after `signal`. The task ends when the drain does, with the result of
/// [`Server::serve_with_shutdown`].
pub async fn serve_with_shutdown<L, S, B>(
    server: Server<L>,
    signal: impl Future<Output = ()> + Send + 'static,
) -> Result<(Channel, JoinHandle<Result<(), Error>>), Error>
where
    L: Layer<Router, Service = S> + Send + 'static,
    S: Service<Request<Body>, Response = Response<B>> + Clone + Send + Sync + 'static,
    S::Future: Send,
    S::Error: Into<BoxError>,
    B: http_body::Body<Data = Bytes> + Send + 'static,
    B::Error: Into<BoxError>,
{
    let (sockets, accepted) = mpsc::channel(1);
    // The end of `incoming` would start a drain.
    let incoming = ReceiverStream::new(accepted).chain(stream::pending()).map(Ok::<_, Infallible>);
    let mut serving =
        server.without_threads().serve_with_incoming_shutdown(incoming, signal).boxed();
    // The first poll validates the settings.
    let task = match poll_immediate(&mut serving).await {
        Some(result) => tokio::spawn(ready(Ok(result?))),
        None => tokio::spawn(serving),
    };
    let connect = service_fn(move |_| {
        let sockets = sockets.clone();
        async move {
            let (client, server) = duplex(SOCKET_BUFFER_BYTES);
            sockets
                .send(MemorySocket(server))
                .await
                .map_err(|_| io::ErrorKind::ConnectionRefused)?;
            io::Result::Ok(TokioIo::new(client))
        }
    });
    Ok((Endpoint::from_static("http://localhost").connect_with_connector_lazy(connect), task))
}

/// Has addresses, for the handlers and layers that expect those of a TCP connection.
struct MemorySocket(DuplexStream);

impl Connected for MemorySocket {
    type ConnectInfo = TcpConnectInfo;

    fn connect_info(&self) -> TcpConnectInfo {
        let address = Some(SocketAddr::from((Ipv4Addr::LOCALHOST, 0)));
        TcpConnectInfo { local_addr: address, remote_addr: address }
    }
}

impl AsyncRead for MemorySocket {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        Pin::new(&mut self.0).poll_read(cx, buffer)
    }
}

impl AsyncWrite for MemorySocket {
    fn poll_write(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.0).poll_write(cx, bytes)
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.0).poll_flush(cx)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.0).poll_shutdown(cx)
    }
}
