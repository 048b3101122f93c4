//! Tests that call the controller directly, with batches.

use std::time::{Duration, Instant};

use tonic::Code;

use super::{Simulation, new_completion, seconds};
use crate::{
    admission::{AdmissionDecision, AdmissionRequest, ConnectionLoad, Refusal, SocketBacklog},
    queue::QueueSnapshot,
    types::{AdmissionPermit, Caller, HandlerUsage, LimitClass, RefusalReason},
};

pub(crate) fn new_test_permit() -> AdmissionPermit {
    let simulation = Simulation::new();
    simulation.try_admit("a", [0, 0], simulation.start).unwrap()
}

impl Simulation {
    /// Requests admission for a call from each of `callers`. The timeouts are 100 ms, plus 1 µs for
    /// each earlier call.
    fn try_admit_batch(
        &self,
        callers: &[&str],
        socket_backlog: SocketBacklog,
        now: Instant,
    ) -> Vec<Result<AdmissionPermit, Refusal>> {
        let callers: Vec<_> = callers.iter().map(|name| Caller::new(name)).collect();
        let requests = callers.iter().zip(0..).map(|(caller, index)| AdmissionRequest {
            path: "/sim.Service/Call",
            caller,
            address: caller,
            timeout: Some(Duration::from_micros(100_000 + index)),
            is_retry: false,
            is_invalid: false,
            is_short: false,
        });
        let connection = &mut ConnectionLoad { socket_backlog, ..ConnectionLoad::default() };
        let batch =
            self.admission.admit_batch(requests, connection, &QueueSnapshot::default(), now);
        let to_result = |decision| match decision {
            AdmissionDecision::Admit(permit) => Ok(permit),
            AdmissionDecision::Refuse(_, refusal) => Err(refusal),
            AdmissionDecision::Invalid(_) => unreachable!("every request is valid"),
        };
        batch.decisions.into_iter().map(to_result).collect()
    }

    /// The socket backlog's `delay` and `age` are in ms.
    fn try_admit(
        &self,
        caller: &str,
        socket_backlog: [u64; 2],
        now: Instant,
    ) -> Result<AdmissionPermit, Refusal> {
        let [delay, age] = socket_backlog.map(Duration::from_millis);
        self.try_admit_batch(&[caller], SocketBacklog { delay, age }, now).remove(0)
    }
}

#[test]
fn limits_are_exact_within_batch() {
    use RefusalReason::{InFlight, Quota};
    let simulation = Simulation::new();
    simulation.update_limits(|limits| {
        limits.max_in_flight = 5;
        limits.quotas = vec!["rate=3/h".parse().unwrap()];
    });
    let now = simulation.start;
    let callers = ["a", "a", "a", "a", "b", "b", "b", "a"];
    let results = simulation.try_admit_batch(&callers, SocketBacklog::default(), now);
    let reasons: Vec<_> =
        results.iter().map(|result| result.err().map(|refusal| refusal.reason)).collect();
    assert_eq!(reasons, [None, None, None, Some(Quota), None, None, Some(InFlight), Some(Quota)]);

    let permits = results.into_iter().flatten();
    let describe =
        |permit: AdmissionPermit| (permit.concurrency, permit.timeout.unwrap().as_micros());
    let expected = [(1, 100_000), (2, 100_001), (3, 100_002), (4, 100_004), (5, 100_005)];
    assert_eq!(permits.clone().map(describe).collect::<Vec<_>>(), expected);

    let usage = HandlerUsage { started: Some(now), counted_until: Some(now), ..Default::default() };
    let completions: Vec<_> =
        permits.map(|permit| new_completion(permit, Code::Ok, usage)).collect();
    simulation.admission.release_permits(&completions, now);
    assert_eq!(simulation.admission.count_in_flight([LimitClass::Regular]), [0]);
    let callers = serde_json::json!(simulation.admission.snapshot(2, |_| 0, now).top_callers);
    assert_eq!([&callers[0]["in_flight"], &callers[1]["in_flight"]], [0, 0]);
}

#[test]
fn socket_backlog_is_refused_only_when_standing() {
    let reason = |backlog| {
        let simulation = Simulation::new();
        simulation.try_admit("a", backlog, simulation.start).err().map(|refusal| refusal.reason)
    };
    assert_eq!(
        [[80, 80], [20, 5000], [30, 150]].map(reason),
        [None, None, Some(RefusalReason::SocketDelay)]
    );
}

#[test]
fn socket_backlog_refuses_low_usage_caller_only_after_deadline() {
    let simulation = Simulation::new();
    let causes_backlog = |caller, delay| {
        let result = simulation.try_admit(caller, [delay, 5000], simulation.start);
        result.err().map(|refusal| refusal.causes_read_backlog)
    };
    assert!((0..1000).all(|_| causes_backlog("heavy", 90) == Some(true)));
    assert_eq!([causes_backlog("light", 90), causes_backlog("light", 110)], [None, Some(false)]);
}

#[test]
fn adaptive_limit_ignores_response_write_time() {
    let is_limited = |waits_in_handler: bool| {
        let simulation = Simulation::new();
        let start = simulation.start;
        let admit_calls =
            || simulation.try_admit_batch(&["a"; 500], SocketBacklog::default(), start);
        for permit in admit_calls().into_iter().flatten() {
            let end = start + Duration::from_micros(150) * permit.concurrency;
            let counted_until = Some(if waits_in_handler { end } else { start });
            let usage =
                HandlerUsage { started: Some(start), counted_until, ..HandlerUsage::default() };
            simulation.admission.release_permit(&new_completion(permit, Code::Ok, usage), end);
        }
        admit_calls().into_iter().flatten().any(|permit| permit.backlog_ticket.is_some())
    };
    assert_eq!([true, false].map(is_limited), [true, false]);
}

#[test]
fn drain_admits_calls_for_half_of_grace_period() {
    let simulation = Simulation::new();
    simulation.admission.start_draining(seconds(10.0), simulation.start);
    let reason = |time| {
        let result = simulation.try_admit("a", [0, 0], simulation.start + seconds(time));
        result.err().map(|refusal| refusal.reason)
    };
    assert_eq!([0.0, 4.9, 5.0].map(reason), [None, None, Some(RefusalReason::ShuttingDown)]);
}
