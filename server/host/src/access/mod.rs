//! Access control: the TLS configuration, and the tokens and certificates of principals.

pub(crate) mod file;

use std::{path::PathBuf, sync::Arc};

use anyhow::{Context, bail, ensure};
use clap::Args;
use parking_lot::RwLock;
use raincheck::{ClientCertificates, Control, Server, Tls};
use raincheck_auth::Credentials;

use crate::listener::Listener;

#[derive(Args, Clone)]
#[command(next_help_heading = "Access (the files are reloaded when they change)")]
pub(crate) struct AccessSettings {
    /// Serve TLS with this PEM certificate chain
    #[arg(long, value_name = "FILE", requires = "tls_key")]
    tls_cert: Option<PathBuf>,

    /// The certificate's PEM private key
    #[arg(long, value_name = "FILE", requires = "tls_cert")]
    tls_key: Option<PathBuf>,

    /// Accept client certificates from these PEM CAs. Without --access, each has all permissions
    #[arg(long, value_name = "FILE", requires = "tls_cert")]
    tls_client_ca: Option<PathBuf>,

    /// Accept the one bearer token in this file, with all permissions
    #[arg(long, value_name = "FILE")]
    token_file: Option<PathBuf>,

    /// A TOML file of principals, with their tokens or certificates and their permissions
    #[arg(long, value_name = "FILE")]
    access: Option<PathBuf>,

    /// Start without authentication even on an address other than loopback
    #[arg(long)]
    allow_anonymous: bool,

    /// Accept tokens without TLS on an address other than loopback, where a service mesh encrypts
    #[arg(long)]
    allow_plaintext: bool,
}

/// The access settings, with the TLS configuration and credentials loaded from their files.
pub(crate) struct Access {
    settings: AccessSettings,
    tls: Option<Tls>,
    credentials: Arc<RwLock<Credentials>>,
}

impl Access {
    pub(crate) fn load(settings: AccessSettings) -> anyhow::Result<Self> {
        let credentials = Arc::new(RwLock::new(settings.load_credentials()?));
        Ok(Self { tls: settings.load_tls()?, credentials, settings })
    }

    /// Configures TLS and authentication on `server`. Fails if a non-loopback `listener` would
    /// accept anonymous calls or plaintext tokens without the flag that allows it.
    pub(crate) fn apply_access_control(
        &self,
        mut server: Server,
        listener: &Listener,
    ) -> anyhow::Result<Server> {
        let AccessSettings { tls_client_ca, token_file, access, allow_anonymous, .. } =
            &self.settings;
        let is_local = listener.is_local()?;
        if let Some(tls) = &self.tls {
            server = server.tls_config(tls.clone());
        }
        if tls_client_ca.is_none() && token_file.is_none() && access.is_none() {
            let message = format!(
                "anyone who reaches {} could call this server; \
                 set --token-file, --access or --tls-client-ca, or else --allow-anonymous",
                listener.address()?
            );
            ensure!(is_local || *allow_anonymous, raincheck::Error::InvalidSetting(message));
            return Ok(server);
        }
        if !is_local && self.tls.is_none() && !self.settings.allow_plaintext {
            bail!(raincheck::Error::InvalidSetting(format!(
                "tokens would be sent in plain text to {}, which is not a loopback address; set \
                 --tls-cert and --tls-key, or --allow-plaintext if a service mesh encrypts connections",
                listener.address()?
            )));
        }
        let credentials = self.credentials.clone();
        Ok(server.authenticate(move |parts| {
            let principal = credentials.read().authenticate(parts)?;
            let caller = principal.caller().clone();
            parts.extensions.insert(principal);
            Ok(caller)
        }))
    }

    pub(crate) fn files(&self) -> impl Iterator<Item = &PathBuf> {
        let AccessSettings { tls_cert, tls_key, tls_client_ca, token_file, access, .. } =
            &self.settings;
        [tls_cert, tls_key, tls_client_ca, token_file, access].into_iter().flatten()
    }

    pub(crate) fn reload_tls(&self, control: &Control) -> anyhow::Result<()> {
        self.settings.load_tls()?.into_iter().for_each(|tls| control.set_tls_config(tls));
        Ok(())
    }

    pub(crate) fn reload_credentials(&self) -> anyhow::Result<()> {
        let credentials = self.settings.load_credentials()?;
        *self.credentials.write() = credentials;
        Ok(())
    }
}

impl AccessSettings {
    fn load_tls(&self) -> anyhow::Result<Option<Tls>> {
        // Client certificates are optional, because health checks and token clients present none.
        let client_ca = self.tls_client_ca.as_deref();
        let client_certificates =
            client_ca.map_or(ClientCertificates::Ignored, ClientCertificates::Optional);
        let paths = self.tls_cert.as_deref().zip(self.tls_key.as_deref());
        Ok(paths
            .map(|(chain, key)| Tls::from_pem_files(chain, key, client_certificates))
            .transpose()?)
    }

    fn load_credentials(&self) -> anyhow::Result<Credentials> {
        let mut credentials = Credentials::new(self.access.is_none());
        if let Some(path) = &self.token_file {
            file::add_token(path, &mut credentials).with_context(|| path.display().to_string())?;
        }
        if let Some(path) = &self.access {
            file::add_principals(path, self.tls_client_ca.is_some(), &mut credentials)
                .with_context(|| path.display().to_string())?;
        }
        Ok(credentials)
    }
}
