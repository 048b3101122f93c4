//! The flags for the store's address, authentication and TLS.

use std::path::PathBuf;

use raincheck_client::{Channel, TlsOptions, store::Store};
use raincheck_telemetry::Telemetry;
use raincheck_wire::token;

use crate::exit::{CliError, ExitStatus};

#[derive(clap::Args)]
#[command(next_help_heading = "Connection")]
pub(crate) struct ConnectionArgs {
    /// The store's address, or several addresses of the same store. https://HOST:PORT uses TLS.
    #[arg(
        long,
        global = true,
        env = "RAINCHECK_SERVER",
        default_value = "127.0.0.1:50051",
        value_name = "HOST:PORT[,HOST:PORT...]"
    )]
    server: String,

    /// Sends the bearer token in this file [default: the one in RAINCHECK_TOKEN].
    #[arg(long, global = true, value_name = "FILE")]
    token_file: Option<PathBuf>,

    /// Sends the token without TLS to an address other than loopback, where a service mesh encrypts.
    #[arg(long, global = true, env = "RAINCHECK_ALLOW_PLAINTEXT")]
    allow_plaintext: bool,

    /// Uses TLS, and trusts the certificate authorities in this PEM file instead of the system's.
    #[arg(long, global = true, env = "RAINCHECK_CACERT", value_name = "FILE")]
    cacert: Option<PathBuf>,

    /// Uses TLS, and presents this PEM certificate.
    #[arg(long, global = true, env = "RAINCHECK_CERT", value_name = "FILE", requires = "key_file")]
    cert: Option<PathBuf>,

    /// The PEM key of --cert.
    #[arg(
        id = "key_file",
        long = "key",
        global = true,
        env = "RAINCHECK_KEY",
        value_name = "FILE",
        requires = "cert"
    )]
    key: Option<PathBuf>,

    /// Uses TLS, and expects this name in the server's certificate.
    #[arg(long, global = true, env = "RAINCHECK_CNAME", value_name = "NAME")]
    cname: Option<String>,
}

impl ConnectionArgs {
    pub(crate) fn build_store(&self, telemetry: &Telemetry) -> Result<Store, CliError> {
        let mut builder = Channel::builder(&self.server).allow_plaintext(self.allow_plaintext);
        let token = token::read(self.token_file.as_deref());
        if let Some(token) =
            token.map_err(|error| CliError(ExitStatus::Usage, error.to_string()))?
        {
            builder = builder.bearer_token(token);
        }
        if self.cacert.is_some() || self.cert.is_some() || self.cname.is_some() {
            builder = builder.tls(TlsOptions {
                authorities: self.cacert.clone(),
                identity: self.cert.clone().zip(self.key.clone()),
                server_name: self.cname.clone(),
                skip_verify: false,
            });
        }
        if let Some(sampler) = telemetry.sampler() {
            builder = builder.trace(sampler);
        }
        if let Some(meter) = telemetry.meter() {
            builder = builder.meter(meter);
        }
        Ok(Store::from_builder(builder)?)
    }
}
