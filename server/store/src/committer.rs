//! Group commit: one thread takes all queued writes and makes them durable with one sync.
//!
//! There is no batching timer. A single write is synced immediately, and a batch consists of the
//! writes that arrived during the previous sync. The same batches delete expired keys.

mod lock_queues;

use std::{
    io,
    panic::{AssertUnwindSafe, catch_unwind},
    sync::Arc,
    time::{Duration, Instant},
};

use raincheck::{
    Control, Promise,
    batcher::{Batch, Receiver, WaitOutcome, link_span},
};
use tonic::Status;

use self::lock_queues::LockQueues;
use crate::{
    apply::{apply, collect_read_set},
    disk_queue::DiskQueue,
    engine_api::{Change, Engine, EngineError},
    metrics::{CommitMetrics, create_commit_span},
    outcome::{FailureKind, WriteOutcome},
    watchers::WatchRegistry,
    write_request::WriteTransaction,
};

/// The longest interval between scans for expired keys, which another replica may have written.
const MAX_EXPIRY_SCAN_INTERVAL: Duration = Duration::from_secs(1);

/// Lets one batch delete keys whose expiry times are close together.
const MIN_EXPIRY_SCAN_INTERVAL: Duration = Duration::from_millis(10);

/// The interval at which Lock calls that have ended are removed from their queues.
const LOCK_SWEEP_INTERVAL: Duration = Duration::from_secs(1);

/// A handle to the committer thread. Dropping it commits the queued writes and stops the thread.
pub(crate) struct Committer(DiskQueue<WriteTransaction, Caller>);

type Caller = Promise<WriteOutcome>;

type Job = lock_queues::Job<Caller>;

impl Committer {
    pub(crate) fn start(
        engine: Arc<dyn Engine>,
        watchers: Arc<WatchRegistry>,
        retention: Duration,
        server: Control,
    ) -> io::Result<Self> {
        let worker = Worker {
            engine,
            watchers,
            retention_millis: retention.as_millis().try_into().unwrap_or(u64::MAX),
            metrics: CommitMetrics::new(&server),
            server,
            next_expiry_scan: Instant::now(),
            lock_queues: LockQueues::new(),
            next_lock_sweep: Instant::now(),
            fatal_error: None,
            is_failing: false,
        };
        DiskQueue::start("rc-committer", |queue| worker.run(queue)).map(Self)
    }

    /// Completes `promise` once `transaction` is evaluated and everything it depends on is durable.
    pub(crate) fn submit(&self, transaction: WriteTransaction, promise: Promise<WriteOutcome>) {
        let bytes = transaction.size_bytes();
        // A refusal reaches the handler through `promise`.
        let _ = self.0.submit(transaction, bytes, promise);
    }
}

struct Worker {
    engine: Arc<dyn Engine>,
    watchers: Arc<WatchRegistry>,
    retention_millis: u64,
    metrics: CommitMetrics,
    server: Control,
    next_expiry_scan: Instant,
    lock_queues: LockQueues<Caller>,
    next_lock_sweep: Instant,
    /// Set when a failed write leaves the engine's state unknown. No further write may be
    /// attempted.
    fatal_error: Option<EngineError>,
    /// Whether the last batch failed.
    is_failing: bool,
}

impl Worker {
    fn run(mut self, queue: &Receiver<WriteTransaction, Caller>) {
        while let outcome = queue.wait(Some(self.next_expiry_scan))
            && outcome != WaitOutcome::Closed
        {
            let mut expired = self.scan_expired_keys();
            expired.extend(self.sweep_locks());
            if outcome == WaitOutcome::TimedOut && expired.is_empty() {
                continue;
            }
            if let Err(error) = self.call_engine(|engine| engine.lock()) {
                self.next_expiry_scan = compute_scan_time(MAX_EXPIRY_SCAN_INTERVAL);
                queue.take_batch().fail(error.into());
                continue;
            }
            // Taken after the lock, to include the writes that arrived during the wait for it.
            let Batch { items, completions } = queue.take_batch();
            let mut jobs: Vec<_> = std::iter::zip(items, completions)
                .map(|(transaction, caller)| Job { transaction, caller, has_waited: false })
                .collect();
            self.lock_queues.extend_batch(&mut jobs, &expired, is_lock_finished);
            let mut batch = Vec::with_capacity(jobs.len());
            let mut callers = Vec::with_capacity(jobs.len());
            for Job { transaction, caller, has_waited } in jobs {
                if caller.call().has_caller_left() {
                    caller.fail(Status::cancelled("the client cancelled before the write began"));
                } else {
                    batch.push(transaction);
                    callers.push((caller, has_waited));
                }
            }
            self.commit(batch, callers, &expired);
        }
    }

    /// Returns the keys of the queued Lock calls that have ended, or none if no sweep is due. A
    /// batch that reads those keys completes the calls.
    fn sweep_locks(&mut self) -> Vec<String> {
        let now = Instant::now();
        if now < self.next_lock_sweep {
            return Vec::new();
        }
        self.next_lock_sweep = now + LOCK_SWEEP_INTERVAL;
        self.lock_queues.find_keys(is_lock_finished).collect()
    }

    /// Returns the expired keys for the next batch to delete, or none if no scan is due.
    fn scan_expired_keys(&mut self) -> Vec<String> {
        if Instant::now() < self.next_expiry_scan {
            return Vec::new();
        }
        let expired = self.call_engine(|engine| engine.run_maintenance()).unwrap_or_default();
        self.next_expiry_scan = match expired.next_expiry_delay {
            Some(Duration::ZERO) => Instant::now(),
            next => compute_scan_time(next.unwrap_or(MAX_EXPIRY_SCAN_INTERVAL)),
        };
        expired.keys
    }

    fn commit(
        &mut self,
        batch: Vec<WriteTransaction>,
        callers: Vec<(Caller, bool)>,
        expired: &[String],
    ) {
        let retention_millis = self.retention_millis;
        let calls = callers.iter().map(|(caller, _)| caller.call());
        let span = link_span(calls, || create_commit_span(&batch));
        let mut outcomes = Vec::new();
        let mut now_millis = 0;
        let mut decided_at = None;
        let committed = self.call_engine(|engine| {
            let read_set = collect_read_set(&batch, expired);
            engine.transact(&read_set, &mut |read_results| {
                now_millis = read_results.now_millis;
                let changes;
                (changes, outcomes) = apply(&batch, &read_set, read_results, retention_millis);
                decided_at = Some(Instant::now());
                changes
            })
        });
        decided_at.inspect(|decided_at| self.metrics.record(&batch, decided_at.elapsed()));
        if committed.is_err() {
            span.record("otel.status_code", "ERROR");
            self.next_expiry_scan = compute_scan_time(MAX_EXPIRY_SCAN_INTERVAL);
        }
        drop(span);
        self.log_transition(committed.as_ref().err());
        // Outcomes that changed nothing also wait for the sync: they may depend on an earlier write
        // in the batch.
        raincheck::batch(|| match committed {
            Ok(changes) => {
                if !changes.deleted_prefixes.is_empty() {
                    self.next_expiry_scan = Instant::now();
                }
                self.schedule_expiry_scan(&changes.entries, now_millis);
                self.watchers.publish_changes(changes.events);
                let now = Instant::now();
                for ((transaction, (caller, has_waited)), outcome) in
                    batch.into_iter().zip(callers).zip(outcomes)
                {
                    let job = Job { transaction, caller, has_waited };
                    match &outcome {
                        Err(failure)
                            if failure.kind() == FailureKind::WrongRevision
                                && job.may_wait(now) =>
                        {
                            self.lock_queues.push_job(job);
                        }
                        _ => job.caller.fulfil(outcome),
                    }
                }
            }
            Err(error) => {
                let is_outcome_unknown =
                    matches!(error, EngineError::Write(_) | EngineError::Unconfirmed(_));
                for ((promise, _), transaction) in callers.into_iter().zip(batch) {
                    promise.fail(match is_outcome_unknown {
                        true => unknown_outcome_status(transaction.is_idempotent(), &error),
                        false => error.clone().into(),
                    });
                }
            }
        });
    }

    fn log_transition(&mut self, error: Option<&EngineError>) {
        match (std::mem::replace(&mut self.is_failing, error.is_some()), error) {
            (false, Some(error)) if self.fatal_error.is_none() => tracing::error!("{error}"),
            (true, None) => tracing::info!("commits have recovered"),
            _ => {}
        }
    }

    fn schedule_expiry_scan(&mut self, changes: &[Change], now_millis: u64) {
        let expiry_times =
            changes.iter().map(|change| change.expires_at_millis).filter(|&time| time > 0);
        if let Some(first) = expiry_times.min() {
            let delay = Duration::from_millis(first.saturating_sub(now_millis));
            self.next_expiry_scan = self.next_expiry_scan.min(compute_scan_time(delay));
        }
    }

    fn call_engine<T>(
        &mut self,
        operation: impl FnOnce(&dyn Engine) -> Result<T, EngineError>,
    ) -> Result<T, EngineError> {
        if let Some(fatal_error) = &self.fatal_error {
            return Err(fatal_error.clone());
        }
        let result = catch_unwind(AssertUnwindSafe(|| operation(&*self.engine)))
            .unwrap_or_else(|_| Err(EngineError::Write("the committer panicked".into())));
        if let Err(error @ EngineError::Write(_)) = &result {
            tracing::error!("{error}; the server shuts down, and a restart recovers the data");
            self.fatal_error = Some(error.clone());
            self.server.fail(error.to_string());
        }
        result
    }
}

fn is_lock_finished(job: &Job) -> bool {
    !job.may_wait(Instant::now()) || job.caller.call().has_caller_left()
}

fn compute_scan_time(delay: Duration) -> Instant {
    Instant::now() + delay.clamp(MIN_EXPIRY_SCAN_INTERVAL, MAX_EXPIRY_SCAN_INTERVAL)
}

/// The status of a write that may have been applied. UNAVAILABLE makes clients retry, so only an
/// idempotent write gets it.
pub(crate) fn unknown_outcome_status(is_idempotent: bool, cause: &dyn std::fmt::Display) -> Status {
    match is_idempotent {
        true => Status::unavailable(cause.to_string()),
        false => Status::unknown(format!("the write may have been made; {cause}")),
    }
}
