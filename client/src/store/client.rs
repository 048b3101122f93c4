//! [`Store`] and its unary calls.

use std::{sync::Arc, time::Duration};

use bytes::Bytes;
use http::HeaderValue;
use raincheck_proto::store::{
    CommitRequest, DeletePrefixRequest, DeletePrefixResponse, DeleteRequest, Entry, GetRequest,
    IncrementRequest, IncrementResponse, ListRequest, ListResponse, PutRequest, RenewRequest,
    Renewal, WaitRequest, WaitResponse, Write, WriteResult, write, write_result,
};
use raincheck_store_common::{limits, trailers::CURRENT_REVISION};
use raincheck_wire::idempotency;
use tokio::time::sleep;
use tonic::{Code, Request, Response, Status};

use super::{
    keys::IdempotencyKeyGenerator,
    retry::{Client, send_with_retries},
};
use crate::{
    builder::{BuildError, Builder},
    channel::Channel,
    config::ServiceConfig,
};

/// The recommended service config for the store's clients, in any language.
pub const SERVICE_CONFIG: &str = include_str!("../../service-config.json");

const DEFAULT_TIMEOUT: Duration = Duration::from_secs(30);

/// Half of the store's default retention period for idempotency keys.
const MAX_TIMEOUT: Duration = Duration::from_secs(limits::DEFAULT_RETENTION.as_secs() / 2);

/// A Wait that exceeds its `max_wait_millis` by this much was retried or started late.
const WAIT_GRACE_PERIOD: Duration = Duration::from_secs(1);

/// A client of one store. Clones are cheap and share their connections.
#[derive(Clone, Debug)]
pub struct Store {
    channel: Channel,
    key_generator: Arc<IdempotencyKeyGenerator>,
    pub(super) explicit_key: Option<HeaderValue>,
    pub(super) timeout: Duration,
}

impl Store {
    /// Creates a client of the store at `targets`, in the format of [`Channel::builder`]. All
    /// targets must serve the same data.
    pub fn new(targets: &str) -> Result<Self, BuildError> {
        Self::from_builder(Channel::builder(targets))
    }

    /// Creates a client from `builder`. Individual settings override their part of
    /// [`SERVICE_CONFIG`], and a complete service config replaces it.
    pub fn from_builder(builder: Builder) -> Result<Self, BuildError> {
        let builder =
            builder.with_default_service_config(ServiceConfig::from_json(SERVICE_CONFIG)?);
        let timeout = builder.timeout.unwrap_or(DEFAULT_TIMEOUT);
        let key_generator = IdempotencyKeyGenerator::new()
            .map_err(|error| BuildError::Random(error.to_string()))?;
        let store = Self {
            channel: builder.build()?,
            key_generator: Arc::new(key_generator),
            explicit_key: None,
            timeout,
        };
        Ok(store.with_timeout(timeout))
    }

    /// Returns a clone whose calls have `timeout` across all attempts: 30 s by default. It is
    /// capped at 30 minutes, so that the store retains a write's idempotency key until the last
    /// attempt.
    #[must_use]
    pub fn with_timeout(&self, timeout: Duration) -> Self {
        Self { timeout: timeout.min(MAX_TIMEOUT), ..self.clone() }
    }

    /// Returns a clone for one write with the idempotency `key`, such as a job ID. The write takes
    /// effect once even if this process restarts and repeats it.
    pub fn with_idempotency_key(&self, key: &str) -> Result<Self, Status> {
        let key = idempotency::encode(key);
        let key = key.map_err(|error| Status::invalid_argument(error.to_string()))?;
        Ok(Self { explicit_key: Some(key), ..self.clone() })
    }

    /// The underlying channel.
    pub fn channel(&self) -> &Channel {
        &self.channel
    }

    /// The entry under `key`, if there is one.
    pub async fn get(&self, key: impl Into<String>) -> Result<Option<Entry>, Status> {
        let request = GetRequest { key: key.into() };
        match self
            .send_read(request, Duration::ZERO, |mut client, request| async move {
                client.get(request).await
            })
            .await
        {
            Ok(response) => Ok(response.entry),
            Err(status) if status.code() == Code::NotFound => Ok(None),
            Err(status) => Err(status),
        }
    }

    /// Reads up to 1,000 `keys` at one revision, and returns the entry of each that is present.
    pub async fn get_many(
        &self,
        keys: impl IntoIterator<Item = impl Into<String>>,
    ) -> Result<Vec<Option<Entry>>, Status> {
        let reads = keys.into_iter().map(|key| write::Kind::Get(GetRequest { key: key.into() }));
        let entries = self.commit(reads).await?.into_iter().map(|result| match result.kind {
            Some(write_result::Kind::Get(response)) => Ok(response.entry),
            _ => Err(Status::internal("the result type does not match the read")),
        });
        entries.collect()
    }

    /// Returns every entry under `prefix`, from one snapshot. Fails with `ABORTED` if the store
    /// loses that snapshot between two pages, as in a restart.
    pub async fn list_all(&self, prefix: impl Into<String>) -> Result<Vec<Entry>, Status> {
        let page_size = limits::MAX_PAGE_ENTRIES as u32;
        let mut request =
            ListRequest { prefix: prefix.into(), page_size, ..ListRequest::default() };
        let mut entries = Vec::new();
        loop {
            let page = self.list(request.clone()).await?;
            if page.snapshot_changed {
                return Err(Status::aborted("the listing's snapshot is gone; list again"));
            }
            entries.extend(page.entries);
            if page.next_page_token.is_empty() {
                return Ok(entries);
            }
            request.page_token = page.next_page_token;
        }
    }

    /// Returns one page of entries. Pass its `next_page_token` to get the next page, until the
    /// token is empty.
    pub async fn list(&self, request: ListRequest) -> Result<ListResponse, Status> {
        self.send_read(request, Duration::ZERO, |mut client, request| async move {
            client.list(request).await
        })
        .await
    }

    /// Waits for a change. The client's timeout is added to the request's `max_wait_millis`.
    pub async fn wait(&self, request: WaitRequest) -> Result<WaitResponse, Status> {
        let max_wait = limits::max_wait(request.max_wait_millis);
        let method = |mut client: Client, request| async move { client.wait(request).await };
        // The timer is polled first, because after a process suspension the call's deadline has
        // also passed.
        tokio::select! {
            biased;
            () = sleep(max_wait + WAIT_GRACE_PERIOD) => {}
            result = self.send_read(request.clone(), max_wait, method) => return result,
        }
        // A retry would restart the full wait, which has already elapsed, so poll once with the
        // minimum.
        let store = self.with_timeout(self.timeout.saturating_sub(WAIT_GRACE_PERIOD));
        let request = WaitRequest { max_wait_millis: 1, ..request };
        store.send_read(request, Duration::from_millis(1), method).await
    }

    /// Sets `key`, and returns its new revision.
    pub async fn put(
        &self,
        key: impl Into<String>,
        value: impl Into<Bytes>,
    ) -> Result<u64, Status> {
        self.put_if(key, value, None).await
    }

    /// Sets `key` only if it is at `revision`, where 0 means absent. See [`current_revision`].
    pub async fn put_if(
        &self,
        key: impl Into<String>,
        value: impl Into<Bytes>,
        revision: impl Into<Option<u64>>,
    ) -> Result<u64, Status> {
        let key = key.into();
        let value = value.into();
        let if_revision = revision.into();
        self.send_put(PutRequest { key, value, if_revision, ..PutRequest::default() }).await
    }

    /// Sends `request`, which may have a time to live, and returns the key's new revision.
    pub async fn send_put(&self, request: PutRequest) -> Result<u64, Status> {
        Ok(self
            .send_write(request, |mut client, request| async move { client.put(request).await })
            .await?
            .revision)
    }

    /// Deletes `key`, and returns whether it existed.
    pub async fn delete(&self, key: impl Into<String>) -> Result<bool, Status> {
        self.delete_if(key, None).await
    }

    /// Deletes `key` only if it is at `revision`. See [`current_revision`].
    pub async fn delete_if(
        &self,
        key: impl Into<String>,
        revision: impl Into<Option<u64>>,
    ) -> Result<bool, Status> {
        let request = DeleteRequest { key: key.into(), if_revision: revision.into() };
        Ok(self
            .send_write(request, |mut client, request| async move { client.delete(request).await })
            .await?
            .existed)
    }

    /// Deletes every key under `prefix`, atomically.
    pub async fn delete_prefix(
        &self,
        prefix: impl Into<String>,
    ) -> Result<DeletePrefixResponse, Status> {
        let request = DeletePrefixRequest { prefix: prefix.into() };
        self.send_write(request, |mut client, request| async move {
            client.delete_prefix(request).await
        })
        .await
    }

    /// Extends the time to live of up to 1,000 keys, and returns whether each was renewed.
    pub async fn renew(
        &self,
        renewals: impl IntoIterator<Item = Renewal>,
    ) -> Result<Vec<bool>, Status> {
        let request = RenewRequest { renewals: renewals.into_iter().collect() };
        let method = |mut client: Client, request| async move { client.renew(request).await };
        // Repeating a renewal is harmless, so it needs no generated idempotency key.
        let response = send_with_retries(
            &self.channel,
            request,
            self.explicit_key.clone(),
            self.timeout,
            method,
        )
        .await?;
        Ok(response.results.iter().map(|result| result.renewed).collect())
    }

    /// Adds `delta` to the number under `key`, which is 0 where the key is absent.
    pub async fn increment(
        &self,
        key: impl Into<String>,
        delta: i64,
    ) -> Result<IncrementResponse, Status> {
        let request = IncrementRequest { key: key.into(), delta, ..IncrementRequest::default() };
        self.send_write(
            request,
            |mut client, request| async move { client.increment(request).await },
        )
        .await
    }

    /// Applies `writes` atomically and in order, and returns a result for each.
    pub async fn commit(
        &self,
        writes: impl IntoIterator<Item = write::Kind>,
    ) -> Result<Vec<WriteResult>, Status> {
        let writes = writes.into_iter().map(|kind| Write { kind: Some(kind) }).collect();
        let request = CommitRequest { writes };
        Ok(self
            .send_write(request, |mut client, request| async move { client.commit(request).await })
            .await?
            .results)
    }

    fn send_read<M: Clone, R, F: Future<Output = Result<Response<R>, Status>>>(
        &self,
        message: M,
        long_poll: Duration,
        method: impl Fn(Client, Request<M>) -> F,
    ) -> impl Future<Output = Result<R, Status>> {
        send_with_retries(&self.channel, message, None, self.timeout + long_poll, method)
    }

    pub(super) fn send_write<M: Clone, R, F: Future<Output = Result<Response<R>, Status>>>(
        &self,
        message: M,
        method: impl Fn(Client, Request<M>) -> F,
    ) -> impl Future<Output = Result<R, Status>> {
        let key = self.explicit_key.clone().unwrap_or_else(|| self.key_generator.generate_key());
        send_with_retries(&self.channel, message, Some(key), self.timeout, method)
    }
}

/// Returns the key's current revision, if `status` reports a failed revision condition.
pub fn current_revision(status: &Status) -> Option<u64> {
    status.metadata().get(CURRENT_REVISION)?.to_str().ok()?.parse().ok()
}
