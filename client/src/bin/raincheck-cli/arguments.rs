//! The command line.

use std::{ffi::OsString, path::PathBuf, time::Duration};

use clap::{Parser, Subcommand};

/// Reads and writes a raincheck-store. Writes are retried, and take effect exactly once.
#[derive(Parser)]
#[command(name = "raincheck-cli", version, after_help = crate::exit::HELP)]
pub(crate) struct Arguments {
    /// The timeout for each call, including its retries.
    #[arg(long, global = true, default_value = "5s", value_parser = raincheck_wire::duration::parse)]
    pub(crate) timeout: Duration,

    /// Prints one JSON object for each result.
    #[arg(long, global = true)]
    pub(crate) json: bool,

    #[command(subcommand)]
    pub(crate) command: Command,

    #[command(flatten)]
    pub(crate) connection: crate::connection::ConnectionArgs,
}

#[derive(Subcommand)]
pub(crate) enum Command {
    /// Prints a key's value, byte for byte.
    Get { key: String },

    /// Sets a key, and prints its new revision.
    Put {
        key: String,
        /// Read from standard input if neither this nor --file is given.
        #[arg(allow_negative_numbers = true)]
        value: Option<OsString>,
        /// Takes the value from a file, or with - from standard input.
        #[arg(long, conflicts_with = "value")]
        file: Option<PathBuf>,
        /// Fails unless the key is at this revision; 0 means absent.
        #[arg(long, value_name = "REVISION")]
        if_revision: Option<u64>,
        /// Deletes the key after this time [default: never].
        #[arg(long, value_name = "TIME", value_parser = parse_ttl)]
        ttl: Option<Duration>,
        #[command(flatten)]
        idempotency: IdempotencyArgs,
    },

    /// Deletes a key, or every key under a prefix.
    Delete {
        key: String,
        /// Atomically deletes every key under the key as a prefix, and prints their number.
        #[arg(long, conflicts_with = "if_revision")]
        prefix: bool,
        /// Fails unless the key is at this revision.
        #[arg(long, value_name = "REVISION")]
        if_revision: Option<u64>,
        #[command(flatten)]
        idempotency: IdempotencyArgs,
    },

    /// Adds to a counter, and prints its new value.
    Increment {
        key: String,
        #[arg(default_value_t = 1, allow_negative_numbers = true)]
        delta: i64,
        #[command(flatten)]
        idempotency: IdempotencyArgs,
    },

    /// Applies the writes, checks and reads in a JSON file atomically, and prints their results.
    #[command(after_help = crate::commit::HELP)]
    Commit {
        /// The file, or - for standard input.
        file: PathBuf,
        #[command(flatten)]
        idempotency: IdempotencyArgs,
    },

    /// Prints the keys under a prefix with their values, one per line.
    List {
        #[arg(default_value = "")]
        prefix: String,
        /// Omits the values.
        #[arg(long)]
        keys_only: bool,
        /// Stops after this many entries.
        #[arg(long, value_name = "N")]
        limit: Option<usize>,
    },

    /// Waits for a key to change and prints its value, or for a prefix and prints the revision.
    Wait {
        key: String,
        /// Waits for any change under the key as a prefix.
        #[arg(long)]
        prefix: bool,
        /// The last known revision of the key, or with --prefix of the store [default: the current
        /// one].
        #[arg(long)]
        revision: Option<u64>,
        /// Fails if nothing changes within this time [default: no limit].
        #[arg(long, value_name = "TIME", value_parser = raincheck_wire::duration::parse)]
        max_wait: Option<Duration>,
    },

    /// Prints each change under a prefix, one per line, until it is interrupted.
    Watch {
        #[arg(default_value = "")]
        prefix: String,
        /// Starts after this revision [default: the current one].
        #[arg(long)]
        revision: Option<u64>,
        /// First prints the current entries.
        #[arg(long, conflicts_with = "revision")]
        snapshot: bool,
    },

    /// Runs a command while holding a lock, with the fencing token in RAINCHECK_FENCING_TOKEN.
    Lock {
        key: String,
        /// How long the lock outlives this process if it crashes.
        #[arg(long, value_name = "TIME", default_value = "10s", value_parser = parse_ttl)]
        ttl: Duration,
        /// Fails if the lock is not acquired within this time [default: no limit].
        #[arg(long, value_name = "TIME", value_parser = raincheck_wire::duration::parse)]
        max_wait: Option<Duration>,
        /// The program and its arguments. It is terminated if the lock is lost.
        #[arg(last = true, required = true)]
        command: Vec<OsString>,
    },

    /// Started by `lock`, to kill its command if `lock` itself is killed.
    #[command(hide = true)]
    LockGuard {
        #[arg(long)]
        group: bool,
    },

    /// Writes one snapshot to a backup file, for `raincheck-store restore`.
    Export {
        /// The file, which is compressed if its name ends in .zst, or - for standard output.
        file: PathBuf,
        /// Exports only the keys that start with this prefix.
        #[arg(long, default_value = "")]
        prefix: String,
    },

    /// Puts the entries of a backup file into a running store, overwriting keys that exist.
    Import {
        /// The file from `export`, or - for standard input.
        file: PathBuf,
        /// Imports only the keys that start with this prefix.
        #[arg(long, default_value = "")]
        prefix: String,
    },

    /// Prints a shell completion script.
    Completions { shell: clap_complete::Shell },
}

#[derive(clap::Args)]
pub(crate) struct IdempotencyArgs {
    /// Makes the write take effect once even if this command is run again.
    #[arg(long, value_name = "KEY")]
    pub(crate) idempotency_key: Option<String>,
}

fn parse_ttl(text: &str) -> Result<Duration, String> {
    let ttl = raincheck_wire::duration::parse(text).map_err(|error| error.to_string())?;
    if ttl < Duration::from_millis(1) {
        return Err(format!("the TTL must be at least 1ms, got {text}"));
    }
    Ok(ttl)
}
