//! Parses the token file and the access file. Errors never quote a value, which may be a token.

use std::{collections::BTreeMap, fs, path::Path};

use anyhow::{Context, anyhow, ensure};
use raincheck_auth::{Credentials, Principal};
use serde::Deserialize;

use crate::sources::parse_toml;

/// The name of the principal that `--token-file` defines.
const TOKEN_FILE_PRINCIPAL: &str = "token";

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct AccessFile {
    principals: Option<RedactedTable<BTreeMap<String, RedactedTable<toml::Table>>>>,
}

/// A table whose type error omits the value: serde's default message would quote a token.
#[derive(Deserialize)]
#[serde(untagged, expecting = "expected a table such as [principals.NAME]")]
enum RedactedTable<T> {
    Table(T),
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct PrincipalEntry {
    token: OneOrMany,
    certificate: OneOrMany,
    read: OneOrMany,
    write: OneOrMany,
}

#[derive(Deserialize)]
#[serde(untagged, expecting = "expected a string or a list of strings")]
enum OneOrMany {
    One(String),
    Many(Vec<String>),
}

impl Default for OneOrMany {
    fn default() -> Self {
        Self::Many(Vec::new())
    }
}

impl From<OneOrMany> for Vec<String> {
    fn from(texts: OneOrMany) -> Self {
        match texts {
            OneOrMany::One(text) => vec![text],
            OneOrMany::Many(texts) => texts,
        }
    }
}

pub(super) fn add_token(path: &Path, credentials: &mut Credentials) -> anyhow::Result<()> {
    credentials.add_token(
        &fs::read_to_string(path)?,
        &Principal::with_all_permissions(TOKEN_FILE_PRINCIPAL),
    )
}

pub(crate) fn add_principals(
    path: &Path,
    accepts_certificates: bool,
    credentials: &mut Credentials,
) -> anyhow::Result<()> {
    // An empty file and a principal without a token are not errors: a failed reload keeps the
    // previous credentials, so a revoked token would stay valid.
    let AccessFile { principals: Some(RedactedTable::Table(principals)) } =
        parse_toml(&fs::read_to_string(path)?)?
    else {
        tracing::warn!("{} names no principal", path.display());
        return Ok(());
    };
    for (name, RedactedTable::Table(entry)) in principals {
        add_principal(&name, entry, accepts_certificates, credentials)
            .with_context(|| format!("principal {name:?}"))?;
    }
    Ok(())
}

fn add_principal(
    name: &str,
    entry: toml::Table,
    accepts_certificates: bool,
    credentials: &mut Credentials,
) -> anyhow::Result<()> {
    ensure!(
        !name.is_empty() && !name.contains(char::is_control),
        "the name must not be empty or contain control characters"
    );
    ensure!(
        name != TOKEN_FILE_PRINCIPAL,
        "the name {TOKEN_FILE_PRINCIPAL:?} is reserved for --token-file"
    );
    let entry: PrincipalEntry =
        entry.try_into().map_err(|error| anyhow!(error.to_string().trim().replace('\n', " ")))?;
    let tokens = Vec::from(entry.token);
    let certificates = Vec::from(entry.certificate);
    if tokens.is_empty() && certificates.is_empty() {
        tracing::warn!("principal {name:?} has no token or certificate, and so cannot call");
    }
    ensure!(accepts_certificates || certificates.is_empty(), "a certificate needs --tls-client-ca");
    let principal = Principal::new(name, entry.read.into(), entry.write.into());
    tokens.iter().try_for_each(|token| credentials.add_token(token, &principal))?;
    certificates.iter().try_for_each(|name| credentials.add_certificate(name, &principal))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn load_credentials(text: &str) -> Result<Credentials, String> {
        let file = tempfile::NamedTempFile::new().unwrap();
        fs::write(&file, text).unwrap();
        let mut credentials = Credentials::new(false);
        add_principals(file.path(), false, &mut credentials)
            .map_err(|error| format!("{error:#}"))?;
        Ok(credentials)
    }

    #[test]
    fn permissions_match_prefixes_and_write_implies_read() {
        let text =
            "\u{feff}[principals.web]\r\ntoken = ['old', 'new']\r\nread = 'a/'\r\nwrite = ['b/']";
        let request = http::Request::builder().header("authorization", "bearer new").body(());
        let web =
            load_credentials(text).unwrap().authenticate(&request.unwrap().into_parts().0).unwrap();
        let keys = ["a/x", "b/", "a", ""];
        assert_eq!(keys.map(|key| web.may_read(key)), [true, true, false, false]);
        assert_eq!(keys.map(|key| web.may_write(key)), [false, true, false, false]);
    }

    #[test]
    fn access_file_without_tokens_revokes_last_token() {
        for text in
            ["", "[principals]", "[principals.web]\ntoken = []", "[principals.web]\n#token = 'a'"]
        {
            let request = http::Request::builder().header("authorization", "bearer a").body(());
            assert!(
                load_credentials(text)
                    .unwrap()
                    .authenticate(&request.unwrap().into_parts().0)
                    .is_err()
            );
        }
    }

    #[test]
    fn access_file_error_is_one_line_with_cause_and_no_token() {
        for (text, cause) in [
            ("[principal.web]\ntoken = 'sesame'", "unknown field `principal`"),
            ("principals = 'sesame'", "[principals.NAME]"),
            ("[principals]\nweb = 'sesame'", "[principals.NAME]"),
            ("[principals.web]\ntoken = sesame", "line 2"),
            ("[principals.web]\ntoken = 'open sesame'", "one word"),
            ("[principals.web]\ntoken = ''", "empty"),
            ("[principals.web]\ntoken = ['sesame', 1]", "list of strings"),
            ("[principals.web]\ntoken = 'sesame'\nwrites = ''", "unknown field `writes`"),
            ("[principals.web]\ncertificate = 'web'", "--tls-client-ca"),
            ("[principals]\na.token = 'sesame'\nb.token = 'sesame'", "a has the same token"),
        ] {
            let error = load_credentials(text).err().expect(text);
            assert!(error.contains(cause), "{error}");
            assert!(!error.contains("sesame") && !error.contains('\n'), "{error}");
        }
    }
}
