//! The load loop, and the worker threads that run it.
//!
//! Each thread has a single task. One iteration reads a connection, completes every call whose
//! response arrived, starts every due call and writes them in one batch. A call needs no task,
//! timer or system call of its own.

mod addresses;
mod attempt;
mod call;
mod closed_loop;
mod config;
mod connection_pool;
mod control;
mod deadlines;
mod dialer;
mod inspection;
mod live_metrics;
mod liveness;
mod outcome;
mod ready;
mod recorder;
mod scheduler;
mod timer;
mod traces;
mod upload;
mod worker;

use std::{
    sync::Arc,
    thread,
    time::{Duration, Instant, SystemTime},
};

use anyhow::{Context, Result};
pub(crate) use attempt::MessageCounter;
pub(crate) use config::RunConfig;
pub(crate) use control::{ProgressUpdate, RunControl};
pub(crate) use live_metrics::LiveMetrics;
pub(crate) use outcome::RetryPolicy;
use tokio::{sync::oneshot, task::JoinSet, time::sleep_until};
use tracing::{Level, debug};

use self::{
    addresses::AddressList, closed_loop::CallIndexAllocator, config::ThreadShard,
    worker::run_worker,
};
use crate::{
    load::Load,
    report::{Measurements, Report, RunSummary},
};

/// Connects, runs the load and returns the report. Fails only before any load is sent. Returns
/// `None` if the run is stopped before that.
pub(crate) async fn run(config: RunConfig, control: Arc<RunControl>) -> Result<Option<Report>> {
    let index_allocator = Arc::new(CallIndexAllocator::new(config.load.total));
    let addresses = Arc::new(AddressList::new(config.connector.clone()));
    tokio::select! {
        biased;
        () = control.stopped() => return Ok(None),
        resolved = addresses.refresh() => resolved?,
    }
    let config = Arc::new(config);
    let mut threads = Vec::new();
    for thread in 0..config.threads {
        let shard = ThreadShard { thread_index: thread, thread_count: config.threads };
        let (connected, connect_result) = oneshot::channel();
        let (start, started) = oneshot::channel();
        let (finish, finished) = oneshot::channel();
        let worker = run_worker(
            config.clone(),
            shard,
            control.clone(),
            index_allocator.clone(),
            addresses.clone(),
            connected,
            started,
        );
        // A task that keeps waking itself must not starve the I/O driver.
        let runtime =
            tokio::runtime::Builder::new_current_thread().enable_all().event_interval(2).build()?;
        thread::Builder::new().name(format!("rc-load-{thread}")).spawn(move || {
            // Waking a spawned task is free, whereas waking `block_on` is a system call.
            let _ = finish.send(runtime.block_on(runtime.spawn(worker)));
            runtime.shutdown_background();
        })?;
        threads.push((connect_result, start, finished));
    }
    for (connect_result, ..) in &mut threads {
        tokio::select! {
            biased;
            () = control.stopped() => return Ok(None),
            connected = connect_result => connected??,
        }
    }
    let start_time = Instant::now();
    let wall_time = SystemTime::now();
    control.set_start_time(start_time);
    // Dropping the set aborts its tasks when the run ends.
    let mut background_tasks = JoinSet::new();
    background_tasks.spawn(addresses.clone().refresh_periodically());
    if let Some(metrics) = &config.metrics {
        background_tasks.spawn(metrics.clone().flush_periodically());
    }
    if tracing::enabled!(Level::DEBUG) {
        background_tasks.spawn(log_stages(config.clone(), start_time));
    }
    let running =
        threads.into_iter().map(|(_, start, finished)| (start.send(start_time), finished));
    let mut measurements = Measurements::default();
    for (_, finished) in running.collect::<Vec<_>>() {
        measurements.add(&finished.await??.context("a thread never started")?, 0);
    }
    config.metrics.as_deref().inspect(|metrics| metrics.flush());
    let summary = RunSummary {
        target: config.connector.target().to_string(),
        load: &config.load,
        seed: config.seed,
        connections: config.count_connections(addresses.count_replicas()),
        started_at: wall_time + config.load.warmup,
        is_interrupted: control.is_stopping(),
    };
    Ok(Some(Report::new(summary, measurements)))
}

/// Logs the start of each stage. Runs outside the workers, which do not track stages.
async fn log_stages(config: Arc<RunConfig>, start_time: Instant) {
    let Load { warmup, profile, .. } = &config.load;
    debug!(?warmup, threads = config.threads, seed = config.seed, "load started");
    let mut stage_start = start_time + *warmup;
    for (index, stage) in profile.stages().iter().enumerate() {
        sleep_until(stage_start.into()).await;
        debug!(index, from = stage.from, to = stage.to, seconds = stage.seconds, "stage started");
        // The last stage may be infinite.
        let duration = Duration::try_from_secs_f64(stage.seconds).unwrap_or(Duration::MAX);
        let Some(stage_end) = stage_start.checked_add(duration) else { return };
        stage_start = stage_end;
    }
}
