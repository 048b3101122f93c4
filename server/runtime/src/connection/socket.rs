//! Prepares an accepted socket for HTTP, identifies its peer, and closes it.

use std::{any::Any, io, net::SocketAddr, sync::Arc, time::Instant};

use http::Extensions;
use tokio::{
    io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt},
    net::TcpStream,
    sync::Semaphore,
    task::yield_now,
    time::timeout_at,
};
use tokio_rustls::TlsAcceptor;
use tonic::transport::server::Connected;

use super::{context::ConnectionContext, read_ahead::ReadAhead};
use crate::types::Caller;

/// How much a closing connection discards before the thread's other connections run.
const LINGER_READ_BYTES: usize = 16 * 1024;

pub(crate) trait Io: AsyncRead + AsyncWrite + Send + Unpin + 'static {}

impl<T: AsyncRead + AsyncWrite + Send + Unpin + 'static> Io for T {}

pub(super) type Socket = Box<dyn Io>;

pub(super) struct Peer {
    /// The peer's IP address, for calls whose caller no hook identifies.
    pub(super) caller: Caller,
    /// `None` on a Unix socket.
    pub(super) address: Option<SocketAddr>,
    /// Adds what `remote_addr()` and `peer_certs()` read.
    pub(super) add_extensions: Box<dyn Fn(&mut Extensions) + Send>,
}

/// A request extension with a permit for each handler that the request's connection may run.
#[derive(Clone)]
pub(crate) struct ConnectionSemaphore(pub(crate) Arc<Semaphore>);

impl Peer {
    /// Adds `extension` to each request too.
    fn add_extension(&mut self, extension: impl Clone + Send + Sync + 'static) {
        let add_others = std::mem::replace(&mut self.add_extensions, Box::new(|_| {}));
        self.add_extensions = Box::new(move |extensions| {
            add_others(extensions);
            extensions.insert(extension.clone());
        });
    }
}

pub(super) fn remote_address(socket: &impl Connected) -> Option<SocketAddr> {
    let mut request = tonic::Request::new(());
    request.extensions_mut().insert(socket.connect_info());
    request.remote_addr()
}

/// Runs on the connection's I/O thread, where a slow TLS handshake only waits.
pub(super) async fn open(
    socket: impl Io + Connected,
    context: &ConnectionContext,
) -> io::Result<(Socket, Peer)> {
    let socket = move_to_local_reactor(socket, context)?;
    // Before TLS, since tonic reads a `TlsConnectInfo` only if it has a crypto provider's feature.
    let address = remote_address(&socket);
    let (socket, mut peer) = match context.tls.get() {
        Some(tls) => {
            let inner_info = socket.connect_info();
            let acceptor = TlsAcceptor::from(tls.into_config(context.transport.accepts_http1));
            let (socket, mut peer) =
                describe_peer(acceptor.accept(ReadAhead::new(socket)).await?, address);
            peer.add_extension(inner_info);
            (socket, peer)
        }
        None => describe_peer(socket, address),
    };
    if let Some(limit) = context.transport.max_concurrent_handlers {
        let semaphore = Semaphore::new(limit.min(Semaphore::MAX_PERMITS));
        peer.add_extension(ConnectionSemaphore(Arc::new(semaphore)));
    }
    Ok((socket, peer))
}

fn describe_peer(socket: impl Io + Connected, address: Option<SocketAddr>) -> (Socket, Peer) {
    let ip = address.map(|address| address.ip().to_canonical().to_string());
    let info = socket.connect_info();
    let add_extensions =
        Box::new(move |extensions: &mut Extensions| _ = extensions.insert(info.clone()));
    (
        Box::new(socket),
        Peer { caller: Caller::new(ip.as_deref().unwrap_or("local")), address, add_extensions },
    )
}

/// Waits until `deadline` for the peer to close. Closing a socket that the peer still writes to
/// resets it, and the peer can then lose responses that it has not read yet.
pub(super) async fn linger(mut socket: Socket, deadline: Instant) {
    let discard_input = async {
        let _ = socket.shutdown().await;
        let mut discarded = vec![0; LINGER_READ_BYTES];
        while let Ok(1..) = socket.read(&mut discarded).await {
            yield_now().await;
        }
    };
    let _ = timeout_at(deadline.into(), discard_input).await;
}

/// Moves a plain socket to this thread's reactor, which saves a wake-up of another thread for every
/// read. Any other stream stays with the runtime that created it.
fn move_to_local_reactor<T: Io>(socket: T, context: &ConnectionContext) -> io::Result<T> {
    let socket = replace_if(socket, |tcp: TcpStream| {
        context.transport.configure_socket(&tcp)?;
        TcpStream::from_std(tcp.into_std()?)
    });
    #[cfg(unix)]
    let socket = replace_if(socket?, |unix: tokio::net::UnixStream| {
        tokio::net::UnixStream::from_std(unix.into_std()?)
    });
    socket
}

/// Applies `replace` if `T` is `Known`.
fn replace_if<T: Any, Known: Any>(
    value: T,
    replace: impl FnOnce(Known) -> io::Result<Known>,
) -> io::Result<T> {
    let mut slot = Some(value);
    if let Some(known) = (&mut slot as &mut dyn Any).downcast_mut::<Option<Known>>() {
        *known = known.take().map(replace).transpose()?;
    }
    Ok(slot.expect("a value was put back"))
}
