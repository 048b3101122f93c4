//! The `import` command, which puts a backup's entries into a running store.

use std::{
    io::{self, Read},
    os::unix::fs::FileTypeExt,
    path::Path,
    time::SystemTime,
};

use raincheck_client::store::{
    Store,
    proto::{Entry, PutRequest, write::Kind},
};
use raincheck_store_common::{
    backup::{self, Reader, compute_remaining_ttl},
    limits::{MAX_VALUE_BYTES, MAX_WRITES},
};
use tempfile::NamedTempFile;

use crate::exit::{CliError, ExitStatus};

/// With one more entry, a commit still fits in a message.
const TARGET_COMMIT_BYTES: usize = 2 * MAX_VALUE_BYTES;

/// Returns the number of keys that were imported. A corrupt file imports none.
pub(crate) async fn import_file(
    store: &Store,
    path: &Path,
    prefix: &str,
) -> Result<usize, CliError> {
    let map_read_error = |error: backup::Error| {
        CliError(ExitStatus::Usage, format!("cannot import {}: {error}", path.display()))
    };
    let copy = copy_if_pipe(path).map_err(|error| map_read_error(error.into()))?;
    let open_reader =
        || Reader::new(backup::open_file(copy.as_ref().map_or(path, NamedTempFile::path))?);
    let mut reader = open_reader().map_err(map_read_error)?;
    while reader.read().map_err(map_read_error)?.is_some() {}

    let mut reader = open_reader().map_err(map_read_error)?;
    let mut key_count = 0;
    while let Some(message) = reader.read().map_err(map_read_error)? {
        let mut entries = message.entries.into_iter().filter(|entry| entry.key.starts_with(prefix));
        while let puts @ [_, ..] = &take_puts(&mut entries, message.time_millis)[..] {
            store.commit(puts.iter().cloned()).await.map_err(|status| {
                let CliError(exit_status, cause) = CliError::from_write_status(status);
                CliError(exit_status, format!("the import stopped after {key_count} keys: {cause}"))
            })?;
            key_count += puts.len();
        }
    }
    Ok(key_count)
}

/// The backup is read twice, which a pipe does not allow.
fn copy_if_pipe(path: &Path) -> io::Result<Option<NamedTempFile>> {
    let mut source: Box<dyn Read> = match path {
        path if path == "-" => Box::new(io::stdin()),
        path if path.metadata()?.file_type().is_fifo() => backup::open_file(path)?,
        _ => return Ok(None),
    };
    let mut copy = NamedTempFile::new()?;
    io::copy(&mut source, &mut copy)?;
    Ok(Some(copy))
}

/// Takes the puts of one commit, without the entries that have expired since `export_millis`.
fn take_puts(entries: &mut impl Iterator<Item = Entry>, export_millis: u64) -> Vec<Kind> {
    let now_millis =
        SystemTime::UNIX_EPOCH.elapsed().map_or(0, |elapsed| elapsed.as_millis() as u64);
    let mut puts = Vec::new();
    let mut commit_bytes = 0;
    while puts.len() < MAX_WRITES
        && commit_bytes < TARGET_COMMIT_BYTES
        && let Some(Entry { key, value, ttl_remaining_millis, .. }) = entries.next()
    {
        if let Some(ttl_millis) =
            compute_remaining_ttl(ttl_remaining_millis, now_millis.saturating_sub(export_millis))
        {
            commit_bytes += key.len() + value.len();
            puts.push(Kind::Put(PutRequest { key, value, if_revision: None, ttl_millis }));
        }
    }
    puts
}
