//! The Export method: streams one snapshot at the rate at which the client reads.
//!
//! A slow client must not degrade the store. The number of exports is therefore limited, a stalled
//! export is aborted, and a snapshot that blocks garbage collection is [spooled](spool) to a file.

mod estimate;
mod messages;
mod spool;

use std::{sync::Arc, time::Duration};

use futures_util::{StreamExt, TryStreamExt, stream};
use raincheck_proto::store::ExportRequest;
use tokio::{
    sync::{OwnedSemaphorePermit, Semaphore, oneshot},
    time::timeout,
};
use tonic::Status;

pub(crate) use self::messages::ExportStream;
use self::{estimate::Estimate, messages::stream_messages};
use crate::engine_api::{Engine, Range};

/// Each export buffers a few messages, and retains a database connection or obsolete fjall files.
const MAX_EXPORTS: usize = 4;

/// An export is aborted if its client takes longer than this to read one message (at most 4 MiB).
const STALL_TIMEOUT: Duration = Duration::from_secs(120);

const PAGE_ENTRIES: usize = 2000;

pub(crate) struct ExportManager {
    engine: Arc<dyn Engine>,
    permits: Arc<Semaphore>,
    stall_timeout: Duration,
}

/// The resources of one export, which are released together.
struct ActiveExport {
    messages: ExportStream,
    estimate: Estimate,
    _permit: OwnedSemaphorePermit,
}

impl ExportManager {
    pub(crate) fn new(engine: Arc<dyn Engine>) -> Self {
        Self {
            engine,
            permits: Arc::new(Semaphore::new(MAX_EXPORTS)),
            stall_timeout: STALL_TIMEOUT,
        }
    }

    /// The client may read the idempotency records whose ids start with `record_id_prefix`.
    pub(crate) async fn start(
        &self,
        request: ExportRequest,
        record_id_prefix: Vec<u8>,
    ) -> Result<ExportStream, Status> {
        let limit_status = |_| {
            Status::unavailable(format!("the limit of {MAX_EXPORTS} concurrent exports is reached"))
        };
        let permit = self.permits.clone().try_acquire_owned().map_err(limit_status)?;
        let ExportRequest { prefix, estimate, include_idempotency_records } = request;
        let snapshot =
            self.engine.snapshot(Range::full_range(prefix.clone(), PAGE_ENTRIES)).await?;
        let needs_spool = snapshot.blocks_garbage_collection();
        let record_id_prefix = include_idempotency_records.then_some(record_id_prefix);
        let mut messages = stream_messages(snapshot, record_id_prefix);
        if needs_spool {
            messages = spool::spool_to_file(messages, tempfile::tempfile());
        }
        let estimate = match estimate {
            true => Estimate::start(self.engine.clone(), prefix).await,
            false => Estimate::Known(0),
        };
        let stall_timeout = self.stall_timeout;
        let start =
            park_export(ActiveExport { messages, estimate, _permit: permit }, stall_timeout);
        let stream = stream::try_unfold(start, move |parked| async move {
            let mut export = parked.await?;
            let Some(mut message) = export.messages.try_next().await? else { return Ok(None) };
            message.estimated_entries = export.estimate.current_estimate();
            Ok(Some((message, park_export(export, stall_timeout))))
        });
        Ok(stream.boxed())
    }
}

/// Returns `export` if the future is polled within `stall_timeout`, and otherwise drops `export`.
///
/// The timeout needs its own task, since nothing polls the stream of a stalled client.
fn park_export(
    export: ActiveExport,
    stall_timeout: Duration,
) -> impl Future<Output = Result<ActiveExport, Status>> {
    let (resume, resumed) = oneshot::channel::<()>();
    let timeout_task =
        tokio::spawn(async move { timeout(stall_timeout, resumed).await.ok().map(|_| export) });
    async move {
        drop(resume);
        timeout_task.await.ok().flatten().ok_or_else(|| {
            Status::aborted(format!(
                "export aborted: the client read nothing for {stall_timeout:?}"
            ))
        })
    }
}

#[cfg(test)]
mod tests {
    use tonic::Code;

    use super::*;
    use crate::engine::Embedded;

    #[tokio::test]
    async fn stalled_export_is_aborted_and_releases_its_permit() {
        let directory = tempfile::tempdir().unwrap();
        let exports = ExportManager::new(Arc::new(Embedded::open(&directory).unwrap()));
        let exports = ExportManager { stall_timeout: Duration::from_millis(10), ..exports };
        let mut stalled = exports.start(ExportRequest::default(), Vec::new()).await.unwrap();
        let all_permits = exports.permits.acquire_many(MAX_EXPORTS as u32);
        drop(timeout(Duration::from_secs(60), all_permits).await.unwrap());
        assert_eq!(stalled.try_next().await.unwrap_err().code(), Code::Aborted);
    }
}
