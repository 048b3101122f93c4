//! The Watch method: a stream that reads the shared history at the rate at which its client reads.

mod cursor;

use std::{ops::RangeInclusive, pin::Pin, sync::Arc, time::Duration};

use futures_util::{StreamExt, stream};
use raincheck_proto::store::{WatchRequest, WatchResponse};
use raincheck_store_common::limits::{MAX_PAGE_ENTRIES, MAX_WAIT_MILLIS, max_wait};
use tokio::time::{Instant, Sleep, sleep_until};
use tonic::Status;

use self::cursor::EventCursor;
use crate::{
    engine_api::{Engine, Lookup, Page, Range, SnapshotId},
    read::{Reader, create_entries},
    validate,
    watchers::{Topic, WatchRegistry},
};

const PROGRESS_INTERVAL_MILLIS: RangeInclusive<u32> = 100..=MAX_WAIT_MILLIS as u32;

/// Permissions are checked when a call starts, so this limits how long revoked ones stay in use.
const MAX_AUTHENTICATED_DURATION: Duration = Duration::from_secs(300);

pub(crate) type WatchStream = stream::BoxStream<'static, Result<WatchResponse, Status>>;

struct Watcher {
    /// Set until the last page of the snapshot is sent.
    snapshot: Option<Box<SnapshotPages>>,
    cursor: EventCursor,
    progress_interval: Duration,
    /// Events do not reset it, which would cost each of them a timer and a read of the clock.
    progress_timer: Pin<Box<Sleep>>,
    /// When the client must authenticate again.
    ends_at: Option<Instant>,
}

struct SnapshotPages {
    engine: Arc<dyn Engine>,
    id: SnapshotId,
    remaining_range: Range,
}

pub(crate) async fn start_watch(
    reader: &Reader<'_>,
    watchers: &Arc<WatchRegistry>,
    request: WatchRequest,
    is_authenticated: bool,
) -> Result<WatchStream, Status> {
    check_request(&request)?;
    let topic = Topic { key: request.key, is_prefix: request.prefix };
    let mut snapshot = None;
    let (revision, first) = if !request.snapshot {
        let engine_revision = reader.engine.revision().await?;
        let revision = request.after_revision.unwrap_or(engine_revision);
        if revision > engine_revision {
            return Err(watchers.create_gap(revision).into());
        }
        (revision, WatchResponse { revision, ..WatchResponse::default() })
    } else if topic.is_prefix {
        let remaining_range = Range::full_range(topic.key.clone(), MAX_PAGE_ENTRIES);
        let page = reader.scan(&remaining_range).await?;
        let id = page.snapshot_id();
        snapshot =
            Some(Box::new(SnapshotPages { engine: reader.engine.clone(), id, remaining_range }));
        (id.revision, consume_page(&mut snapshot, page))
    } else {
        let Lookup { read_point, stored } = reader.get(&topic.key).await?;
        let entry =
            stored.map(|stored| stored.into_entry(topic.key.clone(), read_point.now_millis));
        let revision = read_point.revision;
        (
            revision,
            WatchResponse { entries: Vec::from_iter(entry), revision, ..WatchResponse::default() },
        )
    };
    let watcher = Watcher::new(
        snapshot,
        EventCursor::new(watchers.subscribe(topic, revision))?,
        max_wait(request.progress_interval_millis),
        is_authenticated.then(|| Instant::now() + MAX_AUTHENTICATED_DURATION),
    );
    let responses = stream::try_unfold(watcher, async |mut watcher| {
        Ok(Some((watcher.read_response().await?, watcher)))
    });
    Ok(stream::iter([Ok(first)]).chain(responses).boxed())
}

fn check_request(request: &WatchRequest) -> Result<(), Status> {
    validate::check_watched_key(&request.key, request.prefix)?;
    if request.snapshot && request.after_revision.is_some() {
        return Err(Status::invalid_argument("set only one of snapshot and after_revision"));
    }
    match request.progress_interval_millis {
        millis if millis == 0 || PROGRESS_INTERVAL_MILLIS.contains(&millis) => Ok(()),
        millis => Err(Status::invalid_argument(format!(
            "progress_interval_millis is {millis}; it must be 0, or {} to {}",
            PROGRESS_INTERVAL_MILLIS.start(),
            PROGRESS_INTERVAL_MILLIS.end()
        ))),
    }
}

impl Watcher {
    fn new(
        snapshot: Option<Box<SnapshotPages>>,
        cursor: EventCursor,
        progress_interval: Duration,
        ends_at: Option<Instant>,
    ) -> Self {
        let progress_timer =
            Box::pin(sleep_until(compute_progress_time(progress_interval, ends_at)));
        Self { snapshot, cursor, progress_interval, progress_timer, ends_at }
    }

    async fn read_response(&mut self) -> Result<WatchResponse, Status> {
        if let Some(pages) = &self.snapshot {
            let page = pages.engine.scan_at(&pages.remaining_range, pages.id).await?;
            let page = page.ok_or_else(|| {
                Status::aborted("the snapshot expired before the client read it; watch again")
            })?;
            return Ok(consume_page(&mut self.snapshot, page));
        }
        if self.ends_at.is_some_and(|ends_at| Instant::now() >= ends_at) {
            return Err(Status::unavailable(format!(
                "an authenticated watch ends after {MAX_AUTHENTICATED_DURATION:?}; resume it from the last revision"
            )));
        }
        loop {
            let is_progress_due = tokio::select! {
                biased;
                () = self.cursor.wait_for_events() => self.progress_timer.is_elapsed(),
                () = &mut self.progress_timer => true,
            };
            if is_progress_due {
                let progress_at = compute_progress_time(self.progress_interval, self.ends_at);
                self.progress_timer.as_mut().reset(progress_at);
            }
            let response = self.cursor.read_response()?;
            if is_progress_due || !response.events.is_empty() {
                return Ok(response);
            }
        }
    }
}

fn compute_progress_time(progress_interval: Duration, ends_at: Option<Instant>) -> Instant {
    ends_at.into_iter().fold(Instant::now() + progress_interval, Instant::min)
}

/// Converts `page` to a response, and advances `snapshot` past it.
fn consume_page(snapshot: &mut Option<Box<SnapshotPages>>, page: Page) -> WatchResponse {
    let has_more = page.has_more;
    match (snapshot.as_mut(), page.entries.last()) {
        (Some(pages), Some((last_key, _))) if has_more => {
            pages.remaining_range.after.clone_from(last_key)
        }
        _ => *snapshot = None,
    }
    let revision = if has_more { 0 } else { page.read_point.revision };
    WatchResponse { entries: create_entries(page), events: Vec::new(), revision, has_more }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn authenticated_watch_reports_progress_and_ends() {
        let subscription = Arc::<WatchRegistry>::default().subscribe(Topic::default(), 0);
        let mut watcher = Watcher::new(
            None,
            EventCursor::new(subscription).unwrap(),
            Duration::from_secs(3600),
            Some(Instant::now() + Duration::from_millis(20)),
        );
        let result = watcher.read_response().await.and(watcher.read_response().await);
        assert_eq!(result.unwrap_err().code(), tonic::Code::Unavailable);
    }
}
