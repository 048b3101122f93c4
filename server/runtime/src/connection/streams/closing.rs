//! Closes streams, and records their outcomes and releases their permits in batches.

use std::panic::{AssertUnwindSafe, catch_unwind};

use tonic::Code;

use super::table::Streams;
use crate::{
    clock,
    config::CallEnd,
    telemetry::CallOutcome,
    types::{Caller, ExecutorKind, RefusalReason},
};

impl Streams {
    pub(super) fn close_stream(&mut self, key: usize, code: Code) {
        // A hold that outlasts its call must be listed, so that a leak can be found.
        let stream = &self.table[key];
        if stream.registry_key.is_none() && code != Code::Ok {
            self.track_stream(key);
        }
        let mut stream = self.table.remove(key);
        self.stalled_count -= usize::from(stream.writer.is_stalled());
        self.builtin_call_count -= usize::from(stream.permit.is_builtin);
        let names = stream.names.take();
        let (outcome, completion) = stream.close(code, &self.context);
        if let Some((path, caller)) = names.as_deref() {
            self.report_call_end(&outcome, path, caller);
        }
        self.outcomes.push(outcome);
        self.completions.extend(completion);
    }

    pub(super) fn report_call_end(&self, outcome: &CallOutcome, path: &str, caller: &Caller) {
        let Some(hook) = &self.context.server.hooks.on_call_end else { return };
        let [queued, running, held, waiting] =
            outcome.phases.map(|phases| phases.0).unwrap_or_default();
        let end = CallEnd {
            method: path.strip_prefix('/').unwrap_or(path),
            caller,
            remote_addr: self.peer.address,
            code: outcome.code,
            refusal: outcome.refusal.map(RefusalReason::name),
            queued,
            running,
            held,
            waiting,
        };
        // The panic hook has reported it, and the connection's other calls must not fail.
        let _ = catch_unwind(AssertUnwindSafe(|| hook(&end)));
    }

    pub(super) fn release_permits(&mut self) {
        if self.outcomes.is_empty() {
            return;
        }
        let server = &self.context.server;
        let now = self.context.now;
        // First, since the id of an unverified method may be reused once its permits are released.
        self.context.metrics.record_outcomes(&self.outcomes, now, |outcome| {
            server.admission.resolve_label(outcome.method, outcome.verifies_method())
        });
        self.outcomes.clear();
        if self.completions.is_empty() {
            return;
        }
        server.admission.release_permits(&self.completions, now);

        let mut registry = self.events.info.calls.lock();
        let mut abandoned_count = 0;
        for completion in self.completions.drain(..) {
            completion.registry_key.map(|key| registry.remove(key));
            let was_queued = completion.permit.executor == ExecutorKind::Pool;
            abandoned_count += usize::from(was_queued && completion.usage.started.is_none());
        }
        drop(registry);
        if abandoned_count > 0 {
            server.handler_pool.record_abandoned(abandoned_count);
        }
    }
}

impl Drop for Streams {
    fn drop(&mut self) {
        self.context.now = clock::now();
        let keys: Vec<_> = self.table.iter().map(|(key, _)| key).collect();
        keys.into_iter().for_each(|key| self.close_stream(key, Code::Cancelled));
        self.release_permits();
        // Polling a cancelled call drops its handler.
        for (_, call) in self.woken_calls.drain(..) {
            self.context.server.handler_pool.schedule_call(call);
        }
    }
}
