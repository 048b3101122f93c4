//! [`Batcher`]: the side that handlers submit items to.

use std::{fmt, sync::Arc, time::Duration};

use tonic::{Request, Response, Status};

use super::{completion::Completion, shared::Shared};
use crate::call::{Promise, RequestExt};

/// Queues items of type `T` for workers that process them in batches. See the
/// [module's documentation](crate::batcher).
///
/// `C` is [`Promise<R>`] if a worker computes an `R` for each item, and [`Hold`](crate::Hold) if it
/// only confirms them. Dropping the batcher stops the workers once they have processed the queue.
pub struct Batcher<T, C>(pub(super) Arc<Shared<T, C>>);

impl<T, C: Completion> Batcher<T, C> {
    /// Queues `item`, which counts as `byte_count` bytes, and completes `completion` with its
    /// result. Never blocks.
    ///
    /// If the queue is full or the workers have stopped, fails `completion` with UNAVAILABLE and
    /// returns the same status.
    pub fn submit(&self, item: T, byte_count: usize, completion: C) -> Result<(), Status> {
        let deadline = completion.call().deadline();
        let now = (self.0.read_clock)();
        let result = self.0.queue.lock().push((item, completion), byte_count, deadline, now);
        match result {
            Ok(true) => self.0.wake_worker(),
            Ok(false) => {}
            Err(((_, completion), error)) => {
                let status = self.0.to_status(error);
                completion.complete(Err(status.clone()));
                return Err(status);
            }
        }
        Ok(())
    }

    /// Refuses further items, and blocks for up to `timeout` until the workers have processed the
    /// queue and exited. Returns whether they have.
    pub fn shut_down(&self, timeout: Duration) -> bool {
        self.0.close();
        let mut has_exited = self.0.has_exited.lock();
        self.0.exit_watchers.wait_while_for(&mut has_exited, |has_exited| !*has_exited, timeout);
        *has_exited
    }
}

impl<T: prost::Message, R: Send + 'static> Batcher<T, Promise<R>> {
    /// Submits the request's message, and responds with its result. The message counts as its
    /// encoded size.
    #[track_caller]
    pub fn call(
        &self,
        request: Request<T>,
    ) -> impl Future<Output = Result<Response<R>, Status>> + use<T, R> {
        let answer = request.defer().map_err(Status::from).and_then(|(promise, answer)| {
            let message = request.into_inner();
            let byte_count = message.encoded_len();
            self.submit(message, byte_count, promise.named(self.0.name)).map(|()| answer)
        });
        async { answer?.await.map(Response::new) }
    }
}

impl<T, C> Drop for Batcher<T, C> {
    fn drop(&mut self) {
        self.0.close();
    }
}

impl<T, C> fmt::Debug for Batcher<T, C> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Batcher").field(&self.0.name).finish()
    }
}
