//! Whether and how one signal is exported.

use std::{path::PathBuf, time::Duration};

use http::{HeaderMap, HeaderName, HeaderValue, Uri};
use opentelemetry_otlp::OTEL_EXPORTER_OTLP_TIMEOUT_DEFAULT;
use percent_encoding::percent_decode_str;
use raincheck_wire::connect::TlsOptions;

use crate::variables::Variables;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Protocol {
    Grpc,
    Http,
}

#[derive(Debug)]
pub(crate) struct ExporterSettings {
    pub(crate) protocol: Protocol,
    /// A URL with a scheme, and for HTTP the complete path. For gRPC it may be `unix:PATH`.
    pub(crate) endpoint: String,
    /// Set if and only if the scheme is `https`.
    pub(crate) tls: Option<TlsOptions>,
    pub(crate) headers: HeaderMap,
    pub(crate) uses_gzip: bool,
    pub(crate) timeout: Duration,
}

/// `traces` or `metrics`.
#[derive(Clone, Copy)]
pub(crate) struct Signal(&'static str);

impl Signal {
    pub(crate) const TRACES: Self = Self("traces");
    pub(crate) const METRICS: Self = Self("metrics");

    /// An invalid endpoint or identity disables the signal. Ignoring it would send the data and
    /// the headers to another collector, or with less authentication, than was configured.
    pub(crate) fn read_settings(self, variables: &mut Variables) -> Option<ExporterSettings> {
        if !self.is_enabled(variables) {
            return None;
        }
        let settings = self.parse_settings(variables);
        settings.map_err(|cause| variables.add_warning(self.format_disabled(&cause))).ok()
    }

    pub(crate) fn format_disabled(self, cause: &str) -> String {
        format!("{} are not exported: {cause}", self.0)
    }

    /// The signal's own variable for `option`, then the general one.
    fn build_variable_names(self, option: &str) -> [String; 2] {
        let signal = self.0.to_uppercase();
        [format!("OTEL_EXPORTER_OTLP_{signal}_{option}"), format!("OTEL_EXPORTER_OTLP_{option}")]
    }

    fn is_enabled(self, variables: &mut Variables) -> bool {
        let name = format!("OTEL_{}_EXPORTER", self.0.to_uppercase());
        let mut selects_otlp = None;
        for exporter in variables.parse_list(&name) {
            match exporter.to_ascii_lowercase().as_str() {
                "otlp" => selects_otlp = Some(true),
                "none" => _ = selects_otlp.get_or_insert(false),
                // Falling back to OTLP would duplicate every series that is scraped.
                "prometheus" if self.0 == Self::METRICS.0 => {
                    selects_otlp.get_or_insert(false);
                    variables.add_warning(format!(
                        "{name}: {exporter:?} starts no exporter; a server has /metrics on its admin port"
                    ));
                }
                _ => variables.warn_ignored(&name, &exporter, "otlp or none"),
            }
        }
        selects_otlp.unwrap_or_else(|| {
            variables.find_first(&self.build_variable_names("ENDPOINT")).is_some()
        })
    }

    fn parse_settings(self, variables: &mut Variables) -> Result<ExporterSettings, String> {
        let (protocol, endpoint) = self.parse_endpoint(variables)?;
        let compressions = [("gzip", true), ("none", false)];
        let uses_gzip =
            variables.parse_keyword(&self.build_variable_names("COMPRESSION"), &compressions);
        let timeout = variables.parse_timeout(&self.build_variable_names("TIMEOUT"));
        Ok(ExporterSettings {
            protocol,
            tls: self.parse_tls(variables, endpoint.starts_with("https:"))?,
            endpoint,
            headers: self.parse_headers(variables),
            uses_gzip: uses_gzip.unwrap_or(false),
            timeout: timeout.unwrap_or(OTEL_EXPORTER_OTLP_TIMEOUT_DEFAULT),
        })
    }

    fn parse_protocol(self, variables: &mut Variables) -> Option<Protocol> {
        self.build_variable_names("PROTOCOL").into_iter().find_map(|name| {
            let (name, value) = variables.find_first(&[name])?;
            // The endpoint is an HTTP one, and collectors accept both encodings there.
            if value.eq_ignore_ascii_case("http/json") {
                variables
                    .add_warning(format!("{name}: {value:?} is unsupported; using http/protobuf"));
                return Some(Protocol::Http);
            }
            let protocols = [("grpc", Protocol::Grpc), ("http/protobuf", Protocol::Http)];
            variables.parse_keyword(&[name], &protocols)
        })
    }

    fn parse_endpoint(self, variables: &mut Variables) -> Result<(Protocol, String), String> {
        let protocol = self.parse_protocol(variables);
        let is_insecure = variables.parse_boolean(&self.build_variable_names("INSECURE"));
        let names = self.build_variable_names("ENDPOINT");
        let default_port = if protocol == Some(Protocol::Http) { 4318 } else { 4317 };
        let (name, value) = variables.find_first(&names).unwrap_or_else(|| {
            (names[1].clone(), format!("http://localhost:{default_port}").into())
        });
        // A URL may contain a password, so the message does not quote it.
        let error =
            || format!("{name} is not an http:// or https:// URL with a valid host and port");
        let value = value.to_str().ok_or_else(error)?;
        if value.starts_with("unix:") && protocol != Some(Protocol::Http) {
            return Ok((Protocol::Grpc, value.into()));
        }
        let default_scheme = if is_insecure { "http" } else { "https" };
        let (scheme, rest) = value.split_once("://").unwrap_or((default_scheme, value));
        let url = format!("{}://{rest}", scheme.to_ascii_lowercase());
        let uri = url.parse().ok().filter(is_http_url).ok_or_else(error)?;
        let inferred = if uri.port_u16() == Some(4318) { Protocol::Http } else { Protocol::Grpc };
        Ok(match protocol.unwrap_or(inferred) {
            Protocol::Http if name == names[1] => {
                (Protocol::Http, format!("{}/v1/{}", url.trim_end_matches('/'), self.0))
            }
            protocol => (protocol, url),
        })
    }

    fn parse_tls(
        self,
        variables: &mut Variables,
        is_https: bool,
    ) -> Result<Option<TlsOptions>, String> {
        let files = ["CERTIFICATE", "CLIENT_CERTIFICATE", "CLIENT_KEY"]
            .map(|option| variables.find_first(&self.build_variable_names(option)));
        if !is_https {
            for (name, path) in files.into_iter().flatten() {
                variables.add_warning(format!(
                    "{name}: ignoring {path:?}; the endpoint does not use TLS"
                ));
            }
            return Ok(None);
        }
        let [authorities, certificate, key] = files;
        let identity = match (certificate, key) {
            (Some((_, certificate)), Some((_, key))) => Some((certificate.into(), key.into())),
            (None, None) => None,
            (Some((name, _)), None) => return Err(format!("{name} is set without a CLIENT_KEY")),
            (None, Some((name, _))) => {
                return Err(format!("{name} is set without a CLIENT_CERTIFICATE"));
            }
        };
        let authorities = authorities.map(|(_, path)| PathBuf::from(path));
        Ok(Some(TlsOptions { authorities, identity, ..TlsOptions::default() }))
    }

    /// Headers contain credentials, so a warning gives only the entry's index.
    fn parse_headers(self, variables: &mut Variables) -> HeaderMap {
        let mut headers = HeaderMap::new();
        let Some((name, _)) = variables.find_first(&self.build_variable_names("HEADERS")) else {
            return headers;
        };
        for (index, entry) in variables.parse_list(&name).iter().enumerate() {
            let header = parse_header(entry);
            if header.and_then(|(key, value)| headers.try_insert(key, value).ok()).is_none() {
                variables.add_warning(format!(
                    "{name}: ignoring entry {}; expected NAME=VALUE",
                    index + 1
                ));
            }
        }
        headers
    }
}

/// `Uri` accepts an empty host and a port that is not a `u16`.
fn is_http_url(uri: &Uri) -> bool {
    let Some(authority) = uri.authority() else { return false };
    let has_valid_port = uri.port_u16().is_some() || authority.as_str().ends_with(authority.host());
    matches!(uri.scheme_str(), Some("http" | "https"))
        && !authority.host().is_empty()
        && has_valid_port
}

fn parse_header(entry: &str) -> Option<(HeaderName, HeaderValue)> {
    let (name, value) = entry.split_once('=')?;
    let value = Vec::from_iter(percent_decode_str(value.trim()));
    let mut value = HeaderValue::try_from(value).ok().filter(|value| !value.is_empty())?;
    value.set_sensitive(true);
    Some((name.trim().parse().ok()?, value))
}
