//! A worker thread: its setup, its event loop, and the dispatch of due calls.

mod dispatch;
mod dispatcher;
mod event_loop;
mod state;
mod steps;

use std::{sync::Arc, time::Instant};

use anyhow::Result;
use rustix::time::{ClockId, clock_gettime};
use tokio::sync::oneshot;

use self::{dispatcher::Dispatcher, state::Worker};
use super::{
    addresses::AddressList,
    closed_loop::CallIndexAllocator,
    config::{RunConfig, ThreadShard},
    connection_pool::ConnectionPool,
    control::RunControl,
    scheduler::CallScheduler,
    timer::Timer,
};
use crate::report::Measurements;

/// Connects, reports the result on `connected`, and runs the thread's shard of the load from the
/// time that `started` delivers. Returns `None` if the load never starts.
pub(super) async fn run_worker(
    config: Arc<RunConfig>,
    shard: ThreadShard,
    control: Arc<RunControl>,
    index_allocator: Arc<CallIndexAllocator>,
    addresses: Arc<AddressList>,
    connected: oneshot::Sender<Result<()>>,
    started: oneshot::Receiver<Instant>,
) -> Option<Measurements> {
    let scheduler = CallScheduler::new(&config.load, shard, config.seed, &index_allocator);
    let dispatcher = Dispatcher::new(&config, shard);
    let setup =
        async { Ok((ConnectionPool::connect(&config, shard, addresses).await?, Timer::new()?)) };
    let (pool, timer) = match setup.await {
        Ok(parts) => parts,
        Err(error) => return connected.send(Err(error)).ok().and(None),
    };
    connected.send(Ok(())).ok()?;
    let start = started.await.ok()?;
    let cpu_before = read_thread_cpu_seconds();
    let mut measurements =
        Worker::new(&config, &control, scheduler, dispatcher, pool, timer, start).run().await;
    let generator = &mut measurements.generator;
    generator.cpu_s = read_thread_cpu_seconds() - cpu_before;
    generator.busy_share = generator.cpu_s / start.elapsed().as_secs_f64();
    Some(measurements)
}

fn read_thread_cpu_seconds() -> f64 {
    let time = clock_gettime(ClockId::ThreadCPUTime);
    time.tv_sec as f64 + time.tv_nsec as f64 / 1e9
}
