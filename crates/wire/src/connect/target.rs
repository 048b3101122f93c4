use std::{borrow::Cow, fmt, io, net::SocketAddr, path::PathBuf, str::FromStr};

use http::uri::Authority;

/// A server's location as configured, before name resolution.
///
/// | Form | Meaning |
/// |---|---|
/// | `HOST:PORT`, `[::1]:PORT`, `dns:///HOST:PORT` | TCP, with TLS if TLS options are given |
/// | `http://HOST[:PORT]` | TCP without TLS; the port defaults to 80 |
/// | `https://HOST[:PORT]` | TCP with TLS; the port defaults to 443 |
/// | `unix:PATH`, `unix:///PATH` | A Unix socket |
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Target {
    location: HostOrPath,
    tls: Option<bool>,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
enum HostOrPath {
    Tcp(Authority, u16),
    Unix(PathBuf),
}

/// One socket address to which a [`Target`] resolves.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Address {
    /// An IP address and port.
    Tcp(SocketAddr),
    /// The path of a Unix socket.
    Unix(PathBuf),
}

/// A target that failed to parse. It omits the text, which may contain a password.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
#[error("{0}; expected HOST:PORT, [IPV6]:PORT, https://HOST[:PORT] or unix:PATH")]
pub struct InvalidTarget(&'static str);

impl Target {
    /// Whether the target's scheme requires or forbids TLS; `None` if it does neither.
    pub fn tls(&self) -> Option<bool> {
        self.tls
    }

    /// The `:authority` of calls to this target.
    pub fn authority(&self) -> Authority {
        match &self.location {
            HostOrPath::Tcp(authority, _) => authority.clone(),
            HostOrPath::Unix(_) => Authority::from_static("localhost"),
        }
    }

    /// The host, without the brackets of an IPv6 address, and the port; or a Unix socket's path.
    pub fn host_and_port(&self) -> (Cow<'_, str>, Option<u16>) {
        match &self.location {
            HostOrPath::Tcp(authority, port) => (unbracketed_host(authority).into(), Some(*port)),
            HostOrPath::Unix(path) => (path.to_string_lossy(), None),
        }
    }

    /// Resolves the host, without caching. The result is non-empty and has no duplicates.
    pub async fn resolve(&self) -> io::Result<Vec<Address>> {
        let (authority, port) = match &self.location {
            HostOrPath::Tcp(authority, port) => (authority, *port),
            HostOrPath::Unix(path) => return Ok(vec![Address::Unix(path.clone())]),
        };
        let mut addresses = Vec::new();
        for address in tokio::net::lookup_host((unbracketed_host(authority), port)).await? {
            if !addresses.contains(&Address::Tcp(address)) {
                addresses.push(Address::Tcp(address));
            }
        }
        if addresses.is_empty() {
            return Err(io::Error::new(io::ErrorKind::NotFound, "the name has no address"));
        }
        Ok(addresses)
    }
}

/// The host without the brackets of an IPv6 address.
pub(super) fn unbracketed_host(authority: &Authority) -> &str {
    authority.host().trim_start_matches('[').trim_end_matches(']')
}

impl FromStr for Target {
    type Err = InvalidTarget;

    fn from_str(text: &str) -> Result<Self, InvalidTarget> {
        if let Some(path) = text.strip_prefix("unix:") {
            let path = path.strip_prefix("//").unwrap_or(path);
            if path.is_empty() {
                return Err(InvalidTarget("the socket's path is missing"));
            }
            return Ok(Self { location: HostOrPath::Unix(path.into()), tls: None });
        }
        let (rest, tls, default_port) = match text.split_once("://") {
            None => (text, None, None),
            Some(("http", rest)) => (rest, Some(false), Some(80)),
            Some(("https", rest)) => (rest, Some(true), Some(443)),
            Some(("dns", rest)) if rest.starts_with('/') => (&rest[1..], None, None),
            Some(_) => return Err(InvalidTarget("the scheme is unknown")),
        };
        let rest = rest.strip_suffix('/').unwrap_or(rest);
        if rest.contains(['/', '?', '#', '@']) {
            return Err(InvalidTarget("a target takes no path, query or user"));
        }
        let authority = Authority::from_str(rest)
            .ok()
            .filter(|authority| !unbracketed_host(authority).is_empty())
            .ok_or(InvalidTarget("the host is not valid"))?;
        let port = if authority.host() == rest {
            default_port.ok_or(InvalidTarget("the port is missing"))?
        } else {
            let port = authority.port_u16().filter(|port| *port != 0);
            port.ok_or(InvalidTarget("the port must be a number from 1 to 65535"))?
        };
        Ok(Self { location: HostOrPath::Tcp(authority, port), tls })
    }
}

impl fmt::Display for Target {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match (&self.location, self.tls) {
            (HostOrPath::Unix(path), _) => write!(formatter, "unix:{}", path.display()),
            (HostOrPath::Tcp(authority, _), None) => write!(formatter, "{authority}"),
            (HostOrPath::Tcp(authority, _), Some(false)) => write!(formatter, "http://{authority}"),
            (HostOrPath::Tcp(authority, _), Some(true)) => write!(formatter, "https://{authority}"),
        }
    }
}

impl fmt::Display for Address {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Tcp(address) => address.fmt(formatter),
            Self::Unix(path) => write!(formatter, "unix:{}", path.display()),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn every_target_form_parses() {
        for (text, address, tls) in [
            ("127.0.0.1:7", "127.0.0.1:7", None),
            ("[::1]:7", "[::1]:7", None),
            ("dns:///127.0.0.1:7", "127.0.0.1:7", None),
            ("http://127.0.0.1/", "127.0.0.1:80", Some(false)),
            ("https://[::1]", "[::1]:443", Some(true)),
            ("unix:a/b.sock", "unix:a/b.sock", None),
            ("unix:///a/b.sock", "unix:/a/b.sock", None),
        ] {
            let target: Target = text.parse().unwrap();
            assert_eq!(target.resolve().await.unwrap()[0].to_string(), address);
            assert_eq!(target.tls(), tls, "{text}");
            assert_eq!(target.to_string().parse(), Ok(target));
        }
    }

    #[test]
    fn invalid_target_error_names_cause() {
        for (text, cause) in [
            ("localhost", "port is missing"),
            ("localhost:99999", "1 to 65535"),
            ("http://localhost:x", "1 to 65535"),
            (":80", "host"),
            ("::1:80", "host"),
            ("", "host"),
            ("grpc://a:1", "scheme"),
            ("a:1/pkg.Service", "no path"),
            ("user:secret@a:1", "no path"),
            ("unix:", "path is missing"),
        ] {
            let error = text.parse::<Target>().unwrap_err().to_string();
            assert!(error.contains(cause), "{text}: {error}");
        }
    }
}
