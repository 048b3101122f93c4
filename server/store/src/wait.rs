//! The Wait method: a long poll that occupies no thread.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use raincheck_proto::store::{WaitRequest, WaitResponse};
use raincheck_store_common::limits::{MAX_WAIT_MILLIS, max_wait};
use tokio::time::timeout_at;
use tonic::Status;

use crate::{
    engine_api::Lookup,
    read::Reader,
    validate,
    watchers::{Subscription, Topic, WatchRegistry},
};

const CATCH_UP_INTERVAL: Duration = Duration::from_millis(10);

pub(crate) async fn wait_for_change(
    reader: &Reader<'_>,
    watchers: &Arc<WatchRegistry>,
    request: &WaitRequest,
    deadline: Option<Instant>,
) -> Result<WaitResponse, Status> {
    let wait_deadline = compute_wait_deadline(request.max_wait_millis, deadline)?;
    validate::check_watched_key(&request.key, request.prefix)?;
    match request.prefix {
        true => wait_for_prefix(reader, watchers, request, wait_deadline).await,
        false => wait_for_key(reader, watchers, request, wait_deadline).await,
    }
}

/// Returns when a wait of `max_wait_millis` must end, in a call that has `deadline`.
pub(crate) fn compute_wait_deadline(
    max_wait_millis: u32,
    deadline: Option<Instant>,
) -> Result<Instant, Status> {
    validate::check_limit("max_wait_millis", max_wait_millis as usize, MAX_WAIT_MILLIS, "ms")?;
    let now = Instant::now();
    let remaining_time = deadline.map(|deadline| deadline.saturating_duration_since(now));
    Ok(now + compute_wait_duration(max_wait_millis, remaining_time))
}

/// Reserves a tenth of `remaining_time`, between 20 ms and 1 s, for delivering the response.
fn compute_wait_duration(max_wait_millis: u32, remaining_time: Option<Duration>) -> Duration {
    let requested = max_wait(max_wait_millis);
    remaining_time.map_or(requested, |remaining| {
        let margin = (remaining / 10).clamp(Duration::from_millis(20), Duration::from_secs(1));
        requested.min(remaining.saturating_sub(margin))
    })
}

pub(crate) async fn wait_for_key(
    reader: &Reader<'_>,
    watchers: &Arc<WatchRegistry>,
    request: &WaitRequest,
    wait_deadline: Instant,
) -> Result<WaitResponse, Status> {
    loop {
        // This block drops the value, so that a waiting call does not retain it.
        let (revision, ttl_remaining_millis) = {
            let Lookup { read_point, stored } = reader.get(&request.key).await?;
            let revision = read_point.revision;
            let entry =
                stored.map(|stored| stored.into_entry(request.key.clone(), read_point.now_millis));
            let changed =
                entry.as_ref().map_or(0, |entry| entry.revision) != request.known_revision;
            if changed || Instant::now() >= wait_deadline {
                return Ok(WaitResponse { changed, entry, revision });
            }
            (revision, entry.map_or(0, |entry| entry.ttl_remaining_millis))
        };
        // Reading the key at its expiry deletes it, however many other keys have expired.
        let ttl = Duration::from_millis(ttl_remaining_millis.min(MAX_WAIT_MILLIS as u64));
        let read_at =
            if ttl.is_zero() { wait_deadline } else { wait_deadline.min(Instant::now() + ttl) };
        let topic = Topic { key: request.key.clone(), is_prefix: false };
        let mut subscription = watchers.subscribe(topic, revision);
        let change = async {
            while !read_change(&mut subscription) {
                subscription.wait_for_batches().await;
            }
        };
        let _ = timeout_at(read_at.into(), change).await;
    }
}

async fn wait_for_prefix(
    reader: &Reader<'_>,
    watchers: &Arc<WatchRegistry>,
    request: &WaitRequest,
    wait_deadline: Instant,
) -> Result<WaitResponse, Status> {
    let topic = Topic { key: request.key.clone(), is_prefix: true };
    let mut subscription = watchers.subscribe(topic, request.known_revision);
    let engine_revision = reader.engine.revision().await?;
    // A revision above the engine's comes from another store, and counts as changed.
    while request.known_revision <= engine_revision && !read_change(&mut subscription) {
        // Even after the timeout, wait until the changes that other replicas made before this call
        // have been published.
        let is_current = subscription.is_caught_up() && subscription.revision() >= engine_revision;
        let now = Instant::now();
        if is_current && now >= wait_deadline {
            return Ok(WaitResponse {
                changed: false,
                entry: None,
                revision: subscription.revision(),
            });
        }
        let read_at = if now < wait_deadline { wait_deadline } else { now + CATCH_UP_INTERVAL };
        let _ = timeout_at(read_at.into(), subscription.wait_for_batches()).await;
    }
    Ok(WaitResponse { changed: true, entry: None, revision: reader.engine.revision().await? })
}

/// Reads the next batches, and returns whether they change the topic. A gap counts as a change.
fn read_change(subscription: &mut Subscription) -> bool {
    let known_revision = subscription.revision();
    let Ok(batches) = subscription.read_batches() else { return true };
    let mut events = batches.iter().flat_map(|batch| batch.iter());
    events.any(|event| event.revision > known_revision && subscription.topic().matches(&event))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn wait_duration_is_capped_by_deadline_margin() {
        let millis = |requested, remaining: Option<u64>| {
            compute_wait_duration(requested, remaining.map(Duration::from_millis)).as_millis()
        };
        assert_eq!(millis(0, None), 30_000);
        assert_eq!(millis(500, Some(60_000)), 500);
        assert_eq!(millis(0, Some(1_000)), 900);
        assert_eq!(millis(0, Some(20_000)), 19_000);
        assert_eq!(millis(0, Some(5)), 0);
    }
}
