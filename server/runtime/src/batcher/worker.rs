//! The loops that pass batches to a user's function.

use std::{
    mem,
    panic::{AssertUnwindSafe, catch_unwind},
    thread,
    time::Instant,
};

use futures_util::FutureExt;
use tonic::Status;
use tracing::{Instrument, Span, field::Empty};

use super::{
    batch::{Batch, BatchResult, link_span},
    completion::Completion,
    receiver::{Receiver, WaitOutcome},
};

pub(super) fn run_blocking<T, C: Completion>(
    receiver: &Receiver<T, C>,
    mut process: impl FnMut(Vec<T>) -> BatchResult<C::Output>,
) {
    while receiver.wait(None) == WaitOutcome::Ready {
        if let Some((items, running)) = RunningBatch::start(receiver) {
            let result =
                running.span.in_scope(|| catch_unwind(AssertUnwindSafe(|| process(items))));
            running.finish(receiver, result);
        }
    }
}

pub(super) async fn run_async<T, C: Completion, F>(
    receiver: &Receiver<T, C>,
    mut process: impl FnMut(Vec<T>) -> F,
) where
    F: Future<Output = BatchResult<C::Output>>,
{
    while receiver.wait_async().await == WaitOutcome::Ready {
        if let Some((items, running)) = RunningBatch::start(receiver) {
            let future = AssertUnwindSafe(async { process(items).await }).catch_unwind();
            let result = future.instrument(running.span.clone()).await;
            running.finish(receiver, result);
        }
        // A function that never suspends would otherwise monopolize its thread under load.
        tokio::task::coop::consume_budget().await;
    }
}

struct RunningBatch<T, C> {
    batch: Batch<T, C>,
    span: Span,
    started_at: Instant,
}

impl<T, C: Completion> RunningBatch<T, C> {
    fn start(receiver: &Receiver<T, C>) -> Option<(Vec<T>, Self)> {
        let mut batch = receiver.take_batch();
        let items = Some(mem::take(&mut batch.items)).filter(|items| !items.is_empty())?;
        let span = link_span(batch.completions.iter().map(C::call), || {
            tracing::info_span!(
                parent: None,
                "batch",
                otel.name = format!("batch {}", receiver.shared.name),
                otel.status_code = Empty,
                raincheck.batch.size = items.len() as i64,
            )
        });
        Some((items, Self { batch, span, started_at: (receiver.shared.read_clock)() }))
    }

    fn finish(self, receiver: &Receiver<T, C>, result: thread::Result<BatchResult<C::Output>>) {
        let Self { batch, span, started_at } = self;
        let duration = (receiver.shared.read_clock)() - started_at;
        receiver.shared.queue.lock().record_batch_duration(duration);
        let (name, item_count) = (receiver.shared.name, batch.completions.len());
        let result = match result {
            Err(_) => Err(Status::internal(format!("a worker of the batcher {name:?} panicked"))),
            // Results could belong to the wrong calls, so none is delivered.
            Ok(Ok(results)) if results.len() != item_count => Err(Status::internal(format!(
                "a worker of the batcher {name:?} returned {} results for {item_count} items",
                results.len()
            ))),
            Ok(result) => result,
        };
        if result.is_err() {
            span.record("otel.status_code", "ERROR");
        }
        drop(span);
        match result {
            Ok(results) => batch.complete(results),
            Err(status) => batch.fail(status),
        }
    }
}
