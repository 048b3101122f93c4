use std::{io, sync::Arc, time::Duration};

use http::uri::{Authority, Scheme};
use tokio_rustls::TlsConnector;

use super::{
    connection::Connection,
    plaintext::{PlaintextError, check_confidentiality},
    session::Session,
    socket::{self, Socket},
    target::{Address, Target, unbracketed_host},
    tls::{ReloadingTlsConfig, TlsOptions},
    transport::Transport,
};
use crate::tls::{TlsError, rustls::pki_types::ServerName};

/// The settings of a [`Connector`].
#[derive(Clone, Debug)]
pub struct Options {
    /// Enables TLS. An `https` target uses TLS even without this.
    pub tls: Option<TlsOptions>,
    /// Permits `authorization` headers without TLS off loopback, for a service mesh that encrypts.
    pub allow_plaintext: bool,
    /// The calls carry an `authorization` header, so connecting fails where that is not permitted.
    /// Otherwise the caller checks [`Connection::plaintext_error`] for each call that has one.
    pub sends_authorization: bool,
    /// Overrides the target's `:authority`.
    pub authority: Option<Authority>,
    /// The timeout for one address, from the start of connecting to the server's HTTP/2 SETTINGS.
    pub timeout: Duration,
    /// Sets `TCP_USER_TIMEOUT` on Linux, which closes a connection whose data is unacknowledged for
    /// this long. Without it, TCP retransmits for about 15 minutes.
    pub ack_timeout: Option<Duration>,
}

impl Default for Options {
    fn default() -> Self {
        Self {
            tls: None,
            allow_plaintext: false,
            sends_authorization: false,
            authority: None,
            timeout: Duration::from_secs(10),
            ack_timeout: None,
        }
    }
}

/// Why a connector could not be built or could not connect.
#[derive(Debug, thiserror::Error)]
pub enum ConnectError {
    /// The TLS options are invalid.
    #[error(transparent)]
    Settings(#[from] TlsError),
    /// The target's scheme is `http`, but TLS options are set.
    #[error("{0} is plain text, but TLS options were given; use https:// or remove the options")]
    PlainTarget(Target),
    /// The TLS server name is invalid.
    #[error("TLS server name {0:?} is not a valid DNS name or IP address")]
    ServerName(String),
    /// Name resolution failed.
    #[error("cannot resolve {0}: {1}")]
    Resolve(Target, io::Error),
    /// The socket could not connect.
    #[error("cannot connect to {0}: {1}")]
    Dial(Address, io::Error),
    /// [`Options::sends_authorization`] is set, and the connection would expose the header.
    #[error(transparent)]
    Plaintext(PlaintextError),
    /// The TLS handshake failed.
    #[error("TLS with {0} failed: {1}")]
    Tls(Address, io::Error),
    /// The HTTP/2 handshake failed. The peer may require TLS or a client certificate.
    #[error("{0} did not complete the HTTP/2 handshake: {1}")]
    Handshake(Address, io::Error),
    /// The attempt took longer than [`Options::timeout`].
    #[error("connecting to {0} timed out after {1:?}")]
    Timeout(Address, Duration),
}

/// Opens connections to one target.
#[derive(Clone)]
pub struct Connector {
    target: Target,
    authority: Authority,
    tls: Option<(Arc<ReloadingTlsConfig>, ServerName<'static>)>,
    allow_plaintext: bool,
    sends_authorization: bool,
    timeout: Duration,
    ack_timeout: Option<Duration>,
}

impl Connector {
    /// Validates `options` and loads their files, without network I/O.
    pub fn new(target: Target, options: Options) -> Result<Self, ConnectError> {
        let authority = options.authority.unwrap_or_else(|| target.authority());
        let tls = match (target.tls(), options.tls) {
            (Some(false), Some(_)) => return Err(ConnectError::PlainTarget(target)),
            (Some(true), None) => Some(build_tls_config(TlsOptions::default(), &authority)?),
            (_, tls) => tls.map(|tls| build_tls_config(tls, &authority)).transpose()?,
        };
        let Options { allow_plaintext, sends_authorization, timeout, ack_timeout, .. } = options;
        Ok(Self {
            target,
            authority,
            tls,
            allow_plaintext,
            sends_authorization,
            timeout,
            ack_timeout,
        })
    }

    /// The target that this connects to.
    pub fn target(&self) -> &Target {
        &self.target
    }

    /// Resolves the target's current addresses.
    pub async fn resolve(&self) -> Result<Vec<Address>, ConnectError> {
        let addresses = self.target.resolve().await;
        addresses.map_err(|error| ConnectError::Resolve(self.target.clone(), error))
    }

    /// Resolves the target, and tries its addresses in order until one connects.
    pub async fn connect(&self) -> Result<Connection, ConnectError> {
        Ok(self.connect_to_any(self.resolve().await?).await?.1)
    }

    /// Tries `addresses` in order until one connects.
    ///
    /// # Panics
    ///
    /// If `addresses` is empty.
    pub async fn connect_to_any(
        &self,
        addresses: Vec<Address>,
    ) -> Result<(Address, Connection), ConnectError> {
        let mut last_error = None;
        for address in addresses {
            match self.connect_to(&address).await {
                Ok(connection) => return Ok((address, connection)),
                // A handshake error is more informative than a failure to connect the socket.
                Err(ConnectError::Dial(..)) if last_error.is_some() => {}
                Err(error) => last_error = Some(error),
            }
        }
        Err(last_error.expect("a resolved target has an address"))
    }

    /// Connects to one of the target's addresses. Cancelling it closes the socket.
    pub async fn connect_to(&self, address: &Address) -> Result<Connection, ConnectError> {
        let attempt = async {
            let socket = socket::dial(address, self.ack_timeout).await;
            let (mut socket, peer_address) =
                socket.map_err(|error| ConnectError::Dial(address.clone(), error))?;
            let is_encrypted = self.tls.is_some() || self.allow_plaintext;
            let plaintext_error = check_confidentiality(peer_address, is_encrypted).err();
            if self.sends_authorization
                && let Some(error) = plaintext_error
            {
                return Err(ConnectError::Plaintext(error));
            }
            if let Some((tls, name)) = &self.tls {
                let tls_stream =
                    TlsConnector::from(tls.current()).connect(name.clone(), socket).await;
                let tls_stream =
                    tls_stream.map_err(|error| ConnectError::Tls(address.clone(), error))?;
                socket = Box::new(tls_stream) as Socket;
            }
            let scheme = if self.tls.is_some() { Scheme::HTTPS } else { Scheme::HTTP };
            let session = Session::new(scheme, self.authority.clone());
            let transport = Transport::new(socket);
            let ready = Connection { session, transport, plaintext_error }.handshake().await;
            ready.map_err(|error| ConnectError::Handshake(address.clone(), error))
        };
        let result = tokio::time::timeout(self.timeout, attempt).await;
        result.map_err(|_| ConnectError::Timeout(address.clone(), self.timeout))?
    }
}

fn build_tls_config(
    options: TlsOptions,
    authority: &Authority,
) -> Result<(Arc<ReloadingTlsConfig>, ServerName<'static>), ConnectError> {
    let name = options.server_name.as_deref().unwrap_or_else(|| unbracketed_host(authority));
    let name = ServerName::try_from(name).map_err(|_| ConnectError::ServerName(name.into()))?;
    let name = name.to_owned();
    Ok((Arc::new(ReloadingTlsConfig::new(options)?), name))
}
