//! Opens a connection to the first host in the URL that accepts writes.
//!
//! Hosts are tried here, each with a timeout, because the driver would wait indefinitely for a host
//! that accepts a connection and then hangs.

use std::{collections::HashMap, env, fs, net::IpAddr, path::PathBuf, sync::Arc, time::Instant};

use parking_lot::Mutex;
use tokio::net::lookup_host;
use tokio_postgres::config::{Config, LoadBalanceHosts};
use tokio_postgres_rustls::MakeRustlsConnect;

use super::{
    connection::{Connection, Schema, with_timeout},
    connection_url::{apply_variables, parse_url},
    hosts::{HostConfig, build_hosts},
};
use crate::engine_api::EngineError;

/// The source of the database URL.
#[derive(Clone)]
pub enum UrlSource {
    /// The URL itself.
    Text(String),
    /// A file that contains the URL. When it changes, connections are reopened.
    File(PathBuf),
}

/// A host's name and port, and one of its addresses.
type Endpoint = (String, u16, Option<IpAddr>);

pub(super) struct Connector {
    source: UrlSource,
    schema: Schema,
    /// When each endpoint last failed. Failed endpoints are tried last, oldest failure first.
    failure_times: Mutex<HashMap<Endpoint, Instant>>,
}

impl Connector {
    pub(super) fn new(source: UrlSource, schema: Schema) -> Self {
        Self { source, schema, failure_times: Mutex::default() }
    }

    pub(super) fn read_url(&self) -> Result<Arc<str>, EngineError> {
        let text = match &self.source {
            UrlSource::Text(url) => url.clone(),
            UrlSource::File(path) => fs::read_to_string(path).map_err(|error| {
                EngineError::Database(format!("cannot read {}: {error}", path.display()))
            })?,
        };
        Ok(text.trim_start_matches('\u{feff}').trim().into())
    }

    /// Rereads the certificates and the password file, so that each connection uses current ones.
    pub(super) async fn connect(&self) -> Result<Connection, EngineError> {
        let url = self.read_url()?;
        let mut hosts = read_hosts(&url)?;
        if hosts[0].driver.get_load_balance_hosts() == LoadBalanceHosts::Random {
            fastrand::shuffle(&mut hosts);
        }
        let mut causes = Vec::new();
        let mut candidates = Vec::new();
        for host in &hosts {
            match with_timeout(host.connect_timeout, resolve_host(host)).await {
                Ok(endpoints) => {
                    candidates.extend(endpoints.into_iter().map(|endpoint| (host, endpoint)))
                }
                Err(error) => {
                    let cause = error.into_cause();
                    tracing::debug!(host = host.name, cause, "cannot resolve the database host");
                    causes.push(format!("{}: {cause}", host.name));
                }
            }
        }
        {
            let mut failure_times = self.failure_times.lock();
            failure_times
                .retain(|failed, _| candidates.iter().any(|(_, endpoint)| endpoint == failed));
            candidates.sort_by_key(|(_, endpoint)| failure_times.get(endpoint).copied());
        }
        for (host, endpoint) in candidates {
            match with_timeout(host.connect_timeout, self.connect_to(host, endpoint.2, &url)).await
            {
                Ok(connection) => {
                    tracing::debug!(
                        host = host.name,
                        port = host.port,
                        address = ?endpoint.2,
                        "opened a database connection"
                    );
                    self.failure_times.lock().remove(&endpoint);
                    return Ok(connection);
                }
                Err(error) => {
                    let cause = error.into_cause();
                    tracing::debug!(
                        host = host.name,
                        port = host.port,
                        address = ?endpoint.2,
                        cause,
                        "database connection failed"
                    );
                    self.failure_times.lock().insert(endpoint, Instant::now());
                    causes.push(format!("{}:{}: {cause}", host.name, host.port));
                }
            }
        }
        causes.dedup();
        Err(EngineError::Database(causes.join("; ")))
    }

    async fn connect_to(
        &self,
        host: &HostConfig,
        address: Option<IpAddr>,
        url: &Arc<str>,
    ) -> Result<Connection, EngineError> {
        let mut config: Config = host.driver.clone();
        if let Some(address) = address {
            config.hostaddr(address);
        }
        let mut tls =
            host.tls.config().map_err(|error| EngineError::Database(error.to_string()))?;
        tls.alpn_protocols = vec![b"postgresql".into()];
        let (client, driver) = config.connect(MakeRustlsConnect::new(tls)).await?;
        let driver = tokio::spawn(driver).abort_handle();
        Ok(Connection::new(client, driver, self.schema.clone(), url.clone()))
    }
}

/// Returns the hosts of `url`, at least one, with defaults from the environment.
pub(super) fn read_hosts(url: &str) -> Result<Vec<HostConfig>, EngineError> {
    let mut parameters = parse_url(url).map_err(EngineError::Database)?;
    apply_variables(&mut parameters, |name| env::var(name).ok());
    build_hosts(&parameters, env::home_dir().as_deref()).map_err(EngineError::Database)
}

async fn resolve_host(host: &HostConfig) -> Result<Vec<Endpoint>, EngineError> {
    let new_endpoint = |address| (host.name.clone(), host.port, address);
    if host.address.is_some() || host.is_unix_socket() {
        return Ok(vec![new_endpoint(host.address)]);
    }
    let addresses = lookup_host((&*host.name, host.port)).await;
    let addresses = addresses.map_err(|error| EngineError::Database(error.to_string()))?;
    Ok(addresses.map(|address| new_endpoint(Some(address.ip()))).collect())
}
