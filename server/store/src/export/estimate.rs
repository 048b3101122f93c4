//! Counts an export's keys concurrently with the export, so that the client can show progress.

use std::{sync::Arc, time::Duration};

use futures_util::{FutureExt, future::BoxFuture};
use tokio::time::timeout;

use crate::engine_api::Engine;

/// How long the first message waits for the count. If counting takes longer, a later message
/// carries it.
const INITIAL_COUNT_TIMEOUT: Duration = Duration::from_millis(500);

pub(super) enum Estimate {
    Counting(BoxFuture<'static, u64>),
    /// 0 if no estimate is available.
    Known(u64),
}

impl Estimate {
    pub(super) async fn start(engine: Arc<dyn Engine>, prefix: String) -> Self {
        // The estimate is optional, so a failed count does not fail the export.
        let mut count = async move { engine.count(&prefix).await.unwrap_or(0) }.boxed();
        match timeout(INITIAL_COUNT_TIMEOUT, &mut count).await {
            Ok(entries) => Self::Known(entries),
            Err(_) => Self::Counting(count),
        }
    }

    pub(super) fn current_estimate(&mut self) -> u64 {
        if let Self::Counting(count) = self
            && let Some(entries) = count.now_or_never()
        {
            *self = Self::Known(entries);
        }
        if let Self::Known(entries) = *self { entries } else { 0 }
    }
}
