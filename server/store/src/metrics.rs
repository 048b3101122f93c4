//! The metrics and the span of a group commit. Neither contains a key or a value.

use std::time::Duration;

use raincheck::{Control, Histogram, Metric};
use tracing::{Span, field::Empty};

use crate::write_request::WriteTransaction;

const BATCH_SIZE: Metric = Metric {
    name: "raincheck.store.commit.batch_size",
    unit: "{write}",
    help: "Writes that share one commit",
    bounds: &[1., 2., 4., 8., 16., 32., 64., 128., 256., 512., 1024., 4096., 16384.],
};

const SYNC_DURATION: Metric = Metric {
    name: "raincheck.store.commit.sync.duration",
    unit: "s",
    help: "Time to write a decided batch and make it durable",
    bounds: Metric::SECONDS,
};

pub(crate) struct CommitMetrics {
    batch_size: Histogram,
    sync_duration: Histogram,
}

impl CommitMetrics {
    pub(crate) fn new(server: &Control) -> Self {
        Self {
            batch_size: server.histogram(BATCH_SIZE),
            sync_duration: server.histogram(SYNC_DURATION),
        }
    }

    pub(crate) fn record(&self, batch: &[WriteTransaction], sync_duration: Duration) {
        if !batch.is_empty() {
            self.batch_size.record(count_writes(batch) as f64);
        }
        self.sync_duration.record(sync_duration.as_secs_f64());
    }
}

pub(crate) fn create_commit_span(batch: &[WriteTransaction]) -> Span {
    tracing::info_span!(
        parent: None,
        "group commit",
        raincheck.store.commit.calls = batch.len() as i64,
        raincheck.store.commit.batch_size = count_writes(batch) as i64,
        otel.status_code = Empty,
    )
}

fn count_writes(batch: &[WriteTransaction]) -> usize {
    batch.iter().map(|transaction| transaction.writes.len()).sum()
}
