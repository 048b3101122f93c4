use std::{path::PathBuf, time::Duration};

use anyhow::Result;
use http::uri::Authority;
use raincheck_wire::{
    connect::{ConnectError, Connector, Options, Target, TlsOptions},
    duration,
};

#[derive(clap::Args)]
#[command(next_help_heading = "Connections")]
pub(super) struct ConnectionArgs {
    /// Connections to open, spread over the target's addresses [default: one from each thread to each address]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u16).range(1..))]
    pub(super) connections: Option<u16>,
    /// The timeout for opening a connection
    #[arg(long, value_name = "TIME", default_value = "10s", value_parser = duration::parse_positive)]
    connect_timeout: Duration,
    /// The :authority of calls, instead of the target
    #[arg(long, value_name = "HOST")]
    authority: Option<Authority>,
    /// Use TLS, as https:// and each of the flags below imply
    #[arg(long)]
    tls: bool,
    /// Trust the certificate authorities in this PEM file, not the system's
    #[arg(long, value_name = "FILE")]
    cacert: Option<PathBuf>,
    /// Present this PEM certificate
    #[arg(long, value_name = "FILE", requires = "key")]
    cert: Option<PathBuf>,
    /// The PEM key of --cert
    #[arg(long, value_name = "FILE", requires = "cert")]
    key: Option<PathBuf>,
    /// Expect this name in the server's certificate
    #[arg(long, value_name = "NAME")]
    cname: Option<String>,
    /// Accept any certificate
    #[arg(long = "skipTLS", alias = "skip-verify")]
    skip_verify: bool,
    /// Use plain text, which is the default
    #[arg(long, conflicts_with_all = ["tls", "cacert", "cert", "cname"])]
    insecure: bool,
    /// Send a token or other authorization without TLS off loopback, where a service mesh encrypts
    #[arg(long, env = "RAINCHECK_ALLOW_PLAINTEXT")]
    allow_plaintext: bool,
}

impl ConnectionArgs {
    /// The input files that the flags name.
    pub(super) fn input_files(&self) -> impl Iterator<Item = PathBuf> {
        [&self.cacert, &self.cert, &self.key].into_iter().flatten().cloned()
    }

    pub(super) fn build_connector(
        &self,
        target: Target,
        sends_authorization: bool,
    ) -> Result<Connector> {
        anyhow::ensure!(
            !(self.insecure && target.tls() == Some(true)),
            "--insecure contradicts https://"
        );
        let tls = TlsOptions {
            authorities: self.cacert.clone(),
            identity: self.cert.clone().zip(self.key.clone()),
            server_name: self.cname.clone(),
            skip_verify: self.skip_verify,
        };
        let is_secure = self.tls
            || (self.skip_verify && !self.insecure)
            || self.cacert.is_some()
            || self.cert.is_some()
            || self.cname.is_some();
        let options = Options {
            tls: is_secure.then_some(tls),
            allow_plaintext: self.allow_plaintext,
            sends_authorization,
            authority: self.authority.clone(),
            timeout: self.connect_timeout,
            ..Options::default()
        };
        Ok(Connector::new(target, options)?)
    }
}

/// Appends a troubleshooting hint to a connect error.
pub(super) fn add_connect_hint(error: anyhow::Error) -> anyhow::Error {
    let hint = match error.downcast_ref() {
        Some(ConnectError::Handshake(..)) => {
            "if the server requires TLS pass --tls, or for mutual TLS --cert and --key"
        }
        Some(ConnectError::Tls(..)) => {
            "check that the server uses TLS, and see --cacert and --cname"
        }
        _ => return error,
    };
    anyhow::anyhow!("{error:#}; {hint}")
}
