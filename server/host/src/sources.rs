//! Merges settings by precedence: flags, then `RAINCHECK_*` environment variables, then a TOML
//! file.
//!
//! Each setting is declared once, as a flag. The file's entries are converted to flags, so all
//! three sources accept the same values and produce the same errors.

use std::{
    ffi::OsString,
    fs,
    path::{Path, PathBuf},
};

use anyhow::{Context, anyhow, bail};
use clap::{
    Arg, ArgMatches, Command,
    error::{ContextKind, ErrorKind},
    parser::ValueSource,
};
use serde::de::DeserializeOwned;
use toml::{Table, Value};

pub(crate) struct Sources {
    command: Command,
    arguments: Vec<OsString>,
}

impl Sources {
    pub(crate) fn new(command: Command, arguments: impl Iterator<Item = OsString>) -> Self {
        Self { command, arguments: arguments.collect() }
    }

    pub(crate) fn flags(&self) -> impl Iterator<Item = &Arg> {
        self.command.get_arguments()
    }

    /// Parses and merges all sources. Exits the process for `--help` and `--version`.
    pub(crate) fn read(&self) -> anyhow::Result<ArgMatches> {
        // The first pass skips validation, because the file may supply a flag that another
        // requires.
        let explicit = self.parse(self.command_with_env(|_| true).ignore_errors(true), &[])?;
        let file_arguments = config_path(&explicit).map(|path| {
            self.read_file_arguments(path, &explicit).with_context(|| path.display().to_string())
        });
        let command = self.command_with_env(|flag| !self.is_overridden(flag, &explicit));
        let matches = self.parse(command, &file_arguments.transpose()?.unwrap_or_default())?;
        // clap misses a conflict between flags on opposite sides of a subcommand.
        self.check_conflicts(|flag| explicit_source(flag, &matches).is_some())?;
        Ok(matches)
    }

    fn command_with_env(&self, reads_env: impl Fn(&Arg) -> bool) -> Command {
        self.command.clone().mut_args(|flag| match env_var_name(&flag) {
            Some(env_var_name) if reads_env(&flag) => flag.env(env_var_name).hide_env_values(true),
            _ => flag,
        })
    }

    /// Pairs of mutually exclusive flags, in both orders.
    fn conflicts(&self) -> impl Iterator<Item = (&Arg, &Arg)> {
        self.flags().flat_map(|flag| {
            let conflicting_flags = self.command.get_arg_conflicts_with(flag).into_iter();
            conflicting_flags
                .flat_map(move |conflicting| [(flag, conflicting), (conflicting, flag)])
        })
    }

    /// Whether a conflicting flag is set by a source of higher precedence. Mutually exclusive flags
    /// form one choice, which that source decides.
    fn is_overridden(&self, flag: &Arg, explicit: &ArgMatches) -> bool {
        self.conflicts().any(|(candidate, conflicting)| {
            candidate.get_id() == flag.get_id()
                && explicit_source(conflicting, explicit) > explicit_source(flag, explicit)
        })
    }

    fn check_conflicts(&self, is_set: impl Fn(&Arg) -> bool) -> anyhow::Result<()> {
        match self.conflicts().find(|(flag, conflicting)| is_set(flag) && is_set(conflicting)) {
            Some((flag, conflicting)) => {
                let flag = flag.get_long().unwrap_or_default();
                let conflicting = conflicting.get_long().unwrap_or_default();
                bail!("--{flag} cannot be used with --{conflicting}")
            }
            None => Ok(()),
        }
    }

    fn parse(&self, command: Command, file_arguments: &[OsString]) -> anyhow::Result<ArgMatches> {
        let arguments = [&self.arguments[..1], file_arguments, &self.arguments[1..]].concat();
        command.try_get_matches_from(arguments).map_err(|error| match error.kind() {
            ErrorKind::DisplayHelp | ErrorKind::DisplayVersion => error.exit(),
            _ => anyhow!(self.format_error_line(&error)),
        })
    }

    fn format_error_line(&self, error: &clap::Error) -> String {
        let text = error.to_string();
        let lines = text
            .lines()
            .take_while(|line| !line.starts_with("Usage:") && !line.starts_with("For more"));
        let line =
            lines.map(str::trim).filter(|line| !line.is_empty()).collect::<Vec<_>>().join(" ");
        let line = line.trim_start_matches("error: ");
        let value = error.get(ContextKind::InvalidValue).map(ToString::to_string);
        let mut variables = self.flags().filter_map(env_var_name);
        match variables.find(|name| value.is_some() && std::env::var(name).ok() == value) {
            Some(name) => format!("{name}: {line}"),
            None => line.into(),
        }
    }

    fn read_file_arguments(
        &self,
        path: &Path,
        explicit: &ArgMatches,
    ) -> anyhow::Result<Vec<OsString>> {
        let table: Table = parse_toml(&fs::read_to_string(path)?)?;
        let mut flags = Vec::new();
        let mut file_flags = Vec::new();
        for (key, value) in &table {
            let name = key.replace('_', "-");
            let Some(flag) =
                self.flags().find(|flag| flag.get_long() == Some(&name) && name != "config")
            else {
                bail!("there is no setting {key:?}; --help lists them");
            };
            let entry_arguments = to_arguments(flag, &name, value).with_context(|| key.clone())?;
            // Validate every entry, even an overridden one, separately, so that the error can name
            // the file.
            let entry_result = self
                .command
                .clone()
                .try_get_matches_from([&self.arguments[..1], &entry_arguments].concat());
            if let Some(error) = entry_result
                .err()
                .filter(|error| error.kind() != ErrorKind::MissingRequiredArgument)
            {
                bail!(self.format_error_line(&error));
            }
            file_flags.push(flag);
            if explicit_source(flag, explicit).is_none() && !self.is_overridden(flag, explicit) {
                flags.extend(entry_arguments);
            }
        }
        self.check_conflicts(|flag| file_flags.contains(&flag))?;
        Ok(flags)
    }
}

fn env_var_name(flag: &Arg) -> Option<String> {
    Some(format!("RAINCHECK_{}", flag.get_long()?.replace('-', "_").to_uppercase()))
}

/// The source that set `flag`, or `None` for its default. A greater source takes precedence.
fn explicit_source(flag: &Arg, matches: &ArgMatches) -> Option<ValueSource> {
    matches
        .value_source(flag.get_id().as_str())
        .filter(|origin| *origin != ValueSource::DefaultValue)
}

/// Parses TOML. The error is one line, and does not quote `text`, which may contain tokens.
pub(crate) fn parse_toml<T: DeserializeOwned>(text: &str) -> anyhow::Result<T> {
    toml::from_str(text).map_err(|error| {
        let before = error.span().and_then(|span| text.get(..span.start)).unwrap_or_default();
        anyhow!("line {}: {}", before.matches('\n').count() + 1, error.message().replace('\n', " "))
    })
}

pub(crate) fn config_path(matches: &ArgMatches) -> Option<&PathBuf> {
    matches.get_one("config")
}

fn to_arguments(flag: &Arg, name: &str, value: &Value) -> anyhow::Result<Vec<OsString>> {
    Ok(match value {
        Value::Boolean(is_enabled) if !flag.get_action().takes_values() => {
            is_enabled.then(|| format!("--{name}").into()).into_iter().collect()
        }
        _ if !flag.get_action().takes_values() => bail!("expected true or false"),
        Value::Array(values) => {
            values.iter().map(|value| format!("--{name}={}", format_value(value)).into()).collect()
        }
        _ => vec![format!("--{name}={}", format_value(value)).into()],
    })
}

fn format_value(value: &Value) -> String {
    match value {
        Value::String(text) => text.clone(),
        Value::Table(table) => table
            .iter()
            .map(|(key, value)| format!("{key}={}", format_value(value)))
            .collect::<Vec<_>>()
            .join(","),
        other => other.to_string(),
    }
}

#[cfg(test)]
mod tests {
    use clap::{Args, FromArgMatches};
    use raincheck::Limits;

    use super::*;
    use crate::settings::Settings;

    fn load_limits(file: &str, flags: &[&str]) -> Result<Limits, String> {
        let directory = tempfile::tempdir().unwrap();
        let path = directory.path().join("rc.toml");
        fs::write(&path, file).unwrap();
        let arguments = [&["test", "--config", path.to_str().unwrap()], flags].concat();
        let sources = Sources::new(
            Settings::augment_args(Command::new("test")),
            arguments.iter().map(Into::into),
        );
        let matches = sources.read().map_err(|error| format!("{error:#}"))?;
        Ok(Settings::from_arg_matches(&matches).unwrap().reloadable.limits())
    }

    #[test]
    fn empty_file_yields_library_defaults() {
        assert_eq!(load_limits("", &[]), Ok(Limits::default()));
    }

    #[test]
    fn flags_override_file() {
        let limits =
            load_limits("queue = 5\nmax_in_flight = 6\nmax-connections = '7'", &["--queue=9"])
                .unwrap();
        assert_eq!((limits.queue, limits.max_in_flight, limits.max_connections), (9, 6, 7));
    }

    #[test]
    fn file_can_supply_required_flag() {
        let flags = ["--tls-client-ca=ca.pem"];
        assert!(load_limits("tls-cert = 'chain.pem'\ntls-key = 'key.pem'", &flags).is_ok());
        assert!(load_limits("", &flags).unwrap_err().contains("--tls-cert"));
    }

    #[test]
    fn file_accepts_bom_and_crlf() {
        assert_eq!(load_limits("\u{feff}queue = 5\r\n\r\n", &[]).unwrap().queue, 5);
    }

    #[test]
    fn quotas_parse_from_tables_or_strings() {
        let expected = vec!["rate=5/s,burst=2".parse().unwrap(), "rate=9/m".parse().unwrap()];
        for file in [
            "quota = ['rate=5/s,burst=2', 'rate=9/m']",
            "[[quota]]\nrate = '5/s'\nburst = 2\n[[quota]]\nrate = '9/m'",
        ] {
            assert_eq!(load_limits(file, &[]).unwrap().quotas, expected);
        }
    }

    #[test]
    fn file_error_is_one_line_with_path_and_cause() {
        for (file, cause) in [
            ("queu = 5", "no setting \"queu\""),
            ("queue = 0", "'0' for '--queue <N>': expected a whole number"),
            ("queue = 1\nhandlers = auto", "line 2"),
            ("default-timeout = 5", "--default-timeout"),
            ("log-level = 'inof'", "expected off, error"),
            ("[[quota]]\nrate = 5", "rate must be"),
        ] {
            let error = load_limits(file, &["--queue=3"]).unwrap_err();
            assert!(error.contains("rc.toml: ") && error.contains(cause), "{error}");
            assert!(!error.contains('\n'), "{error}");
        }
    }
}
