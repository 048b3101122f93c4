//! The rules for an arriving call, as a state machine that takes the current time as a parameter.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use raincheck_wire::duration::MAX_DURATION;

use super::{
    backlog::BacklogAction,
    builtin,
    callers::CallerTable,
    cost::Resource,
    limits::Limits,
    methods::MethodTable,
    overload::{OverloadTracker, StandingQueueDetector},
    quota::QuotaSet,
    refusal::{PushbackRule, RunRefusal},
    run::{RequestRun, RunDecision},
    timeouts::{TimeoutRule, TimeoutSettings},
    wall_clock::WallClock,
};
use crate::{
    queue::SharedQueue,
    thresholds::DRAIN_ADMISSION_FRACTION,
    types::{AdmissionPermit, ExecutorKind, Flow, LimitClass, Priority, RefusalReason},
};

/// The capacity that is reserved for critical calls.
const MAX_CRITICAL_CALLS: usize = 1024;

/// The number of a run's calls that may be admitted, and the reason for refusing the others.
struct Capacity {
    count: u32,
    reason: Option<RefusalReason>,
}

impl Capacity {
    fn restrict(&mut self, count: usize, reason: RefusalReason) {
        if count < self.count as usize {
            *self = Self { count: count as u32, reason: Some(reason) };
        }
    }
}

pub(super) struct AdmissionPolicy {
    limits: Limits,
    /// While draining: the time after which calls that were sent before the GOAWAY are refused too.
    drain_cutoff: Option<Instant>,
    /// Indexed by [`LimitClass`].
    pub(super) in_flight: [usize; 3],
    /// The same counts for calls to the built-in services, which `in_flight` excludes.
    builtin_in_flight: [usize; 3],
    pub(super) handler_queue: Arc<dyn SharedQueue>,
    pub(super) clock: WallClock,
    pub(super) methods: MethodTable,
    pub(super) callers: CallerTable,
    quotas: QuotaSet,
    overload: OverloadTracker,
    standing_queue: StandingQueueDetector,
    /// What must be done to waiting calls once the lock is released.
    pub(super) backlog_actions: Vec<BacklogAction>,
}

impl AdmissionPolicy {
    pub(super) fn new(handler_queue: Arc<dyn SharedQueue>, clock: WallClock) -> Self {
        let now = clock.start;
        Self {
            limits: Limits::default(),
            drain_cutoff: None,
            in_flight: [0; 3],
            builtin_in_flight: [0; 3],
            handler_queue,
            clock,
            methods: MethodTable::new(Vec::new(), TimeoutSettings::default(), &[], now),
            callers: CallerTable::new(now),
            quotas: QuotaSet::new(now),
            overload: OverloadTracker::default(),
            standing_queue: StandingQueueDetector::default(),
            backlog_actions: Vec::new(),
        }
    }

    pub(super) fn limits(&self) -> &Limits {
        &self.limits
    }

    /// Calls in flight keep their permits, even above the new limits.
    pub(super) fn set_limits(&mut self, limits: Limits) {
        self.quotas.set_quotas(&limits.quotas);
        self.limits = limits;
    }

    /// A call that was sent before the client saw the GOAWAY is still admitted, since many clients
    /// would not retry it. Late in the `grace` period it is refused, because it might be aborted.
    pub(super) fn start_draining(&mut self, grace: Duration, now: Instant) {
        self.drain_cutoff = Some(now + DRAIN_ADMISSION_FRACTION.of(grace.min(MAX_DURATION)));
    }

    pub(super) fn in_flight(&self, class: LimitClass) -> usize {
        self.in_flight[class as usize] + self.builtin_in_flight[class as usize]
    }

    pub(super) fn in_flight_mut(&mut self, permit: &AdmissionPermit) -> &mut usize {
        let counts =
            if permit.is_builtin { &mut self.builtin_in_flight } else { &mut self.in_flight };
        &mut counts[permit.class as usize]
    }

    /// Admits as many of the run's calls as every limit allows, and refuses the rest.
    pub(super) fn admit_run(&mut self, run: &RequestRun<'_>, now: Instant) -> RunDecision {
        let (mut permit, timeouts) = self.prepare_permit(run, now);
        let priority = self.callers.rank_flow(permit.flow.key, now);
        permit.flow.has_high_usage = priority == Priority::Low;
        let method = self.methods.get_mut(permit.method);
        let has_quota = !method.is_critical;
        let free_slots =
            method.count_free_slots(now).filter(|_| permit.class == LimitClass::Regular);
        // A method has a limit because its backend is saturated, so that is what its calls cost.
        let resource = if free_slots.is_some() { Resource::Backend } else { Resource::Thread };
        let cost_micros = self.callers.get_flow(permit.flow.key, resource).cost_micros;
        let charged_flow = Flow { cost_micros, ..permit.flow };
        let free_slots = free_slots.unwrap_or(u32::MAX);

        let mut capacity = Capacity { count: run.call_count, reason: None };
        self.apply_limits(&mut capacity, run, &permit, priority, now);
        if permit.executor == ExecutorKind::Pool && free_slots > 0 {
            let queue = self.compute_queue_capacity(run, &permit, now);
            // Only the calls that get a slot enter the handler queue.
            if let Some(reason) = queue.reason.filter(|_| queue.count < free_slots) {
                capacity.restrict(queue.count as usize, reason);
            }
        }
        if let Some(timeout) = permit.timeout.filter(|_| capacity.count > free_slots) {
            let backlog = self.methods.get_mut(permit.method).backlog.get_or_insert_default();
            let count = backlog.compute_capacity(charged_flow, timeout, now);
            capacity.restrict(count.saturating_add(free_slots as usize), RefusalReason::Backlog);
        }

        let (admitted_count, quota_delay) = match has_quota {
            true => {
                self.quotas.record_calls(run.request.path, run.request.caller, capacity.count, now)
            }
            false => (capacity.count, None),
        };
        let offered_count = if quota_delay.is_some() { admitted_count } else { run.call_count };
        self.callers.record_arrivals(permit.caller, charged_flow, offered_count, admitted_count);
        self.callers.record_activity(permit.caller, permit.flow.key, run.call_count);
        self.overload.record_admissions(admitted_count, now);
        *self.in_flight_mut(&permit) += admitted_count as usize;
        let method = self.methods.get_mut(permit.method);
        *method.call_count_mut(permit.class) += admitted_count;

        let started_count = admitted_count.min(free_slots);
        let first_ticket = (admitted_count > started_count).then(|| {
            let backlog = method.backlog.get_or_insert_default();
            backlog.push_calls(admitted_count - started_count, charged_flow, permit.timeout, now)
        });
        let refused_count = run.call_count - admitted_count;
        let refusal = match (quota_delay, capacity.reason) {
            _ if refused_count == 0 => None,
            (Some(delay), _) => Some(RunRefusal {
                reason: RefusalReason::Quota,
                pushback: PushbackRule::Exact(delay),
                causes_read_backlog: false,
            }),
            (None, reason) => reason.map(|reason| {
                if reason == RefusalReason::Backlog {
                    self.methods.get_mut(permit.method).record_backlog_refusal(permit.timeout, now);
                }
                let causes_read_backlog =
                    reason == RefusalReason::SocketDelay && priority == Priority::Low;
                RunRefusal {
                    causes_read_backlog,
                    ..self.refuse_calls(reason, refused_count, permit.timeout, now)
                }
            }),
        };
        let refusal = refusal.map(|refusal| {
            self.callers.record_refusals(permit.caller, refused_count, refusal.reason, now);
            (self.methods.resolve_label(permit.method, false), refusal)
        });
        RunDecision { permit, timeouts, started_count, admitted_count, first_ticket, refusal }
    }

    /// Returns the permit that the run's first call would get, and the rule for the others' timeouts.
    fn prepare_permit(
        &mut self,
        RequestRun { request, .. }: &RequestRun<'_>,
        now: Instant,
    ) -> (AdmissionPermit, TimeoutRule) {
        let method_id = self.methods.find_or_insert(request.path, now);
        let method = self.methods.get_mut(method_id);
        let (caller, key) = self.callers.resolve_flow(
            request.caller,
            request.address,
            method_id,
            &method.cost,
            now,
        );
        let timeouts = TimeoutRule::new(
            method.timeouts,
            self.limits.get_default_timeout(),
            request.timeout.is_some(),
        );
        let permit = AdmissionPermit {
            method: method_id,
            caller,
            flow: self.callers.get_flow(key, Resource::Thread),
            concurrency: method.count_active_calls() + 1,
            class: method.class,
            executor: match method.executor {
                ExecutorKind::Pool if request.is_short => ExecutorKind::InlineIfShort,
                executor => executor,
            },
            backlog_ticket: None,
            timeout: (method.class != LimitClass::LongLived)
                .then(|| timeouts.apply(request.timeout)),
            server_timeouts: timeouts.server_timeouts,
            is_retry: request.is_retry,
            is_builtin: method.is_builtin,
        };
        (permit, timeouts)
    }

    /// Applies the limits that do not depend on a queue.
    fn apply_limits(
        &mut self,
        capacity: &mut Capacity,
        RequestRun { connection, .. }: &RequestRun<'_>,
        permit: &AdmissionPermit,
        priority: Priority,
        now: Instant,
    ) {
        let class = permit.class;
        if connection.has_too_many_unread_responses {
            capacity.restrict(0, RefusalReason::UnreadReplies);
        }
        let is_past_cutoff = |cutoff| now >= cutoff || class == LimitClass::LongLived;
        if class != LimitClass::Critical && self.drain_cutoff.is_some_and(is_past_cutoff) {
            capacity.restrict(0, RefusalReason::ShuttingDown);
        }
        let free_count = if permit.is_builtin {
            let server_call_count = self.builtin_in_flight.iter().sum();
            builtin::compute_capacity(server_call_count, connection.builtin_call_count)
        } else {
            let max_count = match class {
                LimitClass::Regular => self.max_in_flight_for(permit.flow, now),
                LimitClass::LongLived => self.max_long_lived_for(permit),
                LimitClass::Critical => MAX_CRITICAL_CALLS,
            };
            max_count.saturating_sub(self.in_flight[class as usize])
        };
        let reason = match class {
            LimitClass::LongLived => RefusalReason::LongLived,
            _ => RefusalReason::InFlight,
        };
        capacity.restrict(free_count, reason);
        if let Some(timeout) = permit.timeout.filter(|_| class == LimitClass::Regular)
            && connection.socket_backlog.exceeds_delay_threshold(timeout, priority)
        {
            capacity.restrict(0, RefusalReason::SocketDelay);
        }
    }

    fn compute_queue_capacity(
        &mut self,
        run: &RequestRun<'_>,
        permit: &AdmissionPermit,
        now: Instant,
    ) -> Capacity {
        let mut capacity = Capacity { count: run.call_count, reason: None };
        // A call of higher priority enters a full queue, and evicts one of the longest flow.
        if permit.flow.has_high_usage {
            let free_count = self.limits.queue.saturating_sub(run.queue_len);
            capacity.restrict(free_count, RefusalReason::QueueFull);
        }
        if let Some(timeout) = permit.timeout.filter(|_| run.has_queue && capacity.count > 0) {
            let forecast = self.handler_queue.forecast_wait(permit.flow, now);
            let is_standing = self.standing_queue.is_standing(timeout, now);
            let count = forecast.compute_capacity(timeout, is_standing);
            capacity.restrict(count, RefusalReason::QueueDelay);
        }
        capacity
    }

    /// Held calls cannot be evicted, so low-priority flows leave part of `max_in_flight` free
    /// while other flows are active.
    fn max_in_flight_for(&self, flow: Flow, now: Instant) -> usize {
        let max = self.limits.max_in_flight;
        let leaves_reserve =
            flow.has_high_usage && self.callers.has_other_low_usage_flow(flow.key, now);
        if leaves_reserve { max - max / 16 } else { max }
    }

    pub(super) fn max_long_lived_for(&mut self, permit: &AdmissionPermit) -> usize {
        let reserve =
            if self.methods.get_mut(permit.method).is_critical { MAX_CRITICAL_CALLS } else { 0 };
        self.limits.max_long_lived.saturating_add(reserve)
    }

    /// Records refusals and computes their pushback, either on arrival or after admission.
    pub(super) fn refuse_calls(
        &mut self,
        reason: RefusalReason,
        count: u32,
        timeout: Option<Duration>,
        now: Instant,
    ) -> RunRefusal {
        if reason.is_overload() {
            self.overload.record_refusals(count, now);
        }
        if reason.is_queueing() {
            self.standing_queue.record_refusal(timeout, now);
        }
        let pushback = self.overload.compute_pushback(now);
        RunRefusal { reason, pushback, causes_read_backlog: false }
    }
}
