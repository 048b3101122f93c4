//! Keeps a handler's future running after its call is cancelled.
//!
//! A handler that is dropped midway may have had its effect without producing a response, and the
//! retry would repeat that effect.

use std::{
    pin::Pin,
    sync::Arc,
    task::{Context, Poll, Wake, Waker},
};

use futures_util::{FutureExt, future::BoxFuture};
use tokio::{runtime::Handle, sync::Notify, task::spawn_blocking};

/// Dropping this while it is pending spawns the future to run to completion. No timeout applies,
/// since that would free the key for a retry while the outcome is unknown.
pub(super) struct DetachOnDrop<T: 'static> {
    /// `None` after the future has finished or panicked.
    future: Option<BoxFuture<'static, T>>,
}

impl<T> DetachOnDrop<T> {
    pub(super) fn new(future: impl Future<Output = T> + Send + 'static) -> Self {
        Self { future: Some(future.boxed()) }
    }
}

impl<T> Future for DetachOnDrop<T> {
    type Output = T;

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<T> {
        let mut future = self.future.take().expect("polled after it finished");
        let output = future.as_mut().poll(cx);
        self.future = output.is_pending().then_some(future);
        output
    }
}

impl<T> Drop for DetachOnDrop<T> {
    fn drop(&mut self) {
        if let (Some(future), Ok(runtime)) = (self.future.take(), Handle::try_current()) {
            runtime.spawn(run_detached(future));
        }
    }
}

/// A handler may block, so each poll runs on a blocking thread. No thread is occupied between
/// polls.
async fn run_detached<T: 'static>(mut future: BoxFuture<'static, T>) {
    let notify = Arc::new(NotifyWaker::default());
    loop {
        let waker = Waker::from(notify.clone());
        let poll = spawn_blocking(move || {
            future.as_mut().poll(&mut Context::from_waker(&waker)).is_pending().then_some(future)
        });
        let Ok(Some(unfinished)) = poll.await else { return };
        future = unfinished;
        notify.0.notified().await;
    }
}

#[derive(Default)]
struct NotifyWaker(Notify);

impl Wake for NotifyWaker {
    fn wake(self: Arc<Self>) {
        self.0.notify_one();
    }
}
