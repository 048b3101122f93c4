//! Entry points for the fuzzer. A panic indicates a bug.

use crate::{settings::Settings, variables::Variables};

/// Reads lines of `NAME=VALUE` as the environment, and starts no exporter.
pub fn variables(input: &[u8]) {
    let text = String::from_utf8_lossy(input);
    let lookup = |name: &str| {
        text.lines().find_map(|line| Some(line.strip_prefix(name)?.strip_prefix('=')?.into()))
    };
    Settings::read(&mut Variables::new(&lookup));
}
