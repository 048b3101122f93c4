//! The Lock method: a conditional Put that waits in the committer until its key is absent.

use std::{
    convert::Infallible,
    sync::Arc,
    time::{Duration, Instant},
};

use raincheck_proto::store::{LockRequest, PutRequest, WaitRequest, write::Kind};
use tokio::time::sleep;
use tonic::Status;

use crate::{read::Reader, validate, wait::wait_for_key, watchers::WatchRegistry};

/// Limits the memory of waiting calls.
const MAX_VALUE_BYTES: usize = 1024;

/// Most calls finish within this time, and then need no monitoring.
const MONITOR_DELAY: Duration = Duration::from_millis(20);

/// No key has this revision, so a wait for a different one returns immediately.
const UNKNOWN_REVISION: u64 = u64::MAX;

pub(crate) fn create_write(request: LockRequest) -> Result<Kind, Status> {
    let LockRequest { key, value, ttl_millis, .. } = request;
    validate::check_key(&key)?;
    validate::check_limit("value", value.len(), MAX_VALUE_BYTES, "bytes")?;
    validate::check_ttl(ttl_millis)?;
    Ok(Kind::Put(PutRequest { key, value, ttl_millis, if_revision: Some(0) }))
}

/// Makes the committer retry the Lock calls on `key` when another replica has removed the key, and
/// at `lock_deadline`. It does so in any batch that reads the key.
pub(crate) async fn monitor_key(
    reader: &Reader<'_>,
    watchers: &Arc<WatchRegistry>,
    key: String,
    lock_deadline: Instant,
) -> Infallible {
    let mut request =
        WaitRequest { key, known_revision: UNKNOWN_REVISION, ..WaitRequest::default() };
    sleep(MONITOR_DELAY.min(lock_deadline.saturating_duration_since(Instant::now()))).await;
    loop {
        let response = wait_for_key(reader, watchers, &request, lock_deadline).await;
        match response.map(|response| response.entry) {
            Ok(Some(entry)) if Instant::now() < lock_deadline => {
                request.known_revision = entry.revision
            }
            _ => {
                request.known_revision = UNKNOWN_REVISION;
                // If that batch fails, the Lock calls in it get its error.
                let _ = reader.remove_if_expired(vec![request.key.clone()]).await;
                sleep(MONITOR_DELAY).await;
            }
        }
    }
}
