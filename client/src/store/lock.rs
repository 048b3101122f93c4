//! A lock that is renewed in the background.

use std::time::Duration;

use bytes::Bytes;
use raincheck_proto::store::{Check, LockRequest, Renewal, write};
use raincheck_store_common::limits::MAX_WAIT_MILLIS;
use tokio::{
    sync::{oneshot, watch},
    time::{Instant, sleep, sleep_until, timeout_at},
};
use tonic::Status;

use super::client::{Store, current_revision};

/// Each call waits at most this long, so that an unresponsive replica is detected.
const MAX_CALL_WAIT: Duration = Duration::from_millis(MAX_WAIT_MILLIS as u64 / 5);

/// The delay before a failed renewal is retried.
const RETRY_DELAY: Duration = Duration::from_millis(100);

/// A held lock. See [`Store::lock`]. Dropping it releases the lock in the background.
#[derive(Debug)]
pub struct Lock {
    lease: Lease,
    /// Holds the cause once the lock is lost.
    loss: watch::Receiver<Option<Status>>,
    /// Sending stops the renewals. Dropping it also releases the lock.
    stop_sender: oneshot::Sender<()>,
}

#[derive(Clone, Debug)]
struct Lease {
    store: Store,
    key: String,
    token: u64,
    ttl: Duration,
}

impl Store {
    /// Waits until `key` is absent, and creates it with the value `owner`. A background task renews
    /// it three times per `ttl`, so it expires only if this process stops or cannot reach the store.
    ///
    /// If the future is dropped just as the lock is acquired, the key remains for `ttl`.
    pub async fn lock(
        &self,
        key: impl Into<String>,
        owner: impl Into<Bytes>,
        ttl: Duration,
    ) -> Result<Lock, Status> {
        let lock = self.try_lock(key, owner, ttl, Duration::MAX).await?;
        lock.ok_or_else(|| Status::deadline_exceeded("the lock was not acquired"))
    }

    /// Like [`lock`](Self::lock), but returns `None` if the lock is still held after `max_wait`.
    pub async fn try_lock(
        &self,
        key: impl Into<String>,
        owner: impl Into<Bytes>,
        ttl: Duration,
        max_wait: Duration,
    ) -> Result<Option<Lock>, Status> {
        let mut store = self.clone();
        store.explicit_key = None;
        // The cap keeps the renewal times within the range of `Instant`.
        let ttl = Duration::from_millis(ttl.as_millis().min(u32::MAX.into()) as u64);
        let mut request = LockRequest {
            key: key.into(),
            value: owner.into(),
            ttl_millis: ttl.as_millis() as u64,
            max_wait_millis: 0,
        };
        let started_at = Instant::now();
        loop {
            let call_wait = max_wait.saturating_sub(started_at.elapsed()).min(MAX_CALL_WAIT);
            request.max_wait_millis = call_wait.as_millis() as u32 + 1;
            let mut renewed_at = Instant::now();
            let response = store
                .with_timeout(store.timeout + call_wait)
                .send_write(request.clone(), |mut client, request| async move {
                    client.lock(request).await
                })
                .await?;
            if response.acquired {
                let lease = Lease {
                    store: store.clone(),
                    key: request.key.clone(),
                    token: response.revision,
                    ttl,
                };
                // The TTL may have started at any time since the request was sent.
                let mut is_held = true;
                if renewed_at.elapsed() > ttl / 2 {
                    renewed_at = Instant::now();
                    is_held = lease.renew().await?;
                }
                if is_held {
                    return Ok(Some(Lock::start(lease, renewed_at)));
                }
            }
            if started_at.elapsed() >= max_wait {
                return Ok(None);
            }
        }
    }
}

impl Lock {
    fn start(lease: Lease, renewed_at: Instant) -> Self {
        let (loss_sender, loss) = watch::channel(None);
        let (stop_sender, stop_receiver) = oneshot::channel();
        let task_lease = lease.clone();
        tokio::spawn(async move {
            tokio::select! {
                cause = task_lease.renew_until_lost(renewed_at) => drop(loss_sender.send(Some(cause))),
                stop = stop_receiver => if stop.is_err() {
                    let _ = task_lease.release().await;
                },
            }
        });
        Self { lease, loss, stop_sender }
    }

    /// The fencing token: the key's revision, which is higher for each later holder.
    pub fn token(&self) -> u64 {
        self.lease.token
    }

    /// Returns a step that fails a [commit](Store::commit) unless this lock is still held.
    pub fn create_check(&self) -> write::Kind {
        write::Kind::Check(Check { key: self.lease.key.clone(), revision: self.lease.token })
    }

    /// Waits until the lock is lost, and returns the cause. If renewals fail, that is a fifth of the
    /// TTL before the key can expire. If another client changes the key, it is at the next renewal.
    pub async fn wait_until_lost(&self) -> Status {
        let mut loss = self.loss.clone();
        let cause = loss.wait_for(Option::is_some).await.ok().and_then(|cause| cause.clone());
        cause.unwrap_or_else(|| Status::aborted("the lock's renewal task has stopped"))
    }

    /// Runs `work`, and cancels it if the lock is lost.
    pub async fn run_while_held<T>(&self, work: impl Future<Output = T>) -> Result<T, Status> {
        tokio::select! {
            biased;
            cause = self.wait_until_lost() => Err(cause),
            output = work => Ok(output),
        }
    }

    /// Releases the lock, and returns whether it was still held.
    pub async fn release(self) -> Result<bool, Status> {
        let _ = self.stop_sender.send(());
        self.lease.release().await
    }
}

impl Lease {
    async fn renew(&self) -> Result<bool, Status> {
        let ttl_millis = self.ttl.as_millis() as u64;
        let renewal = Renewal { key: self.key.clone(), if_revision: Some(self.token), ttl_millis };
        Ok(self.store.renew([renewal]).await? == [true])
    }

    async fn release(&self) -> Result<bool, Status> {
        match self.store.delete_if(&self.key, self.token).await {
            Err(status) if current_revision(&status).is_some() => Ok(false),
            result => result,
        }
    }

    /// `renewed_at` is when the request for the current TTL was sent.
    async fn renew_until_lost(&self, mut renewed_at: Instant) -> Status {
        loop {
            sleep_until(renewed_at + self.ttl / 3).await;
            let renew = async {
                loop {
                    let sent_at = Instant::now();
                    match self.renew().await {
                        Ok(is_held) => return is_held.then_some(sent_at),
                        Err(status) => tracing::debug!("cannot renew a lock: {}", status.message()),
                    }
                    sleep(RETRY_DELAY).await;
                }
            };
            match timeout_at(renewed_at + self.ttl * 4 / 5, renew).await {
                Ok(Some(sent_at)) => renewed_at = sent_at,
                Ok(None) => {
                    return Status::aborted("the lock's key has expired, changed or been deleted");
                }
                Err(_) => return Status::aborted("the lock could not be renewed within its TTL"),
            }
        }
    }
}
