//! The gRPC listener: a TCP address, a Unix socket, or a socket inherited from systemd.

use std::{
    io,
    net::{SocketAddr, ToSocketAddrs},
    os::unix::{fs::FileTypeExt, net::UnixStream},
    path::{Path, PathBuf},
    str::FromStr,
};

use anyhow::{Context, ensure};
use listenfd::ListenFd;
use raincheck::Server;
use tokio::net::{TcpListener, UnixListener};
use tokio_stream::wrappers::{TcpListenerStream, UnixListenerStream};

#[derive(Clone, Debug)]
pub(crate) enum Address {
    Tcp(SocketAddr),
    Unix(PathBuf),
}

/// An address, or `off`.
#[derive(Clone, Debug)]
pub(crate) struct OptionalAddress(pub(crate) Option<SocketAddr>);

pub(crate) enum Listener {
    Tcp(TcpListener),
    Unix(UnixListener),
}

fn resolve_address(text: &str) -> Result<SocketAddr, String> {
    let mut addresses =
        text.to_socket_addrs().map_err(|error| format!("expected HOST:PORT ({error})"))?;
    addresses.next().ok_or_else(|| format!("{text:?} resolves to no address"))
}

impl FromStr for Address {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        match text.strip_prefix("unix://").or(text.strip_prefix("unix:")) {
            Some(path) => Ok(Self::Unix(path.into())),
            None => resolve_address(text).map(Self::Tcp),
        }
    }
}

impl FromStr for OptionalAddress {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        (text != "off").then(|| resolve_address(text)).transpose().map(Self)
    }
}

impl Listener {
    /// Uses the socket that systemd passed, if any, and otherwise binds `address`.
    pub(crate) fn open(
        address: &Address,
        inherited_sockets: &mut ListenFd,
    ) -> anyhow::Result<Self> {
        let socket_count = inherited_sockets.len();
        ensure!(
            socket_count <= 1,
            "{socket_count} sockets were passed, and only one can be served"
        );
        if let Ok(Some(listener)) = inherited_sockets.take_tcp_listener(0) {
            listener.set_nonblocking(true)?;
            return Ok(Self::Tcp(TcpListener::from_std(listener)?));
        }
        if let Some(listener) = inherited_sockets
            .take_unix_listener(0)
            .context("the socket inherited through LISTEN_FDS")?
        {
            listener.set_nonblocking(true)?;
            return Ok(Self::Unix(UnixListener::from_std(listener)?));
        }
        match address {
            Address::Tcp(address) => Ok(Self::Tcp(raincheck::listen(*address)?)),
            Address::Unix(path) => {
                let listener = remove_stale_socket(path).and_then(|()| UnixListener::bind(path));
                let context = || format!("cannot listen on {}", path.display());
                Ok(Self::Unix(listener.with_context(context)?))
            }
        }
    }

    pub(crate) fn address(&self) -> io::Result<String> {
        Ok(match self {
            Self::Tcp(listener) => listener.local_addr()?.to_string(),
            Self::Unix(listener) => format!(
                "unix:{}",
                listener.local_addr()?.as_pathname().unwrap_or(Path::new("")).display()
            ),
        })
    }

    /// Whether only local processes can connect: a loopback address or a Unix socket.
    pub(crate) fn is_local(&self) -> io::Result<bool> {
        Ok(match self {
            Self::Tcp(listener) => listener.local_addr()?.ip().to_canonical().is_loopback(),
            Self::Unix(_) => true,
        })
    }

    pub(crate) async fn serve(
        self,
        server: Server,
        shutdown: impl Future<Output = ()>,
    ) -> anyhow::Result<()> {
        Ok(match self {
            Self::Tcp(listener) => {
                server
                    .serve_with_incoming_shutdown(TcpListenerStream::new(listener), shutdown)
                    .await
            }
            Self::Unix(listener) => {
                server
                    .serve_with_incoming_shutdown(UnixListenerStream::new(listener), shutdown)
                    .await
            }
        }?)
    }
}

/// Removes a socket file that no process listens on, since it would make `bind` fail.
fn remove_stale_socket(path: &Path) -> io::Result<()> {
    let is_socket = path.symlink_metadata().is_ok_and(|file| file.file_type().is_socket());
    let is_refused = |error: io::Error| error.kind() == io::ErrorKind::ConnectionRefused;
    if is_socket && UnixStream::connect(path).is_err_and(is_refused) {
        std::fs::remove_file(path)?;
    }
    Ok(())
}
