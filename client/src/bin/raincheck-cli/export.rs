//! Writes a backup. The file is renamed into place only once it is complete and synced, so a failed
//! export leaves an existing backup at that path unchanged.

use std::{
    fs::File,
    io::{self, BufWriter, Write},
    path::Path,
    pin::pin,
    time::Duration,
};

use raincheck_client::store::{
    Store,
    proto::{ExportRequest, store_service_client::StoreServiceClient},
};
use raincheck_store_common::backup::{Writer, is_compressed};
use tokio::signal::unix::{SignalKind, signal};
use tonic::Status;

use crate::{
    exit::{CliError, ExitStatus},
    progress::Progress,
};

#[derive(Default)]
pub(crate) struct ExportSummary {
    pub(crate) key_count: u64,
    pub(crate) revision: u64,
}

pub(crate) async fn export_to_file(
    store: &Store,
    prefix: String,
    path: &Path,
    idle_timeout: Duration,
) -> Result<ExportSummary, CliError> {
    let map_write_error = |error: io::Error| {
        CliError(ExitStatus::Other, format!("cannot write {}: {error}", path.display()))
    };
    if path.metadata().is_ok_and(|existing| !existing.is_file()) {
        return Err(map_write_error(io::Error::other(
            "not a regular file; use - for standard output",
        )));
    }
    // Registered before the temporary file exists, so that a signal cannot leak it.
    let listen_for_signal = |kind| signal(kind).map_err(map_write_error);
    let mut interrupt = listen_for_signal(SignalKind::interrupt())?;
    let mut terminate = listen_for_signal(SignalKind::terminate())?;
    let build_interrupt_error = || CliError(ExitStatus::Other, "interrupted".into());
    let directory =
        path.parent().filter(|directory| !directory.is_empty()).unwrap_or(Path::new("."));
    let temporary_file =
        tempfile::Builder::new().prefix(".raincheck-export").tempfile_in(directory);
    let temporary_file = temporary_file.map_err(map_write_error)?;
    let export = async {
        if !is_compressed(path) {
            return export_to_writer(
                store,
                prefix,
                temporary_file.as_file(),
                idle_timeout,
                map_write_error,
            )
            .await;
        }
        let encoder = zstd::Encoder::new(temporary_file.as_file(), zstd::DEFAULT_COMPRESSION_LEVEL);
        let mut encoder = encoder.map_err(map_write_error)?;
        let summary =
            export_to_writer(store, prefix, &mut encoder, idle_timeout, map_write_error).await?;
        encoder.finish().map_err(map_write_error)?;
        Ok(summary)
    };
    let summary = tokio::select! {
        summary = export => summary?,
        // Returning deletes the temporary file.
        _ = interrupt.recv() => return Err(build_interrupt_error()),
        _ = terminate.recv() => return Err(build_interrupt_error()),
    };
    temporary_file.as_file().sync_all().map_err(map_write_error)?;
    temporary_file.persist(path).map_err(|failure| map_write_error(failure.error))?;
    File::open(directory).and_then(|directory| directory.sync_all()).map_err(map_write_error)?;
    Ok(summary)
}

/// An export has no overall deadline, but each message must arrive within `idle_timeout`.
pub(crate) async fn export_to_writer(
    store: &Store,
    prefix: String,
    sink: impl Write,
    idle_timeout: Duration,
    map_write_error: impl Fn(io::Error) -> CliError,
) -> Result<ExportSummary, CliError> {
    let mut client = StoreServiceClient::new(store.channel().clone());
    let mut progress = Progress::new();
    let request =
        ExportRequest { prefix, estimate: progress.is_shown(), include_idempotency_records: true };
    let mut stream = with_timeout(idle_timeout, client.export(request)).await?.into_inner();
    let mut writer = Writer::new(BufWriter::new(sink)).map_err(&map_write_error)?;
    let mut summary = ExportSummary::default();
    while let Some(message) = with_timeout(idle_timeout, stream.message()).await? {
        writer.write(&message).map_err(&map_write_error)?;
        summary.key_count += message.entries.len() as u64;
        summary.revision = message.revision;
        progress.advance(&message);
    }
    writer.finish().map_err(map_write_error)?;
    Ok(summary)
}

async fn with_timeout<T>(
    idle_timeout: Duration,
    operation: impl Future<Output = Result<T, Status>>,
) -> Result<T, Status> {
    let mut operation = pin!(operation);
    // Two half timeouts, so that a process suspension of any length consumes only one.
    for _ in 0..2 {
        if let Ok(result) = tokio::time::timeout(idle_timeout / 2, &mut operation).await {
            return result;
        }
    }
    Err(Status::deadline_exceeded("the store did not respond within --timeout"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn process_suspension_does_not_trigger_idle_timeout() {
        let idle_timeout = Duration::from_secs(4);
        let paused = async {
            std::thread::sleep(idle_timeout);
            tokio::time::sleep(Duration::from_millis(10)).await;
            Ok(())
        };
        assert!(with_timeout(idle_timeout, paused).await.is_ok());
        assert!(
            with_timeout::<()>(Duration::from_millis(10), std::future::pending()).await.is_err()
        );
    }
}
