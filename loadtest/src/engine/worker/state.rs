//! The state of one worker thread.

use std::{cmp::Reverse, collections::BinaryHeap, time::Instant};

use raincheck_http2::FieldBuffer;
use slab::Slab;

use super::dispatcher::Dispatcher;
use crate::{
    engine::{
        call::Call, config::RunConfig, connection_pool::ConnectionPool, control::RunControl,
        deadlines::Deadlines, recorder::Recorder, scheduler::CallScheduler, timer::Timer,
    },
    load::{Nanos, to_nanos},
};

pub(super) struct Worker<'a> {
    pub(super) config: &'a RunConfig,
    pub(super) pool: ConnectionPool,
    pub(super) scheduler: CallScheduler<'a>,
    pub(super) dispatcher: Dispatcher<'a>,
    pub(super) recorder: Recorder<'a>,
    pub(super) calls: Slab<Call>,
    pub(super) deadlines: Deadlines,
    pub(super) timeout: Nanos,
    /// When the calls in flight are cancelled, once the run is interrupted.
    pub(super) cancel_at: Option<Nanos>,
    pub(super) fields: FieldBuffer,
    /// Calls to advance at a given time. A spurious entry is harmless.
    pub(super) call_timers: BinaryHeap<Reverse<(Nanos, usize)>>,
    pub(super) control: &'a RunControl,
    pub(super) timer: Timer,
    start: Instant,
    pub(super) next_progress_at: Nanos,
}

impl<'a> Worker<'a> {
    pub(super) fn new(
        config: &'a RunConfig,
        control: &'a RunControl,
        scheduler: CallScheduler<'a>,
        dispatcher: Dispatcher<'a>,
        pool: ConnectionPool,
        timer: Timer,
        start: Instant,
    ) -> Self {
        Self {
            config,
            pool,
            scheduler,
            dispatcher,
            recorder: Recorder::new(config),
            calls: Slab::new(),
            deadlines: Deadlines::new(),
            timeout: config.timeout.map_or(Nanos::MAX, to_nanos),
            cancel_at: None,
            fields: FieldBuffer::default(),
            call_timers: BinaryHeap::new(),
            control,
            timer,
            start,
            next_progress_at: 0,
        }
    }

    pub(super) fn now(&self) -> Nanos {
        to_nanos(self.start.elapsed())
    }
}
