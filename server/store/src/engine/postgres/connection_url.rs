//! Reads a database URL and the `PG*` variables into libpq's connection parameters.
//!
//! The driver's own parser supports neither the variables nor the TLS parameters, and does not
//! report which parameters are unset. No error includes the URL, which may contain a password.

use std::collections::BTreeMap;

use percent_encoding::percent_decode_str;

/// Parameter values by libpq keyword. No value is empty.
pub(crate) type Parameters = BTreeMap<String, String>;

/// Each environment variable supplies the default of its parameter. Unsupported parameters are
/// listed too, so that a variable that requires a security check is refused rather than ignored.
const VARIABLES: &[(&str, &str)] = &[
    ("PGAPPNAME", "application_name"),
    ("PGCHANNELBINDING", "channel_binding"),
    ("PGCONNECT_TIMEOUT", "connect_timeout"),
    ("PGDATABASE", "dbname"),
    ("PGGSSENCMODE", "gssencmode"),
    ("PGHOST", "host"),
    ("PGHOSTADDR", "hostaddr"),
    ("PGLOADBALANCEHOSTS", "load_balance_hosts"),
    ("PGOPTIONS", "options"),
    ("PGPASSFILE", "passfile"),
    ("PGPASSWORD", "password"),
    ("PGPORT", "port"),
    ("PGREQUIREAUTH", "require_auth"),
    ("PGREQUIREPEER", "requirepeer"),
    ("PGSERVICE", "service"),
    ("PGSSLCERT", "sslcert"),
    ("PGSSLCERTMODE", "sslcertmode"),
    ("PGSSLCRL", "sslcrl"),
    ("PGSSLCRLDIR", "sslcrldir"),
    ("PGSSLKEY", "sslkey"),
    ("PGSSLMINPROTOCOLVERSION", "ssl_min_protocol_version"),
    ("PGSSLMODE", "sslmode"),
    ("PGSSLNEGOTIATION", "sslnegotiation"),
    ("PGSSLROOTCERT", "sslrootcert"),
    ("PGUSER", "user"),
];

/// Sets each parameter that `parameters` lacks from its environment variable.
pub(super) fn apply_variables(
    parameters: &mut Parameters,
    read_variable: impl Fn(&str) -> Option<String>,
) {
    for &(variable, keyword) in VARIABLES {
        if let Some(value) = read_variable(variable).filter(|value| !value.is_empty()) {
            parameters.entry(keyword.into()).or_insert(value);
        }
    }
    if read_variable("PGREQUIRESSL").is_some_and(|value| value == "1") {
        parameters.entry("sslmode".into()).or_insert_with(|| "require".into());
    }
}

/// Formats `keyword` for an error message, with the variable that may have set it.
pub(super) fn describe_parameter(keyword: &str) -> String {
    match VARIABLES.iter().find(|(_, known)| *known == keyword) {
        Some((variable, _)) => format!("{keyword} ({variable})"),
        None => keyword.escape_debug().to_string(),
    }
}

/// Parses `postgres://[USER[:PASSWORD]@][HOST[:PORT],...][/DATABASE][?KEYWORD=VALUE&...]`.
pub(crate) fn parse_url(url: &str) -> Result<Parameters, String> {
    let rest = url.strip_prefix("postgres://").or_else(|| url.strip_prefix("postgresql://"));
    let rest = rest.ok_or("expected a URL such as postgres://USER:PASSWORD@HOST/DATABASE")?;
    // A password may contain `?` or `/`, and a query parameter may contain `@`.
    let is_credentials =
        |text: &str| !text.split_once('/').is_some_and(|(_, path)| path.contains('?'));
    let (credentials, rest) =
        rest.split_once('@').filter(|(before, _)| is_credentials(before)).unwrap_or(("", rest));
    let (user, password) = credentials.split_once(':').unwrap_or((credentials, ""));
    let (rest, query) = rest.split_once('?').unwrap_or((rest, ""));
    let (authority, database) = rest.split_once('/').unwrap_or((rest, ""));
    let (hosts, ports): (Vec<_>, Vec<_>) = authority.split(',').map(split_host_and_port).unzip();
    let hosts = hosts.join(",");
    let ports = if ports.iter().all(|port| port.is_empty()) { "".into() } else { ports.join(",") };

    let mut pairs = vec![
        ("user", user),
        ("password", password),
        ("host", &hosts),
        ("port", &ports),
        ("dbname", database),
    ];
    for pair in query.split('&').filter(|pair| !pair.is_empty()) {
        pairs.push(pair.split_once('=').ok_or("a parameter in the URL has no value")?);
    }
    let pairs = pairs.into_iter().filter(|(_, value)| !value.is_empty());
    pairs.map(|(keyword, value)| Ok((decode_text(keyword)?, decode_text(value)?))).collect()
}

fn split_host_and_port(text: &str) -> (&str, &str) {
    match text.strip_prefix('[').and_then(|bracketed| bracketed.split_once(']')) {
        Some((host, rest)) => (host, rest.strip_prefix(':').unwrap_or(rest)),
        None => text.split_once(':').unwrap_or((text, "")),
    }
}

fn decode_text(text: &str) -> Result<String, String> {
    let decoded = percent_decode_str(text).decode_utf8();
    decoded.map(Into::into).map_err(|_| "a percent-encoded part of the URL is not UTF-8".into())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn format_parameters(parameters: &Parameters) -> String {
        let pairs = parameters.iter().map(|(keyword, value)| format!("{keyword}={value}"));
        pairs.collect::<Vec<_>>().join(" ")
    }

    #[test]
    fn url_parts_become_parameters() {
        for (url, expected) in [
            ("postgresql://", ""),
            ("postgres://a:1,[::1]/db", "dbname=db host=a,::1 port=1,"),
            ("postgres://%2Frun%2Fpg/db?port=7", "dbname=db host=/run/pg port=7"),
            ("postgres://h/db?user=ann@shop", "dbname=db host=h user=ann@shop"),
            ("postgres://h?ssl%6dode=require", "host=h sslmode=require"),
            (
                "postgres://ann:a/b@h?sslmode=require",
                "host=h password=a/b sslmode=require user=ann",
            ),
            (
                "postgres://ann:a?b&sslmode=disable@h",
                "host=h password=a?b&sslmode=disable user=ann",
            ),
        ] {
            assert_eq!(format_parameters(&parse_url(url).unwrap()), expected, "{url}");
        }
    }

    #[test]
    fn variables_fill_only_unset_parameters() {
        let variables = [("PGHOST", "other"), ("PGPORT", "7"), ("PGSSLMODE", "verify-full")];
        let mut parameters = parse_url("postgres://h").unwrap();
        apply_variables(&mut parameters, |name| {
            variables.iter().find(|(known, _)| *known == name).map(|(_, value)| value.to_string())
        });
        assert_eq!(format_parameters(&parameters), "host=h port=7 sslmode=verify-full");
    }
}
