//! The exporters' connections. They share the TLS code of Raincheck's other clients, so they accept
//! the same certificates and reload files that change.

use std::{error::Error, fmt, iter::successors, sync::Arc, time::Duration};

use http::{HeaderMap, Request, Response, Uri};
use hyper_util::rt::TokioIo;
use opentelemetry_http::{Bytes, HttpClient, HttpError};
use parking_lot::Mutex;
use raincheck_wire::{
    connect::ReloadingTlsConfig,
    tls::{
        self,
        rustls::{ClientConfig, RootCertStore, pki_types::ServerName},
    },
};
use tokio::net::TcpStream;
use tokio_rustls::TlsConnector;
use tonic::transport::{Channel, Endpoint};
use tower::{BoxError, service_fn};

use crate::signal::ExporterSettings;

/// Does not connect until the first export. Call it in the context of a Tokio runtime.
pub(crate) fn build_grpc_channel(settings: &ExporterSettings) -> Result<Channel, BoxError> {
    let parse_endpoint = |url: String| {
        let endpoint = Endpoint::from_shared(url)?;
        Ok::<_, BoxError>(endpoint.timeout(settings.timeout).connect_timeout(settings.timeout))
    };
    let Some(options) = &settings.tls else {
        return Ok(parse_endpoint(settings.endpoint.clone())?.connect_lazy());
    };
    let tls = Arc::new(ReloadingTlsConfig::new(options.clone())?);
    let origin: Uri = settings.endpoint.parse()?;
    let host = origin.host().unwrap_or_default().trim_matches(['[', ']']).to_owned();
    let server_name = ServerName::try_from(host.clone())?;
    let address = (host, origin.port_u16().unwrap_or(443));
    let connector = service_fn(move |_: Uri| {
        let address = address.clone();
        let server_name = server_name.clone();
        let tls = TlsConnector::from(tls.current());
        async move {
            let socket = TcpStream::connect(address).await?;
            socket.set_nodelay(true)?;
            tls.connect(server_name, socket).await.map(TokioIo::new)
        }
    });
    // For an `https` URL, tonic would start a second TLS session inside the connector's.
    let endpoint = parse_endpoint(settings.endpoint.replacen("https:", "http:", 1))?;
    Ok(endpoint.origin(origin).connect_with_connector_lazy(connector))
}

/// A blocking client, since the SDK exports from threads that have no Tokio runtime.
pub(crate) struct HttpTransport {
    tls: Option<ReloadingTlsConfig>,
    headers: HeaderMap,
    timeout: Duration,
    /// The client, and the TLS configuration that it was built from.
    cached: Mutex<Option<(reqwest::blocking::Client, Option<Arc<ClientConfig>>)>>,
}

impl HttpTransport {
    pub(crate) fn new(settings: &ExporterSettings) -> Result<Self, BoxError> {
        Ok(Self {
            tls: settings.tls.clone().map(ReloadingTlsConfig::new).transpose()?,
            headers: settings.headers.clone(),
            timeout: settings.timeout,
            cached: Mutex::new(None),
        })
    }

    /// Builds the client on first use, and again after a certificate file has changed.
    fn get_client(&self) -> Result<reqwest::blocking::Client, BoxError> {
        let current = self.tls.as_ref().map(ReloadingTlsConfig::current);
        let mut cached = self.cached.lock();
        if let Some((client, config)) = &*cached
            && config.as_ref().map(Arc::as_ptr) == current.as_ref().map(Arc::as_ptr)
        {
            return Ok(client.clone());
        }
        let mut config = match &current {
            Some(config) => ClientConfig::clone(config),
            // reqwest requires a configuration even for plain text.
            None => ClientConfig::builder_with_provider(tls::find_crypto_provider()?)
                .with_safe_default_protocol_versions()?
                .with_root_certificates(RootCertStore::empty())
                .with_no_client_auth(),
        };
        config.alpn_protocols = vec![b"http/1.1".into()];
        let builder = reqwest::blocking::Client::builder().timeout(self.timeout);
        let client = builder.tls_backend_preconfigured(config).build()?;
        *cached = Some((client.clone(), current));
        Ok(client)
    }
}

#[async_trait::async_trait]
impl HttpClient for HttpTransport {
    async fn send_bytes(&self, mut request: Request<Bytes>) -> Result<Response<Bytes>, HttpError> {
        // The exporter omits the general variable's headers if the signal's variable is empty.
        request.headers_mut().extend(self.headers.clone());
        let client = self.get_client()?;
        // The exporter reports only "network error", even for a certificate that is not trusted.
        client.send_bytes(request).await.inspect_err(|error| {
            let error: &(dyn Error + 'static) = error.as_ref();
            let cause = successors(Some(error), |&error| error.source()).last().unwrap_or(error);
            tracing::warn!("an OTLP request failed: {cause}");
        })
    }
}

impl fmt::Debug for HttpTransport {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_struct("HttpTransport").finish_non_exhaustive()
    }
}
