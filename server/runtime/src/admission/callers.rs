//! The table of callers and their flows: what a call of each flow costs, and who uses the most.
//!
//! Hadoop's FairCallQueue compares a caller's usage with fixed fractions of the total, which rates
//! each of a hundred equal high-usage callers as light. Here it is compared with the usage of a
//! typical call's caller.

use std::{
    hash::BuildHasher,
    time::{Duration, Instant},
};

use foldhash::HashMap;
use slab::Slab;

use super::{
    activity::{CallerActivity, TopCaller},
    cost::{CallCost, Resource},
};
use crate::types::{Caller, CallerId, Flow, FlowKey, MethodId, Priority, RefusalReason};

const MAX_CALLERS: usize = 8192;
/// Beyond this, the new flows of a caller share one entry.
const MAX_FLOWS: usize = 16_384;

const HALF_LIFE: Duration = Duration::from_secs(1);
const DECAY_INTERVAL: Duration = Duration::from_millis(250);
const IDLE_TIMEOUT: Duration = Duration::from_secs(5);

/// In each `PROBATION`, this many new callers get their own share immediately. The others count as
/// `SHARED_CALLER` for that long, so that a client cannot multiply its share by changing its name.
const MAX_NEW_CALLERS: u32 = 16;
const PROBATION: Duration = Duration::from_secs(1);

/// Represents every caller that is on probation or does not fit in the table.
const SHARED_CALLER: CallerId = CallerId(0);

/// The part of an entry that callers and flows have in common.
struct Usage {
    /// The decayed cost of the calls that were offered, whether or not they were admitted.
    micros: f64,
    in_flight: u32,
    last_call_at: Instant,
}

struct CallerEntry {
    name: Option<Caller>,
    usage: Usage,
    flow_moments: UsageMoments,
    probation_ends_at: Option<Instant>,
    activity: CallerActivity,
}

struct FlowEntry {
    usage: Usage,
    cost: CallCost,
}

/// Sums over a set of usages. `sum_of_squares / sum` is the usage of a typical call's owner.
#[derive(Default)]
struct UsageMoments {
    sum: f64,
    sum_of_squares: f64,
}

pub(crate) struct CallerTable {
    caller_ids: HashMap<Caller, CallerId>,
    callers: Slab<CallerEntry>,
    /// The key is the caller's id, the hash of the address and the method's id.
    flow_indices: HashMap<(u32, u32, u32), u32>,
    flows: Slab<FlowEntry>,
    moments: UsageMoments,
    next_decay_at: Instant,
    new_caller_count: u32,
    new_caller_count_expires_at: Instant,
    last_low_usage_call: Option<(FlowKey, Instant)>,
    /// The seconds since the table was created, and when that number next changes.
    second: u64,
    second_ends_at: Instant,
}

impl CallerTable {
    pub(super) fn new(now: Instant) -> Self {
        let mut callers = Slab::new();
        callers.insert(CallerEntry::new(None, None, now));
        Self {
            caller_ids: HashMap::default(),
            callers,
            flow_indices: HashMap::default(),
            flows: Slab::new(),
            moments: UsageMoments::default(),
            next_decay_at: now + DECAY_INTERVAL,
            new_caller_count: 0,
            new_caller_count_expires_at: now,
            last_low_usage_call: None,
            second: 0,
            second_ends_at: now + Duration::from_secs(1),
        }
    }

    /// Finds or inserts a caller and its flow. A new flow starts with `method_cost`.
    pub(super) fn resolve_flow(
        &mut self,
        caller: &Caller,
        address: &Caller,
        method: MethodId,
        method_cost: &CallCost,
        now: Instant,
    ) -> (CallerId, FlowKey) {
        self.decay(now);
        self.update_second(now);
        let id = self.find_or_insert_caller(caller, now);
        let entry = &mut self.callers[id.0 as usize];
        entry.usage.last_call_at = entry.usage.last_call_at.max(now);
        entry.probation_ends_at.take_if(|ends_at| now >= *ends_at);
        let mut lookup_key = match id == SHARED_CALLER || entry.probation_ends_at.is_some() {
            true => (SHARED_CALLER.0, 0, method.0),
            false => (id.0, self.caller_ids.hasher().hash_one(address) as u32, method.0),
        };
        let index = self.flow_indices.get(&lookup_key).copied().unwrap_or_else(|| {
            if self.flows.len() >= MAX_FLOWS {
                lookup_key = (lookup_key.0, 0, u32::MAX);
            }
            *self.flow_indices.entry(lookup_key).or_insert_with(|| {
                let flow = FlowEntry { usage: Usage::new(now), cost: method_cost.to_estimate() };
                self.flows.insert(flow) as u32
            })
        });
        self.flows[index as usize].usage.last_call_at = now;
        (id, FlowKey { caller: lookup_key.0, address: lookup_key.1, index })
    }

    /// Returns the flow of `key`, with the cost of its calls in `resource`.
    pub(super) fn get_flow(&self, key: FlowKey, resource: Resource) -> Flow {
        Flow {
            key,
            cost_micros: self.flows[key.index as usize].cost.get_micros(resource),
            has_high_usage: false,
        }
    }

    pub(super) fn get_cost_mut(&mut self, key: FlowKey) -> &mut CallCost {
        &mut self.flows[key.index as usize].cost
    }

    /// A flow has the priority of its caller, or its own among that caller's flows if that is
    /// higher.
    pub(super) fn rank_flow(&mut self, key: FlowKey, now: Instant) -> Priority {
        let caller = &self.callers[key.caller as usize];
        let flow_priority = caller.flow_moments.rank(&self.flows[key.index as usize].usage);
        let priority = self.moments.rank(&caller.usage).max(flow_priority);
        if priority != Priority::Low {
            self.last_low_usage_call = Some((key, now));
        }
        priority
    }

    pub(crate) fn name(&self, id: CallerId) -> Caller {
        let name = self.callers.get(id.0 as usize).and_then(|caller| caller.name.clone());
        name.unwrap_or_else(|| Caller::new("(others)"))
    }

    /// Returns the first `count` callers by [`TopCaller::compare_impact`], and the number of all.
    pub(super) fn list_top_callers(
        &mut self,
        count: usize,
        count_delayed_calls: impl Fn(CallerId) -> u32,
        now: Instant,
    ) -> (Vec<TopCaller>, usize) {
        self.decay(now);
        self.update_second(now);
        let demands = self.callers.iter().map(|(_, entry)| entry.activity.demand_micros);
        let total_demand = demands.sum::<f64>().max(f64::MIN_POSITIVE);
        let describe_caller = |(index, entry): (usize, &CallerEntry)| TopCaller {
            name: self.name(CallerId(index as u32)),
            priority: self.moments.rank(&entry.usage),
            share: entry.activity.demand_micros / total_demand,
            in_flight: entry.usage.in_flight,
            delayed: count_delayed_calls(CallerId(index as u32)),
            rates: entry.activity.compute_rates(self.second),
        };
        // The shared entry has activity only from callers that did not fit in the table.
        let is_listed = |(_, entry): &(usize, &CallerEntry)| {
            entry.name.is_some() || entry.activity.demand_micros > 0.0 && !entry.usage.is_idle(now)
        };
        let mut callers: Vec<_> =
            self.callers.iter().filter(is_listed).map(describe_caller).collect();
        let caller_count = callers.len();
        if caller_count > count {
            callers.select_nth_unstable_by(count, TopCaller::compare_impact);
            callers.truncate(count);
        }
        callers.sort_by(TopCaller::compare_impact);
        (callers, caller_count)
    }

    /// Records for the status page that `id` offered `count` calls of the flow `key`.
    pub(super) fn record_activity(&mut self, id: CallerId, key: FlowKey, count: u32) {
        let cost_micros = self.get_flow(key, Resource::Backend).cost_micros;
        let demand_micros = f64::from(cost_micros) * f64::from(count);
        self.callers[id.0 as usize].activity.record_calls(self.second, count, demand_micros);
    }

    /// Records for the status page that `count` calls of `id` were refused.
    pub(super) fn record_refusals(
        &mut self,
        id: CallerId,
        count: u32,
        reason: RefusalReason,
        now: Instant,
    ) {
        self.update_second(now);
        self.callers[id.0 as usize].activity.record_refusals(self.second, count, reason);
    }

    fn update_second(&mut self, now: Instant) {
        if now >= self.second_ends_at {
            let elapsed_seconds = (now - self.second_ends_at).as_secs() + 1;
            self.second += elapsed_seconds;
            self.second_ends_at += Duration::from_secs(elapsed_seconds);
        }
    }

    /// Whether any flow above low priority has had a call recently.
    pub(crate) fn has_low_usage_callers(&self, now: Instant) -> bool {
        self.last_low_usage_call.is_some_and(|(_, called_at)| now < called_at + HALF_LIFE)
    }

    /// Whether the most recent such flow is not `key`, which has low priority.
    pub(super) fn has_other_low_usage_flow(&self, key: FlowKey, now: Instant) -> bool {
        self.last_low_usage_call.is_some_and(|(active_key, _)| active_key != key)
            && self.has_low_usage_callers(now)
    }

    /// Charges `flow` for refused calls too, since it would otherwise gain priority by being
    /// refused.
    pub(super) fn record_arrivals(
        &mut self,
        id: CallerId,
        flow: Flow,
        offered_count: u32,
        admitted_count: u32,
    ) {
        let micros = f64::from(flow.cost_micros) * f64::from(offered_count);
        let caller = &mut self.callers[flow.key.caller as usize];
        let flow_usage = &mut self.flows[flow.key.index as usize].usage;
        self.moments.charge(&mut caller.usage, micros);
        caller.flow_moments.charge(flow_usage, micros);
        flow_usage.in_flight += admitted_count;
        self.callers[id.0 as usize].usage.in_flight += admitted_count;
    }

    /// Returns the number of the flow's calls that are still in flight.
    pub(super) fn record_completions(&mut self, id: CallerId, key: FlowKey, count: u32) -> u32 {
        self.callers[id.0 as usize].usage.in_flight -= count;
        let flow_usage = &mut self.flows[key.index as usize].usage;
        flow_usage.in_flight -= count;
        flow_usage.in_flight
    }

    /// Decays every usage and evicts idle entries, at most once in each `DECAY_INTERVAL`.
    fn decay(&mut self, now: Instant) {
        if now < self.next_decay_at {
            return;
        }
        let elapsed = now - self.next_decay_at + DECAY_INTERVAL;
        self.next_decay_at = now + DECAY_INTERVAL;
        let factor = 0.5_f64.powf(elapsed.div_duration_f64(HALF_LIFE));
        self.moments = UsageMoments::default();
        for (_, caller) in &mut self.callers {
            caller.flow_moments = UsageMoments::default();
            caller.activity.demand_micros *= factor;
            self.moments.add_decayed(&mut caller.usage, factor);
        }
        // A caller is idle only if all of its flows are, so no flow outlives its caller.
        self.flow_indices.retain(|(caller, ..), index| {
            let usage = &mut self.flows[*index as usize].usage;
            if usage.is_idle(now) {
                self.flows.remove(*index as usize);
                return false;
            }
            self.callers[*caller as usize].flow_moments.add_decayed(usage, factor);
            true
        });
        self.caller_ids.retain(|_, CallerId(index)| {
            let is_retained = !self.callers[*index as usize].usage.is_idle(now);
            if !is_retained {
                self.callers.remove(*index as usize);
            }
            is_retained
        });
    }

    fn find_or_insert_caller(&mut self, caller: &Caller, now: Instant) -> CallerId {
        if let Some(id) = self.caller_ids.get(caller) {
            return *id;
        }
        if self.caller_ids.len() >= MAX_CALLERS {
            return SHARED_CALLER;
        }
        if now >= self.new_caller_count_expires_at {
            self.new_caller_count_expires_at = now + PROBATION;
            self.new_caller_count = 0;
        }
        self.new_caller_count += 1;
        let probation_ends_at = (self.new_caller_count > MAX_NEW_CALLERS).then(|| now + PROBATION);
        let entry = CallerEntry::new(Some(caller.clone()), probation_ends_at, now);
        let id = CallerId(self.callers.insert(entry) as u32);
        self.caller_ids.insert(caller.clone(), id);
        id
    }
}

impl CallerEntry {
    fn new(name: Option<Caller>, probation_ends_at: Option<Instant>, now: Instant) -> Self {
        let flow_moments = UsageMoments::default();
        let activity = CallerActivity::default();
        Self { name, usage: Usage::new(now), flow_moments, probation_ends_at, activity }
    }
}

impl Usage {
    fn new(now: Instant) -> Self {
        Self { micros: 0.0, in_flight: 0, last_call_at: now }
    }

    fn is_idle(&self, now: Instant) -> bool {
        self.in_flight == 0 && now > self.last_call_at + IDLE_TIMEOUT
    }
}

impl UsageMoments {
    fn rank(&self, usage: &Usage) -> Priority {
        match usage.micros * self.sum {
            weight if weight * 8.0 < self.sum_of_squares => Priority::High,
            weight if weight * 2.0 < self.sum_of_squares => Priority::Medium,
            _ => Priority::Low,
        }
    }

    fn charge(&mut self, usage: &mut Usage, micros: f64) {
        self.sum += micros;
        self.sum_of_squares += micros * (2.0 * usage.micros + micros);
        usage.micros += micros;
    }

    fn add_decayed(&mut self, usage: &mut Usage, factor: f64) {
        let micros = std::mem::take(&mut usage.micros) * factor;
        self.charge(usage, micros);
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::admission::cost::MeanUsage;

    const MILLISECOND: Duration = Duration::from_millis(1);

    fn record_call(table: &mut CallerTable, name: &str, address: &str, now: Instant) -> Priority {
        let (caller, address) = (Caller::new(name), Caller::new(address));
        let (id, key) =
            table.resolve_flow(&caller, &address, MethodId(0), &CallCost::default(), now);
        let priority = table.rank_flow(key, now);
        table.record_arrivals(id, table.get_flow(key, Resource::Thread), 1, 1);
        table.record_completions(id, key, 1);
        priority
    }

    #[test]
    fn low_usage_caller_outranks_many_equal_high_usage_callers() {
        let mut now = Instant::now();
        let mut table = CallerTable::new(now);
        for iteration in 0..1000 {
            now += 10 * MILLISECOND;
            let high_usage_priorities: Vec<_> = (0..100)
                .map(|index| record_call(&mut table, &index.to_string(), "", now))
                .collect();
            if iteration % 50 == 0 && iteration > 700 {
                assert_eq!(record_call(&mut table, "light", "", now), Priority::High);
                assert_eq!(high_usage_priorities, [Priority::Low; 100]);
            }
        }
    }

    #[test]
    fn top_callers_are_ordered_by_refusals_then_delays_then_demand() {
        let now = Instant::now();
        let mut table = CallerTable::new(now);
        // Each caller's call count, and its calls' time on a thread and in total.
        let callers = [
            ("blocking", 10, 20_000.0, 20_000.0),
            ("backend", 400, 50.0, 5000.0),
            ("delayed", 1, 1.0, 1.0),
            ("quota", 5, 1.0, 1.0),
            ("refused", 1, 1.0, 1.0),
            ("unlisted", 1, 1.0, 1.0),
        ];
        let ids = callers.map(|(name, call_count, thread_micros, latency_micros)| {
            let mut cost = CallCost::default();
            cost.record_usage(&MeanUsage { call_count, thread_micros, latency_micros });
            let caller = Caller::new(name);
            let (id, key) = table.resolve_flow(&caller, &caller, MethodId(0), &cost, now);
            table.record_activity(id, key, call_count);
            id
        });
        table.record_refusals(ids[3], 5, RefusalReason::Quota, now);
        table.record_refusals(ids[4], 1, RefusalReason::Backlog, now);
        let (top_callers, caller_count) =
            table.list_top_callers(5, |id| u32::from(id == ids[2]), now + HALF_LIFE);
        let names: Vec<_> = top_callers.iter().map(|caller| caller.name.name()).collect();
        assert_eq!(names, ["refused", "delayed", "quota", "backend", "blocking"]);
        assert_eq!(caller_count, 6);
    }

    #[test]
    fn tables_are_bounded_and_idle_entries_are_evicted() {
        let now = Instant::now();
        let mut table = CallerTable::new(now);
        for iteration in 0..2 * MAX_FLOWS {
            record_call(&mut table, "a", &iteration.to_string(), now);
            record_call(&mut table, &iteration.to_string(), "", now);
        }
        assert_eq!((table.caller_ids.len(), table.flows.len()), (MAX_CALLERS, MAX_FLOWS + 1));
        table.decay(now + 2 * IDLE_TIMEOUT);
        assert_eq!((table.callers.len(), table.flows.len()), (1, 0));
    }
}
