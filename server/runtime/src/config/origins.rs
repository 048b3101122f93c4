//! The origins whose pages may call a server with gRPC-Web.

use http::{HeaderValue, Uri};

/// Each origin is in the form in which a browser sends it.
pub(crate) struct AllowedOrigins(Vec<String>);

impl AllowedOrigins {
    /// The error describes the first invalid origin.
    pub(crate) fn parse(origins: &[String]) -> Result<Self, String> {
        let parse = |text: &String| {
            normalize_origin(text).map_err(|reason| {
                format!(
                    "the gRPC-Web origin {text:?} {reason}; expected SCHEME://HOST[:PORT], such as \
                     https://app.example.com"
                )
            })
        };
        origins.iter().map(parse).collect::<Result<_, _>>().map(Self)
    }

    pub(crate) fn contains(&self, origin: &HeaderValue) -> bool {
        self.0.iter().any(|allowed| origin == allowed)
    }
}

fn normalize_origin(text: &str) -> Result<String, &'static str> {
    if text.contains('*') {
        return Err("has a wildcard");
    } else if !text.is_ascii() {
        return Err("is not ASCII (write its host in Punycode)");
    }
    let text = text.to_ascii_lowercase();
    let uri: Uri = text.parse().map_err(|_| "is not a URL")?;
    let (scheme, authority) = uri.scheme_str().zip(uri.authority()).ok_or("has no scheme")?;
    let host = authority.host();
    if uri.path() != "/" || text.contains(['?', '#']) {
        return Err("has a path, a query or a fragment");
    } else if authority.as_str().contains('@') {
        return Err("has a user name");
    } else if host.is_empty() || host.contains([',', ';']) {
        return Err("has no valid host");
    }
    match (scheme, authority.port_u16()) {
        (_, None) if authority != host => Err("has an invalid port"),
        (_, None) | ("http", Some(80)) | ("https", Some(443)) => Ok(format!("{scheme}://{host}")),
        (_, Some(port)) => Ok(format!("{scheme}://{host}:{port}")),
    }
}
