//! Turns libpq's connection parameters into the driver's settings for each host.

use std::{
    net::IpAddr,
    path::{Path, PathBuf},
    time::Duration,
};

use raincheck_wire::connect::TlsOptions;
use tokio_postgres::{
    Config,
    config::{SslMode, TargetSessionAttrs},
};

use super::{
    connection_url::{Parameters, describe_parameter},
    error::describe_error,
    password_file::read_password,
};

const DEFAULT_CONNECT_TIMEOUT: Duration = Duration::from_secs(3);

/// Parameters that the driver interprets.
const DRIVER_KEYWORDS: &[&str] = &[
    "application_name",
    "channel_binding",
    "connect_timeout",
    "dbname",
    "keepalives",
    "keepalives_idle",
    "keepalives_interval",
    "keepalives_retries",
    "load_balance_hosts",
    "options",
    "password",
    "sslnegotiation",
    "target_session_attrs",
    "tcp_user_timeout",
    "user",
];

/// Parameters that this module interprets.
const HOST_KEYWORDS: &[&str] =
    &["host", "hostaddr", "passfile", "port", "sslcert", "sslkey", "sslmode", "sslrootcert"];

/// Values of otherwise unsupported parameters that the store's behaviour already satisfies.
const SATISFIED_PARAMETERS: &[(&str, &str)] = &[
    ("gssencmode", "disable"),
    ("gssencmode", "prefer"),
    ("ssl_min_protocol_version", "TLSv1.2"),
    ("sslcertmode", "allow"),
];

/// How to connect to one host of the URL.
pub(super) struct HostConfig {
    /// A host name, an IP address or the directory of a Unix socket.
    pub(super) name: String,
    pub(super) port: u16,
    /// The address to use without resolving `name`.
    pub(super) address: Option<IpAddr>,
    pub(super) connect_timeout: Duration,
    pub(super) driver: Config,
    pub(super) tls: TlsOptions,
}

impl HostConfig {
    pub(super) fn is_unix_socket(&self) -> bool {
        self.name.starts_with('/')
    }

    pub(super) fn is_local(&self) -> bool {
        match self.address.or_else(|| self.name.parse().ok()) {
            Some(address) => address.to_canonical().is_loopback(),
            None => self.name == "localhost" || self.is_unix_socket(),
        }
    }
}

/// `home` is the directory of libpq's default files.
pub(super) fn build_hosts(
    parameters: &Parameters,
    home: Option<&Path>,
) -> Result<Vec<HostConfig>, String> {
    let driver = build_driver_config(parameters)?;
    let get_list = |keyword| -> Vec<&str> {
        parameters.get(keyword).map(|list| list.split(',').collect()).unwrap_or_default()
    };
    let names = get_list("host");
    let addresses = get_list("hostaddr");
    let ports = get_list("port");
    let names = if names.is_empty() { &addresses } else { &names };
    if names.is_empty() || names.contains(&"") {
        return Err("a host is missing; name it in the URL or in PGHOST".into());
    }
    if ![0, names.len()].contains(&addresses.len()) || ports.len() > 1 && ports.len() != names.len()
    {
        return Err("hostaddr and port must have one value for each host".into());
    }
    let files = ParameterFiles { parameters, home };
    let build_host = |(index, name): (usize, &&str)| {
        let port = match ports.get(index).or(ports.first()) {
            None | Some(&"") => 5432,
            Some(port) => port.parse().map_err(|_| "port must be a number up to 65535")?,
        };
        let address = addresses.get(index).map(|address| address.parse()).transpose();
        let mut host = HostConfig {
            name: name.to_string(),
            port,
            address: address.map_err(|_| "hostaddr must be an IP address")?,
            connect_timeout: *driver.get_connect_timeout().unwrap_or(&DEFAULT_CONNECT_TIMEOUT),
            driver: driver.clone(),
            tls: TlsOptions::default(),
        };
        host.driver.host(*name).port(port);
        configure_tls(&mut host, &files)?;
        configure_password(&mut host, &files)?;
        Ok(host)
    };
    names.iter().enumerate().map(build_host).collect()
}

fn build_driver_config(parameters: &Parameters) -> Result<Config, String> {
    let mut text = String::new();
    for (keyword, value) in parameters {
        let keyword = keyword.as_str();
        let value = value.as_str();
        if DRIVER_KEYWORDS.contains(&keyword) {
            text += &format!("{keyword}='{}' ", value.replace('\\', r"\\").replace('\'', r"\'"));
        } else if !HOST_KEYWORDS.contains(&keyword)
            && !SATISFIED_PARAMETERS.contains(&(keyword, value))
        {
            return Err(format!("the parameter {} is not supported", describe_parameter(keyword)));
        }
    }
    let mut config: Config = text.parse().map_err(|error| describe_error(&error))?;
    // A standby's reads would be stale.
    config.target_session_attrs(TargetSessionAttrs::ReadWrite);
    if config.get_application_name().is_none() {
        config.application_name("raincheck-store");
    }
    Ok(config)
}

struct ParameterFiles<'a> {
    parameters: &'a Parameters,
    home: Option<&'a Path>,
}

impl ParameterFiles<'_> {
    /// The file that `keyword` names, or else `default_path` in the home directory if it exists.
    fn find_file(&self, keyword: &str, default_path: &str) -> Option<PathBuf> {
        let default = || Some(self.home?.join(default_path)).filter(|path| path.exists());
        self.parameters.get(keyword).map(PathBuf::from).or_else(default)
    }
}

fn configure_tls(host: &mut HostConfig, files: &ParameterFiles<'_>) -> Result<(), String> {
    let default_mode = if host.is_local() { "prefer" } else { "verify-full" };
    let (mode, must_verify) =
        match files.parameters.get("sslmode").map_or(default_mode, |mode| mode) {
            "disable" => (SslMode::Disable, false),
            "allow" | "prefer" => (SslMode::Prefer, false),
            "require" => (SslMode::Require, false),
            "verify-ca" | "verify-full" => (SslMode::Require, true),
            _ => return Err("sslmode must be disable, prefer, require or verify-full".into()),
        };
    // libpq uses no TLS on a Unix socket, whatever the mode.
    if mode == SslMode::Disable || host.is_unix_socket() {
        host.driver.ssl_mode(SslMode::Disable);
        host.tls.skip_verify = true;
        return Ok(());
    }
    let authorities = match mode {
        SslMode::Require => files.find_file("sslrootcert", ".postgresql/root.crt"),
        _ => files.parameters.get("sslrootcert").map(PathBuf::from),
    };
    let is_verified = must_verify || authorities.is_some();
    host.driver.ssl_mode(if is_verified { SslMode::Require } else { mode });
    host.tls.skip_verify = !is_verified;
    host.tls.authorities = authorities.filter(|path| path != Path::new("system"));
    if let Some(chain) = files.find_file("sslcert", ".postgresql/postgresql.crt") {
        let key = files.find_file("sslkey", ".postgresql/postgresql.key");
        host.tls.identity = Some((chain.clone(), key.unwrap_or(chain)));
    }
    Ok(())
}

fn configure_password(host: &mut HostConfig, files: &ParameterFiles<'_>) -> Result<(), String> {
    let (None, Some(path)) = (host.driver.get_password(), files.find_file("passfile", ".pgpass"))
    else {
        return Ok(());
    };
    let user = host.driver.get_user().unwrap_or_default();
    let database = host.driver.get_dbname().unwrap_or(user);
    let name = if host.is_unix_socket() { "localhost" } else { &host.name };
    if let Some(password) = read_password(&path, [name, &host.port.to_string(), database, user])? {
        host.driver.password(password);
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::{super::connection_url::parse_url, *};

    fn parse_hosts(url: &str) -> Result<Vec<HostConfig>, String> {
        build_hosts(&parse_url(url).unwrap(), None)
    }

    #[test]
    fn remote_hosts_are_verified_by_default() {
        let verified = (SslMode::Require, false);
        for (url, expected) in [
            ("postgres://db.example", verified),
            ("postgres://192.0.2.1", verified),
            ("postgres://localhost?hostaddr=192.0.2.1", verified),
            ("postgres://localhost?sslrootcert=ca.pem", verified),
            ("postgres://localhost", (SslMode::Prefer, true)),
            ("postgres://[::1]", (SslMode::Prefer, true)),
            ("postgres://db.example?sslmode=require", (SslMode::Require, true)),
            ("postgres://db.example?sslmode=disable", (SslMode::Disable, true)),
            ("postgres://%2Frun?sslmode=verify-full", (SslMode::Disable, true)),
        ] {
            let host = parse_hosts(url).unwrap().remove(0);
            assert_eq!((host.driver.get_ssl_mode(), host.tls.skip_verify), expected, "{url}");
        }
    }

    #[test]
    fn each_host_gets_its_port_and_the_exact_password() {
        let hosts = parse_hosts(r"postgres://ann:a'b\ c@first:1,second").unwrap();
        assert_eq!(hosts.iter().map(|host| host.port).collect::<Vec<_>>(), [1, 5432]);
        assert_eq!(hosts[1].driver.get_password(), Some(&br"a'b\ c"[..]));
    }

    #[test]
    fn unsupported_security_parameter_is_refused() {
        let error = parse_hosts("postgres://h?sslcrl=revoked.pem").err().unwrap();
        assert_eq!(error, "the parameter sslcrl (PGSSLCRL) is not supported");
        assert!(parse_hosts("postgres://h?gssencmode=require").is_err());
        assert!(parse_hosts("postgres://h?gssencmode=disable").is_ok());
    }
}
