//! The implementation of each command.

use std::{
    fs::File,
    io::{self, IsTerminal, Read},
    path::Path,
    process::ExitCode,
    time::{Duration, Instant},
};

use clap::CommandFactory;
use raincheck_client::store::{
    Store,
    proto::{DeletePrefixResponse, ListRequest, PutRequest, WaitRequest, WatchRequest},
};
use raincheck_store_common::limits::{MAX_MESSAGE_BYTES, MAX_PAGE_ENTRIES, MAX_VALUE_BYTES};
use raincheck_telemetry::Telemetry;
use serde_json::json;

use crate::{
    arguments::{Arguments, Command, IdempotencyArgs},
    commit::{format_results, parse_writes},
    exit::{CliError, ExitStatus},
    export::{ExportSummary, export_to_file, export_to_writer},
    guarded_process::run_guard,
    import::import_file,
    lock::run_with_lock,
    output::Output,
    watch::print_changes,
};

/// A long wait is split into polls of at most this duration, to detect an unresponsive store.
const MAX_POLL_DURATION: Duration = Duration::from_secs(30);

/// JSON needs up to six bytes for each byte of a value.
const MAX_COMMIT_FILE_BYTES: usize = 8 * MAX_MESSAGE_BYTES;

pub(crate) async fn run_command(arguments: Arguments) -> Result<ExitCode, CliError> {
    let Arguments { connection, timeout, json, command } = arguments;
    let telemetry = Telemetry::from_env("raincheck-cli")
        .map_err(|error| CliError(ExitStatus::Usage, error.to_string()))?;
    telemetry.install();
    let build_store =
        || Ok::<_, CliError>(connection.build_store(&telemetry)?.with_timeout(timeout));
    let build_writer = |idempotency: IdempotencyArgs| match idempotency.idempotency_key {
        Some(key) => Ok(build_store()?.with_idempotency_key(&key)?),
        None => build_store(),
    };
    let mut output = Output::new(json);
    match command {
        Command::Get { key } => {
            output.write_value(
                &build_store()?.get(&key).await?.ok_or_else(|| build_not_found_error(&key))?,
            )?;
        }
        Command::Put { key, value, file, if_revision, ttl, idempotency } => {
            let value = match value {
                Some(value) => value.into_encoded_bytes(),
                None => read_input(file.as_deref(), "value", MAX_VALUE_BYTES)?,
            };
            let ttl_millis = ttl.map_or(0, |ttl| ttl.as_millis().try_into().unwrap_or(u64::MAX));
            let request = PutRequest { key, value: value.into(), if_revision, ttl_millis };
            let revision = build_writer(idempotency)?.send_put(request).await;
            let revision = revision.map_err(CliError::from_write_status)?;
            output.write_result(revision, json!({ "revision": revision }))?;
        }
        Command::Delete { key, prefix: true, idempotency, .. } => {
            let response = build_writer(idempotency)?.delete_prefix(key).await;
            let DeletePrefixResponse { deleted_count, bulk } =
                response.map_err(CliError::from_write_status)?;
            let text =
                format!("deleted {}{deleted_count} keys", if bulk { "at least " } else { "" });
            output.write_result(text, json!({ "deleted_count": deleted_count, "bulk": bulk }))?;
        }
        Command::Commit { file, idempotency } => {
            let writes = parse_writes(&read_input(Some(&file), "file", MAX_COMMIT_FILE_BYTES)?)
                .map_err(|error| {
                    CliError(
                        ExitStatus::Usage,
                        format!("invalid commit in {}: {error}", file.display()),
                    )
                })?;
            let results = build_writer(idempotency)?.commit(writes).await;
            output.write_json(format_results(results.map_err(CliError::from_write_status)?))?;
        }
        Command::Watch { prefix, revision, snapshot } => {
            let request = WatchRequest {
                key: prefix,
                prefix: true,
                after_revision: revision,
                snapshot,
                ..WatchRequest::default()
            };
            match print_changes(&build_store()?, request, &mut output).await? {}
        }
        Command::Lock { key, ttl, max_wait, command } => {
            return run_with_lock(
                &build_store()?,
                &key,
                ttl,
                max_wait.unwrap_or(Duration::MAX),
                &command,
            )
            .await;
        }
        Command::LockGuard { group } => run_guard(group),
        Command::Import { file, prefix } => {
            let key_count = import_file(&build_store()?, &file, &prefix).await?;
            output
                .write_result(format!("imported {key_count} keys"), json!({ "keys": key_count }))?;
        }
        Command::Delete { key, if_revision, idempotency, .. } => {
            if !build_writer(idempotency)?
                .delete_if(&key, if_revision)
                .await
                .map_err(CliError::from_write_status)?
            {
                return Err(build_not_found_error(&key));
            }
            if output.is_json() {
                output.write_json(json!({ "existed": true }))?;
            }
        }
        Command::Increment { key, delta, idempotency } => {
            let sum = build_writer(idempotency)?
                .increment(key, delta)
                .await
                .map_err(CliError::from_write_status)?;
            output
                .write_result(sum.value, json!({ "value": sum.value, "revision": sum.revision }))?;
        }
        Command::List { prefix, keys_only, limit } => {
            let request = ListRequest { prefix, keys_only, ..ListRequest::default() };
            list_entries(&build_store()?, request, limit.unwrap_or(usize::MAX), &mut output)
                .await?;
        }
        Command::Wait { key, prefix, revision, max_wait } => {
            let store = build_store()?;
            let known_revision = match revision {
                Some(revision) => revision,
                None => get_current_revision(&store, &key, prefix).await?,
            };
            let request = WaitRequest { key, prefix, known_revision, max_wait_millis: 0 };
            wait_for_change(&store, request, max_wait.unwrap_or(Duration::MAX), &mut output)
                .await?;
        }
        Command::Export { file, prefix } if file == Path::new("-") => {
            if io::stdout().is_terminal() {
                return Err(CliError(
                    ExitStatus::Usage,
                    "cannot write a backup to a terminal; redirect it or specify a file".into(),
                ));
            }
            let map_write_error =
                |error| CliError(ExitStatus::Other, format!("cannot write the backup: {error}"));
            export_to_writer(&build_store()?, prefix, io::stdout(), timeout, map_write_error)
                .await?;
        }
        Command::Export { file, prefix } => {
            let ExportSummary { key_count, revision } =
                export_to_file(&build_store()?, prefix, &file, timeout).await?;
            let text = format!("exported {key_count} keys at revision {revision}");
            output.write_result(text, json!({ "keys": key_count, "revision": revision }))?;
        }
        Command::Completions { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Arguments::command(), "raincheck-cli", &mut script);
            output.write_bytes(&script)?;
        }
    }
    output.flush()?;
    Ok(ExitCode::SUCCESS)
}

fn build_not_found_error(key: &str) -> CliError {
    CliError(ExitStatus::NotFound, format!("the key \"{key}\" is absent"))
}

/// Reads the file at `path`, or standard input if that is `None` or `-`. `noun` names the content.
fn read_input(path: Option<&Path>, noun: &str, max_bytes: usize) -> Result<Vec<u8>, CliError> {
    let path = path.filter(|path| *path != "-");
    let name = path.map_or("standard input".into(), Path::to_string_lossy);
    let mut value = Vec::new();
    let mut read_limited =
        |source: &mut dyn Read| source.take(max_bytes as u64 + 1).read_to_end(&mut value);
    let result = match path {
        Some(path) => File::open(path).and_then(|mut file| read_limited(&mut file)),
        None => read_limited(&mut io::stdin()),
    };
    match result {
        Ok(byte_count) if byte_count <= max_bytes => Ok(value),
        Ok(_) => Err(format!("{name} exceeds the maximum {noun} size of {max_bytes} bytes")),
        Err(error) => Err(format!("cannot read {name}: {error}")),
    }
    .map_err(|message| CliError(ExitStatus::Usage, message))
}

async fn list_entries(
    store: &Store,
    mut request: ListRequest,
    mut remaining_count: usize,
    output: &mut Output,
) -> Result<(), CliError> {
    while remaining_count > 0 {
        request.page_size = remaining_count.min(MAX_PAGE_ENTRIES) as u32;
        let page = store.list(request.clone()).await?;
        if page.snapshot_changed {
            let revision = page.revision;
            eprintln!(
                "raincheck-cli: the listing's snapshot is gone; the remaining entries are from revision {revision}"
            );
        }
        page.entries.iter().try_for_each(|entry| output.write_row(entry, !request.keys_only))?;
        if page.next_page_token.is_empty() {
            break;
        }
        remaining_count = remaining_count.saturating_sub(page.entries.len());
        request.page_token = page.next_page_token;
    }
    Ok(())
}

async fn get_current_revision(store: &Store, key: &str, prefix: bool) -> Result<u64, CliError> {
    if !prefix {
        return Ok(store.get(key).await?.map_or(0, |entry| entry.revision));
    }
    let request =
        ListRequest { prefix: key.into(), page_size: 1, keys_only: true, ..ListRequest::default() };
    Ok(store.list(request).await?.revision)
}

async fn wait_for_change(
    store: &Store,
    mut request: WaitRequest,
    max_wait: Duration,
    output: &mut Output,
) -> Result<(), CliError> {
    let started_at = Instant::now();
    let response = loop {
        let remaining_time = max_wait.saturating_sub(started_at.elapsed());
        request.max_wait_millis = remaining_time.min(MAX_POLL_DURATION).as_millis() as u32 + 1;
        let response = store.wait(request.clone()).await?;
        if response.changed {
            break response;
        }
        if started_at.elapsed() >= max_wait {
            return Err(CliError(ExitStatus::Unchanged, "nothing changed".into()));
        }
        if request.prefix {
            request.known_revision = response.revision;
        }
    };
    match response.entry {
        Some(entry) => Ok(output.write_value(&entry)?),
        None if request.prefix => {
            Ok(output.write_result(response.revision, json!({ "revision": response.revision }))?)
        }
        None => Err(build_not_found_error(&request.key)),
    }
}
