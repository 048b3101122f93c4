//! [`Builder`]: a batcher's settings, and the start of its workers.

use std::{
    io,
    marker::PhantomData,
    sync::Arc,
    thread,
    time::{Duration, Instant},
};

use super::{
    batch::BatchResult, completion::Completion, handle::Batcher, queue::QueueLimits,
    receiver::Receiver, shared::Shared, worker,
};
use crate::{
    clock,
    control::Control,
    telemetry::{Histogram, Metric},
};

const MAX_LINGER: Duration = Duration::from_hours(1);

/// Configures a [`Batcher`]. Each `start_` method fails if a setting is invalid.
#[derive(Debug)]
#[must_use = "a builder does nothing until it is started"]
pub struct Builder<T, C> {
    name: &'static str,
    limits: QueueLimits,
    skips_cancelled: bool,
    size_histogram: Option<Histogram>,
    batcher_type: PhantomData<fn() -> (T, C)>,
}

impl<T, C> Batcher<T, C> {
    /// `name` appears in thread names, spans and error messages.
    pub fn builder(name: &'static str) -> Builder<T, C> {
        Builder {
            name,
            limits: QueueLimits::default(),
            skips_cancelled: true,
            size_histogram: None,
            batcher_type: PhantomData,
        }
    }
}

impl<T: Send + 'static, C: Completion> Builder<T, C> {
    /// The most items in a batch. The default is 1,024.
    pub fn max_items(mut self, item_count: usize) -> Self {
        self.limits.max_items = item_count;
        self
    }

    /// The most bytes in a batch. A larger item forms a batch alone. The default is 8 MiB.
    pub fn max_bytes(mut self, byte_count: usize) -> Self {
        self.limits.max_bytes = byte_count;
        self
    }

    /// The most items that may wait for a worker. The default is 65,536.
    pub fn max_queued_items(mut self, item_count: usize) -> Self {
        self.limits.max_queued_items = item_count;
        self
    }

    /// The most bytes that may wait for a worker. An empty queue accepts any one item. The default
    /// is 128 MiB.
    pub fn max_queued_bytes(mut self, byte_count: usize) -> Self {
        self.limits.max_queued_bytes = byte_count;
        self
    }

    /// How long a free worker may wait for a batch to fill, from the arrival of its first item. The
    /// default is zero.
    ///
    /// A call with a deadline shortens the wait to half of its remaining time, after subtracting
    /// the duration of recent batches.
    pub fn linger(mut self, linger: Duration) -> Self {
        self.limits.linger = linger;
        self
    }

    /// Whether an item is dropped if its call is cancelled or times out while it is queued. The
    /// default is `true`. A log that must have every entry needs `false`.
    pub fn skip_cancelled(self, skips_cancelled: bool) -> Self {
        Self { skips_cancelled, ..self }
    }

    /// Adds a histogram of the items in each batch to the server's metrics, with a name such as
    /// `shop.orders.batch_size`.
    pub fn size_metric(self, server: &Control, name: &'static str) -> Self {
        let bounds = &[1., 2., 4., 8., 16., 32., 64., 128., 256., 512., 1024., 4096., 16384.];
        let metric = Metric { name, unit: "{item}", help: "Items in each batch", bounds };
        Self { size_histogram: Some(server.histogram(metric)), ..self }
    }

    /// Runs the batches in order on one thread. `process` may block.
    ///
    /// If it panics or returns the wrong number of results, that batch's calls fail with INTERNAL.
    pub fn start_blocking(
        self,
        process: impl FnMut(Vec<T>) -> BatchResult<C::Output> + Send + 'static,
    ) -> io::Result<Batcher<T, C>> {
        self.start_thread(|receiver| worker::run_blocking(receiver, process))
    }

    /// Like [`start_blocking`](Self::start_blocking), with up to `concurrency` batches at a time.
    /// Each thread has a clone of `process`.
    pub fn start_blocking_pool(
        self,
        concurrency: usize,
        process: impl FnMut(Vec<T>) -> BatchResult<C::Output> + Clone + Send + 'static,
    ) -> io::Result<Batcher<T, C>> {
        let (batcher, receiver) = self.build(concurrency, Instant::now)?;
        for process in std::iter::repeat_n(process, concurrency) {
            spawn_thread(receiver.clone(), |receiver| worker::run_blocking(receiver, process))?;
        }
        Ok(batcher)
    }

    /// Like [`start_blocking_pool`](Self::start_blocking_pool), with tasks on the current Tokio
    /// runtime instead of threads.
    pub fn start_async<F>(
        self,
        concurrency: usize,
        process: impl FnMut(Vec<T>) -> F + Clone + Send + 'static,
    ) -> io::Result<Batcher<T, C>>
    where
        F: Future<Output = BatchResult<C::Output>> + Send + 'static,
    {
        let runtime = tokio::runtime::Handle::try_current().map_err(io::Error::other)?;
        let (batcher, receiver) = self.build(concurrency, clock::now)?;
        for process in std::iter::repeat_n(process, concurrency) {
            let receiver = receiver.clone();
            runtime.spawn(async move { worker::run_async(&receiver, process).await });
        }
        Ok(batcher)
    }

    /// Calls `run` on a new thread, for a worker that needs its own loop, for example to do periodic
    /// work between batches. Once `run` returns, queued and later items fail with UNAVAILABLE.
    pub fn start_thread(
        self,
        run: impl FnOnce(&Receiver<T, C>) + Send + 'static,
    ) -> io::Result<Batcher<T, C>> {
        let (batcher, receiver) = self.build(1, Instant::now)?;
        spawn_thread(receiver, run).map(|()| batcher)
    }

    fn build(
        self,
        concurrency: usize,
        read_clock: fn() -> Instant,
    ) -> io::Result<(Batcher<T, C>, SharedReceiver<T, C>)> {
        self.validate(concurrency).map_err(|cause| {
            io::Error::new(io::ErrorKind::InvalidInput, format!("batcher {:?}: {cause}", self.name))
        })?;
        let Self { name, limits, skips_cancelled, size_histogram, .. } = self;
        let shared = Arc::new(Shared::new(name, limits, read_clock));
        Ok((
            Batcher(shared.clone()),
            Arc::new(Receiver { shared, skips_cancelled, size_histogram }),
        ))
    }

    fn validate(&self, concurrency: usize) -> Result<(), String> {
        let QueueLimits { max_items, max_bytes, max_queued_items, max_queued_bytes, linger } =
            self.limits;
        for (parameter, value) in [
            ("concurrency", concurrency),
            ("max_items", max_items),
            ("max_bytes", max_bytes),
            ("max_queued_items", max_queued_items),
            ("max_queued_bytes", max_queued_bytes),
        ] {
            if value == 0 {
                return Err(format!("{parameter} must be at least 1, got 0"));
            }
        }
        if linger > MAX_LINGER {
            return Err(format!("linger must be at most {MAX_LINGER:?}, got {linger:?}"));
        }
        Ok(())
    }
}

type SharedReceiver<T, C> = Arc<Receiver<T, C>>;

fn spawn_thread<T: Send + 'static, C: Completion>(
    receiver: SharedReceiver<T, C>,
    run: impl FnOnce(&Receiver<T, C>) + Send + 'static,
) -> io::Result<()> {
    thread::Builder::new().name(receiver.shared.name.into()).spawn(move || run(&receiver)).map(drop)
}
