//! One caller overloads the handler threads.

use super::{
    Simulation,
    load::{CostFunction, Source, assert_summary, backend, handler},
};

#[test]
fn goodput_is_sustained_under_overload() {
    for (capacity, load, timeout) in
        [(5.0, 2.0, 2.0), (10.0, 10.0, 1.0), (200.0, 1.2, 0.2), (200.0, 5.0, 0.1)]
    {
        let mut simulation = Simulation::new();
        let source = Source::new("a", timeout);
        simulation.load.add_calls(source, capacity * load, 0.0..180.0, handler(1.0 / capacity));
        simulation.run();
        for time_range in [10.0..60.0, 120.0..180.0] {
            assert_summary!(result = simulation.load.summarize(source, time_range); result.on_time > 0.9 * capacity && result.late < 0.01 * result.sent);
        }
    }
}

#[test]
fn standing_queue_is_limited_to_timeout_fraction() {
    for rate in [10_000.0, 50_000.0] {
        let mut simulation = Simulation::new();
        let source = Source::new("a", 0.1);
        simulation.load.add_calls(source, rate, 0.0..2.0, handler(0.0002));
        simulation.run();
        assert_summary!(result = simulation.load.summarize(source, 0.0..2.0); result.on_time > 4900.0 && result.late < 50.0);
        assert_summary!(result = simulation.load.summarize(source, 0.5..2.0); result.p99_seconds < 0.03);
    }
}

#[test]
fn steady_load_below_capacity_is_never_refused() {
    for (capacity, timeout, duration_seconds) in [(12.0, 10.0, 600.0), (1000.0, 0.2, 120.0)] {
        for cost in [&handler(1.0 / capacity) as CostFunction<'_>, &backend(1.0 / capacity)] {
            let mut simulation = Simulation::new();
            let source = Source::new("a", timeout);
            simulation.load.add_calls(source, 0.85 * capacity, 0.0..duration_seconds, cost);
            simulation.run();
            assert_summary!(result = simulation.load.summarize(source, 0.0..duration_seconds); result.on_time == result.sent);
        }
    }
}

#[test]
fn feasible_burst_is_served_after_slower_work() {
    let mut simulation = Simulation::new();
    simulation.load.add_calls(Source::new("slow", 60.0), 30.0, 0.0..2.0, handler(0.05));
    let source = Source::new("a", 1.2);
    for call in 0..1000 {
        simulation.load.add_call(source, 3.6 + f64::from(call) * 1e-4, handler(0.001));
    }
    simulation.run();
    assert_summary!(result = simulation.load.summarize(source, 3.0..4.0); result.on_time == 1000.0);
}

#[test]
fn infeasible_burst_is_refused_before_timeout() {
    let mut simulation = Simulation::new();
    let source = Source::new("a", 0.2);
    (0..1000).for_each(|_| simulation.load.add_call(source, 0.0, handler(0.001)));
    simulation.run();
    assert_summary!(result = simulation.load.summarize(source, 0.0..1.0); result.on_time >= 185.0 && result.late == 0.0);
    let mut refused = simulation.load.calls.iter().filter(|call| call.is_refused);
    assert!(refused.all(|call| call.latency < 0.2));
}

#[test]
fn admission_recovers_immediately_after_spike() {
    let mut simulation = Simulation::new();
    let source = Source::new("a", 0.1);
    simulation.load.add_calls(source, 3750.0, 0.0..4.0, handler(0.0002));
    simulation.load.add_calls(source, 30_000.0, 1.0..3.0, handler(0.0002));
    simulation.run();
    assert_summary!(result = simulation.load.summarize(source, 3.0..4.0); result.on_time > 0.99 * result.sent);
}
