//! [`AdmissionController`]: the admission policy behind its lock.

use std::{
    mem, slice,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::{Duration, Instant},
};

use parking_lot::{Mutex, MutexGuard};
use tokio::runtime::Handle;

use super::{
    activity::TopCaller,
    backlog::BacklogAction,
    limit_change::LimitChange,
    limits::Limits,
    methods::MethodTable,
    policy::AdmissionPolicy,
    refusal::Refusal,
    request::{AdmissionDecision, AdmissionRequest, AdmittedBatch, ConnectionLoad},
    run::{CompletedRun, RequestRun},
    wall_clock::WallClock,
};
use crate::{
    clock,
    queue::{QueueSnapshot, SharedQueue},
    types::{
        AdmissionPermit, CallCompletion, Caller, CallerId, LimitClass, MethodId, RefusalReason,
        WaitingCall,
    },
};

const BACKLOG_TICK_INTERVAL: Duration = Duration::from_millis(10);

/// Admits calls and releases their permits, for all connections of a server.
///
/// All I/O threads share the lock, so the work under it is done once for a run of calls. Lock
/// order: this lock first, then the handler pool's.
pub(crate) struct AdmissionController {
    policy: Mutex<AdmissionPolicy>,
    /// Whether a task is calling `tick_backlogs`. It is written under the lock.
    has_backlog_timer: AtomicBool,
}

/// The admission state that the status page shows.
pub(crate) struct AdmissionSnapshot {
    pub(crate) top_callers: Vec<TopCaller>,
    /// The number of recent callers, including those that `top_callers` omits.
    pub(crate) caller_count: usize,
    /// The engaged adaptive concurrency limits, by method name.
    pub(crate) method_limits: Vec<(Arc<str>, f64)>,
    pub(crate) limits: Limits,
}

impl AdmissionController {
    pub(crate) fn new(handler_queue: Arc<dyn SharedQueue>, clock: WallClock) -> Self {
        Self {
            policy: Mutex::new(AdmissionPolicy::new(handler_queue, clock)),
            has_backlog_timer: AtomicBool::new(false),
        }
    }

    /// Decides on `requests`, which arrived on `connection`, and updates its `builtin_call_count`.
    ///
    /// A call whose permit has a `backlog_ticket` must then be passed to
    /// [`add_to_backlog`](Self::add_to_backlog). Any other admitted call may be run or queued.
    pub(crate) fn admit_batch<'a>(
        &self,
        requests: impl Iterator<Item = AdmissionRequest<'a>>,
        connection: &mut ConnectionLoad,
        queue: &QueueSnapshot,
        now: Instant,
    ) -> AdmittedBatch {
        let requests: Vec<_> = requests.collect();
        let mut batch = AdmittedBatch::default();
        batch.decisions.reserve_exact(requests.len());
        let mut queue_len = queue.len;
        let mut remaining = &requests[..];
        while let [request, later @ ..] = remaining {
            let similar = later.iter().take_while(|other| request.is_in_same_run(other));
            let calls;
            (calls, remaining) = remaining.split_at(1 + similar.count());
            let mut policy = self.policy.lock();
            if request.is_invalid {
                let label = policy.methods.find_label(request.path);
                drop(policy);
                batch.decisions.extend(calls.iter().map(|_| AdmissionDecision::Invalid(label)));
                continue;
            }
            let call_count = calls.len() as u32;
            let has_queue = queue.len > 0;
            let run = RequestRun { request, call_count, connection, queue_len, has_queue };
            let decision = policy.admit_run(&run, now);
            batch.queue_limit = policy.limits().queue;
            batch.in_flight = policy.in_flight(LimitClass::Regular);
            batch.has_low_usage_callers = policy.callers.has_low_usage_callers(now);
            drop(policy);
            queue_len += decision.count_queued_calls();
            connection.builtin_call_count += decision.count_builtin_calls();
            decision.expand(calls, &mut batch.decisions);
        }
        batch
    }

    /// Takes over a call whose permit has a `backlog_ticket`, and later starts or refuses it.
    /// `runtime` runs a timer while any method has a backlog.
    pub(crate) fn add_to_backlog(
        self: &Arc<Self>,
        permit: &AdmissionPermit,
        call: Arc<dyn WaitingCall>,
        runtime: &Handle,
    ) {
        if self.attach_waiting_call(permit, call) {
            let controller = self.clone();
            runtime.spawn(async move {
                while controller.tick_backlogs(clock::now()) {
                    tokio::time::sleep(BACKLOG_TICK_INTERVAL).await;
                }
            });
        }
    }

    /// Returns whether the backlog timer must be started.
    pub(super) fn attach_waiting_call(
        &self,
        permit: &AdmissionPermit,
        call: Arc<dyn WaitingCall>,
    ) -> bool {
        let mut policy = self.policy.lock();
        policy.attach_waiting_call(permit, call);
        let had_timer = self.has_backlog_timer.swap(true, Relaxed);
        unlock_and_run_actions(policy);
        !had_timer
    }

    /// Returns whether any call is still waiting.
    pub(super) fn tick_backlogs(&self, now: Instant) -> bool {
        let mut policy = self.policy.lock();
        let has_waiting_calls = policy.tick_backlogs(now);
        self.has_backlog_timer.store(has_waiting_calls, Relaxed);
        unlock_and_run_actions(policy);
        has_waiting_calls
    }

    /// Releases the permits of `completions`, which may start calls that wait in a backlog.
    pub(crate) fn release_permits(&self, mut completions: &[CallCompletion], now: Instant) {
        // Most batches are one run, so the first is summed before locking.
        let mut next_run = CompletedRun::split_first(&mut completions);
        let mut policy = self.policy.lock();
        // Nearly always empty, in which case it does not allocate.
        let mut limit_changes = Vec::new();
        while let Some(run) = next_run {
            limit_changes.extend(policy.release_run(&run, now));
            next_run = CompletedRun::split_first(&mut completions);
        }
        unlock_and_run_actions(policy);
        limit_changes.iter().for_each(LimitChange::log);
    }

    /// Releases the permit of an orphaned call, whose outcome is already recorded.
    pub(crate) fn release_permit(&self, completion: &CallCompletion, now: Instant) {
        self.release_permits(slice::from_ref(completion), now);
    }

    /// Records and builds the refusal of a call that was already admitted. It counts as a refusal of
    /// the caller unless `handler_ran`.
    pub(crate) fn refuse(
        &self,
        reason: RefusalReason,
        permit: &AdmissionPermit,
        handler_ran: bool,
        now: Instant,
    ) -> Refusal {
        let mut policy = self.policy.lock();
        policy.callers.record_refusals(permit.caller, u32::from(!handler_ran), reason, now);
        let refusal = policy.refuse_calls(reason, 1, None, now);
        drop(policy);
        refusal.to_refusal(permit.is_retry)
    }

    /// Moves a call that turned out to be a stream under `max_long_lived`.
    pub(crate) fn reclassify_as_long_lived(
        &self,
        permit: &mut AdmissionPermit,
    ) -> Result<(), RefusalReason> {
        let mut policy = self.policy.lock();
        let result = policy.reclassify_as_long_lived(permit);
        unlock_and_run_actions(policy);
        result
    }

    /// Must be called before the first call is admitted.
    pub(crate) fn configure(&self, methods: MethodTable) {
        self.policy.lock().methods = methods;
    }

    pub(crate) fn set_limits(&self, limits: Limits) {
        self.policy.lock().set_limits(limits);
    }

    pub(crate) fn start_draining(&self, grace: Duration, now: Instant) {
        self.policy.lock().start_draining(grace, now);
    }

    pub(crate) fn limits(&self) -> Limits {
        self.policy.lock().limits().clone()
    }

    pub(crate) fn max_connections(&self) -> usize {
        self.policy.lock().limits().max_connections
    }

    /// Returns the number of calls in flight in each of `classes`.
    pub(crate) fn count_in_flight<const N: usize>(&self, classes: [LimitClass; N]) -> [usize; N] {
        let policy = self.policy.lock();
        classes.map(|class| policy.in_flight(class))
    }

    /// Returns the engaged adaptive concurrency limits, by method name.
    pub(crate) fn list_method_limits(&self, now: Instant) -> Vec<(Arc<str>, f64)> {
        self.policy.lock().methods.list_limits(now)
    }

    /// Returns the number of calls that wait in the backlog of any method.
    pub(crate) fn count_backlogged_calls(&self) -> usize {
        let mut policy = self.policy.lock();
        let backlogs = policy.methods.iter_mut().filter_map(|method| method.backlog.as_ref());
        backlogs.map(|backlog| backlog.inactive_count() as usize).sum()
    }

    /// Returns the name of `method`, and whether any of its calls wait in its backlog.
    pub(crate) fn describe_method(&self, method: MethodId) -> (Arc<str>, bool) {
        let policy = self.policy.lock();
        (policy.methods.name(method), policy.methods.has_backlog(method))
    }

    pub(crate) fn snapshot(
        &self,
        max_callers: usize,
        count_delayed_calls: impl Fn(CallerId) -> u32,
        now: Instant,
    ) -> AdmissionSnapshot {
        let mut policy = self.policy.lock();
        let (top_callers, caller_count) =
            policy.callers.list_top_callers(max_callers, count_delayed_calls, now);
        AdmissionSnapshot {
            top_callers,
            caller_count,
            method_limits: policy.methods.list_limits(now),
            limits: policy.limits().clone(),
        }
    }

    pub(crate) fn resolve_method_name(&self, method: MethodId) -> Arc<str> {
        self.policy.lock().methods.name(method)
    }

    /// Returns the names of a call in flight, even if its method is unverified.
    pub(crate) fn resolve_names(&self, method: MethodId, caller: CallerId) -> (Arc<str>, Caller) {
        let policy = self.policy.lock();
        (policy.methods.name(method), policy.callers.name(caller))
    }

    /// Returns the id and name under which metrics count a call. See [`MethodTable::resolve_label`].
    pub(crate) fn resolve_label(
        &self,
        method: MethodId,
        is_verified: bool,
    ) -> (MethodId, Arc<str>) {
        let mut policy = self.policy.lock();
        let label = policy.methods.resolve_label(method, is_verified);
        (label, policy.methods.name(label))
    }

    /// Returns the method name as the metrics label it, and the caller. See
    /// [`MethodTable::resolve_label`].
    pub(crate) fn resolve_labels(
        &self,
        method: MethodId,
        is_verified: bool,
        caller: CallerId,
    ) -> (Arc<str>, Caller) {
        let mut policy = self.policy.lock();
        let label = policy.methods.resolve_label(method, is_verified);
        (policy.methods.name(label), policy.callers.name(caller))
    }
}

/// Starting, refusing or dropping a call takes other locks, so it is done after unlocking.
fn unlock_and_run_actions(mut policy: MutexGuard<'_, AdmissionPolicy>) {
    if !policy.backlog_actions.is_empty() {
        let actions = mem::take(&mut policy.backlog_actions);
        drop(policy);
        actions.into_iter().for_each(BacklogAction::run);
    }
}
