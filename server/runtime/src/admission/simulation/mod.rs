//! Runs the real admission controller and queue against simulated handlers and a simulated backend,
//! in simulated time.

mod backend_scenarios;
mod batch_tests;
mod fairness_scenarios;
mod load;
mod queue_scenarios;

use std::{
    collections::{BTreeMap, VecDeque},
    mem,
    sync::{Arc, mpsc},
    time::{Duration, Instant},
};

use parking_lot::Mutex;
use tonic::Code;

pub(crate) use self::batch_tests::new_test_permit;
use self::load::Load;
use super::{
    AdmissionController, AdmissionDecision, AdmissionRequest, ConnectionLoad, Limits, WallClock,
};
use crate::{
    memory::MemoryReservation,
    queue::{CallQueue, Forecast, QueueEntry, SharedQueue},
    types::{
        AdmissionPermit, CallCompletion, Caller, Flow, HandlerUsage, LimitClass, RefusalReason,
        WaitingCall,
    },
};

const TICK_INTERVAL: Duration = Duration::from_millis(10);

/// The index of a call's record.
type CallIndex = usize;

impl SharedQueue for Mutex<CallQueue<CallIndex>> {
    fn forecast_wait(&self, flow: Flow, now: Instant) -> Forecast {
        self.lock().forecast_wait(flow, now)
    }

    fn update_cost(&self, flow: Flow) {
        self.lock().update_cost(flow);
    }
}

/// Reports the end of its wait, with the reason if it is refused.
struct BackloggedCall(CallIndex, mpsc::Sender<(CallIndex, Option<RefusalReason>)>);

impl WaitingCall for BackloggedCall {
    fn start(self: Arc<Self>) {
        self.1.send((self.0, None)).unwrap();
    }

    fn refuse(&self, reason: RefusalReason) {
        self.1.send((self.0, Some(reason))).unwrap();
    }
}

enum Event {
    Arrival(CallIndex),
    HandlerReturn(CallIndex),
    BackendArrival(CallIndex),
    Completion(CallIndex),
    Tick,
}

struct Simulation {
    admission: AdmissionController,
    queue: Arc<Mutex<CallQueue<CallIndex>>>,
    load: Load,
    events: BTreeMap<(Instant, u64), Event>,
    event_count: u64,
    start: Instant,
    now: Instant,
    idle_thread_count: usize,
    /// For each of the backend's workers. They serve calls in order, even after their timeout.
    backend_free_at: Vec<Instant>,
}

impl Simulation {
    /// Starts with one handler thread and one backend worker.
    fn new() -> Self {
        let now = Instant::now();
        let queue = Arc::new(Mutex::new(CallQueue::new()));
        Self {
            admission: AdmissionController::new(
                queue.clone(),
                WallClock { start: now, start_unix_time: Duration::ZERO },
            ),
            queue,
            load: Load::new(),
            events: BTreeMap::new(),
            event_count: 0,
            start: now,
            now,
            idle_thread_count: 1,
            backend_free_at: vec![now],
        }
    }

    fn set_backend_workers(&mut self, count: usize) {
        self.backend_free_at = vec![self.start; count];
    }

    fn run(&mut self) {
        let mut arrivals = self.load.sort_calls().into_iter();
        let mut schedule_arrival = |simulation: &mut Self| {
            if let Some((call, sent)) = arrivals.next() {
                simulation.schedule(simulation.start + seconds(sent), Event::Arrival(call));
            }
        };
        schedule_arrival(self);
        self.schedule(self.start, Event::Tick);
        let (sender, ended_waits) = mpsc::channel();
        let mut unblocked = VecDeque::new();
        while let Some(((now, _), event)) = self.events.pop_first() {
            self.now = now;
            match event {
                Event::Arrival(call) => {
                    self.admit_call(call, &sender);
                    schedule_arrival(self);
                }
                Event::HandlerReturn(call) => {
                    self.idle_thread_count += 1;
                    let wait = seconds(self.load.calls[call].cost.wait);
                    self.schedule(now + wait, Event::BackendArrival(call));
                }
                Event::BackendArrival(call) => self.reserve_backend(call),
                Event::Completion(call) => self.complete_call(call),
                Event::Tick => {
                    self.queue.lock().shed_infeasible(now);
                    if self.admission.tick_backlogs(now) || !self.events.is_empty() {
                        self.schedule(now + TICK_INTERVAL, Event::Tick);
                    }
                }
            }
            loop {
                let shed = mem::take(&mut self.queue.lock().shed);
                shed.into_iter().for_each(|(call, reason)| self.refuse_call(call, reason));
                while let Ok((call, refusal)) = ended_waits.try_recv() {
                    match refusal {
                        Some(reason) => self.refuse_call(call, reason),
                        None => unblocked.push_back(call),
                    }
                }
                if self.idle_thread_count == 0 {
                    break;
                }
                let call = unblocked.pop_front().or_else(|| self.queue.lock().pop(now));
                match call {
                    Some(call) => self.start_call(call),
                    None if self.queue.lock().shed.is_empty() => break,
                    None => {}
                }
            }
        }
        assert_eq!(self.admission.count_in_flight([LimitClass::Regular]), [0]);
    }

    fn admit_call(
        &mut self,
        call: CallIndex,
        sender: &mpsc::Sender<(CallIndex, Option<RefusalReason>)>,
    ) {
        let record = &mut self.load.calls[call];
        let source = &record.source;
        let name = match source.caller {
            Some(name) => Caller::new(name),
            None => Caller::new(&(call % source.name_count).to_string()),
        };
        let request = AdmissionRequest {
            path: source.path,
            caller: &name,
            address: &Caller::new(source.address),
            timeout: source.timeout.map(seconds),
            is_retry: false,
            is_invalid: false,
            is_short: false,
        };
        let snapshot = self.queue.lock().snapshot();
        let connection = &mut ConnectionLoad::default();
        let batch =
            self.admission.admit_batch([request].into_iter(), connection, &snapshot, self.now);
        let [AdmissionDecision::Admit(permit)] = batch.decisions[..] else {
            record.is_refused = true;
            return;
        };
        record.permit = Some(permit);
        let AdmissionPermit { flow, timeout, .. } = permit;
        if permit.backlog_ticket.is_some() {
            self.admission
                .attach_waiting_call(&permit, Arc::new(BackloggedCall(call, sender.clone())));
        } else {
            let entry = QueueEntry { call, flow, arrival: self.now, timeout };
            self.queue.lock().push(entry, batch.queue_limit);
        }
    }

    fn start_call(&mut self, call: CallIndex) {
        let age = self.compute_age_seconds(call);
        let record = &mut self.load.calls[call];
        if age >= record.source.timeout_seconds() {
            return self.complete_call(call);
        }
        record.started = Some(self.now);
        self.idle_thread_count -= 1;
        let handler_time = seconds(record.cost.handler);
        self.schedule(self.now + handler_time, Event::HandlerReturn(call));
    }

    fn reserve_backend(&mut self, call: CallIndex) {
        let backend_time = seconds(self.load.calls[call].cost.backend);
        if backend_time.is_zero() {
            return self.complete_call(call);
        }
        let free_at = self.backend_free_at.iter_mut().min().unwrap();
        *free_at = self.now.max(*free_at) + backend_time;
        let end = *free_at;
        self.schedule(end, Event::Completion(call));
    }

    fn refuse_call(&mut self, call: CallIndex, reason: RefusalReason) {
        let permit = self.load.calls[call].permit.unwrap();
        self.admission.refuse(reason, &permit, false, self.now);
        self.load.calls[call].is_refused = true;
        self.complete_call(call);
    }

    fn complete_call(&mut self, call: CallIndex) {
        self.load.calls[call].latency = self.compute_age_seconds(call);
        let record = &mut self.load.calls[call];
        let code = if record.is_on_time() { Code::Ok } else { Code::Unknown };
        let usage = HandlerUsage {
            started: record.started,
            thread_time: seconds(record.cost.handler),
            counted_until: Some(self.now),
            ..HandlerUsage::default()
        };
        let completion = new_completion(record.permit.take().unwrap(), code, usage);
        self.admission.release_permit(&completion, self.now);
    }

    fn compute_age_seconds(&self, call: CallIndex) -> f64 {
        (self.now - self.start).as_secs_f64() - self.load.calls[call].sent
    }

    fn schedule(&mut self, time: Instant, event: Event) {
        self.event_count += 1;
        self.events.insert((time, self.event_count), event);
    }

    fn update_limits(&self, update: impl FnOnce(&mut Limits)) {
        let mut limits = self.admission.limits();
        update(&mut limits);
        self.admission.set_limits(limits);
    }
}

fn new_completion(permit: AdmissionPermit, code: Code, usage: HandlerUsage) -> CallCompletion {
    CallCompletion {
        usage,
        ..CallCompletion::new(permit, None, code, MemoryReservation::default())
    }
}

fn seconds(seconds: f64) -> Duration {
    Duration::from_secs_f64(seconds)
}
