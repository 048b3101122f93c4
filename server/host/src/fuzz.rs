//! Fuzzing entry points. Each parses a file, ignores validation errors, and panics only on a bug.

use std::path::Path;

use clap::{Args, Command, builder::ValueParser};

use crate::{access, settings::Settings, sources::Sources};

/// Parses a settings file. Addresses stay strings, because parsing them would query DNS.
pub fn settings(file: &Path) {
    let command = ["listen", "admin"]
        .into_iter()
        .fold(Settings::augment_args(Command::new("fuzz")), |command, name| {
            command.mut_arg(name, |flag| flag.value_parser(ValueParser::string()))
        });
    let _ =
        Sources::new(command, ["fuzz".into(), "--config".into(), file.into()].into_iter()).read();
}

/// Parses an access file.
pub fn principals(file: &Path) {
    let _ = access::file::add_principals(file, true, &mut raincheck_auth::Credentials::new(false));
}
