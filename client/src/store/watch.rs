//! A Watch that resumes after a lost connection.

use std::time::Duration;

use raincheck_proto::store::{Entry, Event, WatchRequest, WatchResponse};
use raincheck_wire::{connect::Backoff, status::code_name};
use tokio::time::{sleep, timeout};
use tonic::{Code, Status, Streaming};
use tracing::debug;

use super::{client::Store, retry::Client};
use crate::failure::FailureInfo;

const DEFAULT_PROGRESS_INTERVAL_MILLIS: u32 = 10_000;

/// What a [`Watch`] yields.
#[derive(Clone, Debug, PartialEq)]
pub enum Update {
    /// Every watched entry, in key order. It replaces all earlier updates.
    Snapshot(Vec<Entry>),
    /// The changes of one or more complete transactions, in revision order.
    Events(Vec<Event>),
}

/// The changes to a key or a prefix. See [`Store::watch`].
#[derive(Debug)]
pub struct Watch {
    store: Store,
    request: WatchRequest,
    /// `None` until the watch has a starting point, and when it needs a new snapshot.
    revision: Option<u64>,
    stream: Option<Streaming<WatchResponse>>,
    /// The messages of an incomplete snapshot or transaction, merged.
    partial: WatchResponse,
    /// The first update, if it arrived while the watch was starting.
    first_update: Option<Update>,
}

impl Store {
    /// Starts a watch, and returns once it is established or the client's timeout has passed.
    ///
    /// From then on it reconnects and resumes for as long as it takes, and repeats or skips no
    /// change. If the store's history no longer reaches its revision, a watch whose request has
    /// `snapshot` yields a new [`Update::Snapshot`], and any other fails with `OUT_OF_RANGE`.
    pub async fn watch(&self, mut request: WatchRequest) -> Result<Watch, Status> {
        if request.progress_interval_millis == 0 {
            request.progress_interval_millis = DEFAULT_PROGRESS_INTERVAL_MILLIS;
        }
        let mut watch = Watch {
            store: self.clone(),
            revision: None,
            request,
            stream: None,
            partial: WatchResponse::default(),
            first_update: None,
        };
        let first = timeout(self.timeout, watch.receive_with_retries()).await;
        watch.first_update = first.map_err(|_| create_timeout_status(self.timeout))??;
        Ok(watch)
    }
}

impl Watch {
    /// Waits for the next update. Safe to cancel.
    pub async fn next_update(&mut self) -> Result<Update, Status> {
        loop {
            if let Some(update) = self.first_update.take() {
                return Ok(update);
            }
            self.first_update = self.receive_with_retries().await?;
        }
    }

    /// The revision up to which the updates so far are complete, or 0 while a snapshot is
    /// incomplete. After [`next_update`](Self::next_update), another watch can resume from it.
    pub fn revision(&self) -> u64 {
        self.revision.unwrap_or(0)
    }

    /// Receives one message, and returns the update that it completes.
    async fn receive_with_retries(&mut self) -> Result<Option<Update>, Status> {
        let mut backoff = Backoff::new(Duration::from_millis(20), Duration::from_secs(2));
        loop {
            let progress_interval =
                Duration::from_millis(self.request.progress_interval_millis.into());
            let idle_timeout = progress_interval * 2 + self.store.timeout;
            let status = match timeout(idle_timeout, self.receive_message()).await {
                Ok(Ok(message)) => return Ok(self.merge_message(message)),
                Ok(Err(status)) => status,
                Err(_) => create_timeout_status(idle_timeout),
            };
            self.stream = None;
            self.partial = WatchResponse::default();
            if status.code() == Code::OutOfRange && self.request.snapshot {
                self.revision = None;
            } else if !is_transient(&status) {
                return Err(status);
            }
            let delay = backoff.next_delay(&mut fastrand::Rng::new());
            debug!(?delay, code = code_name(status.code()), "watch failed; resumption scheduled");
            sleep(delay).await;
        }
    }

    async fn receive_message(&mut self) -> Result<WatchResponse, Status> {
        let stream = match &mut self.stream {
            Some(stream) => stream,
            None => {
                let request = match self.revision {
                    Some(_) => WatchRequest {
                        after_revision: self.revision,
                        snapshot: false,
                        ..self.request.clone()
                    },
                    None => self.request.clone(),
                };
                let response = Client::new(self.store.channel().clone()).watch(request).await?;
                self.stream.insert(response.into_inner())
            }
        };
        stream.message().await?.ok_or_else(|| Status::unavailable("the store ended the watch"))
    }

    fn merge_message(&mut self, message: WatchResponse) -> Option<Update> {
        self.partial.entries.extend(message.entries);
        self.partial.events.extend(message.events);
        if message.has_more {
            return None;
        }
        let WatchResponse { entries, events, .. } = std::mem::take(&mut self.partial);
        match self.revision.replace(message.revision) {
            None if self.request.snapshot => Some(Update::Snapshot(entries)),
            _ => (!events.is_empty()).then_some(Update::Events(events)),
        }
    }
}

fn is_transient(status: &Status) -> bool {
    use Code::{Aborted, Cancelled, DeadlineExceeded, ResourceExhausted, Unavailable};
    matches!(
        status.code(),
        Aborted | Cancelled | DeadlineExceeded | ResourceExhausted | Unavailable
    ) || FailureInfo::from_status(status).is_connection_failure
}

fn create_timeout_status(timeout: Duration) -> Status {
    Status::deadline_exceeded(format!("the store did not respond to a watch within {timeout:?}"))
}
