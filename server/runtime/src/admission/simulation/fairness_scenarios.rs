//! Several callers, addresses or methods compete for a saturated resource.

use super::{
    Simulation,
    load::{CallCost, CostFunction, Source, assert_summary, backend, handler},
};

#[test]
fn low_usage_caller_is_served_during_overload() {
    for (cost, capacity, light_rate, max_p99) in [
        (&handler(0.0002) as CostFunction<'_>, 5000.0, 200.0, 0.001),
        (&handler(0.001), 1000.0, 40.0, 0.005),
        (&backend(0.001), 1000.0, 40.0, 0.04),
    ] {
        let mut simulation = Simulation::new();
        let [heavy, light] = ["heavy", "light"].map(|name| Source::new(name, 0.1));
        simulation.load.add_calls(heavy, 5.0 * capacity, 0.0..6.0, cost);
        simulation.load.add_calls(light, light_rate, 0.0..6.0, cost);
        simulation.run();
        assert_summary!(result = simulation.load.summarize(light, 0.5..6.0); result.on_time == result.sent && result.p99_seconds < max_p99);
        assert_summary!(result = simulation.load.summarize(heavy, 0.5..6.0); result.on_time > 0.94 * capacity);
    }
}

#[test]
fn caller_without_deadline_does_not_starve_others() {
    for cost in [&backend(0.001) as CostFunction<'_>, &handler(0.001)] {
        let mut simulation = Simulation::new();
        let (heavy, light) = (Source::new("heavy", None), Source::new("light", 0.5));
        simulation.load.add_calls(heavy, 2000.0, 0.0..20.0, cost);
        simulation.load.add_calls(light, 20.0, 0.0..20.0, cost);
        simulation.run();
        assert_summary!(result = simulation.load.summarize(light, 0.0..20.0); result.on_time == result.sent && result.p99_seconds < 0.15);
        assert_summary!(result = simulation.load.summarize(heavy, 0.0..20.0); result.on_time > 970.0 && result.late == 0.0);
    }
}

#[test]
fn methods_without_deadline_that_share_backend_do_not_starve_others() {
    let mut simulation = Simulation::new();
    let (first, light) = (Source::new("heavy", None), Source::new("light", 0.5));
    let second = Source { path: "/sim.Service/Other", ..first };
    simulation.load.add_calls(first, 400.0, 0.0..60.0, backend(0.002));
    simulation.load.add_calls(second, 400.0, 0.0..60.0, backend(0.002));
    simulation.load.add_calls(light, 10.0, 0.0..60.0, backend(0.002));
    simulation.run();
    assert_summary!(result = simulation.load.summarize(light, 0.0..60.0); result.on_time == result.sent);
}

#[test]
fn lone_caller_without_deadline_loses_nothing_of_burst() {
    for cost in [&backend(0.001) as CostFunction<'_>, &handler(0.001)] {
        for (rate, duration_seconds) in [(1e6, 0.008), (2000.0, 8.0)] {
            let mut simulation = Simulation::new();
            let source = Source::new("a", None);
            simulation.load.add_calls(source, rate, 0.0..duration_seconds, cost);
            simulation.run();
            let work_seconds = rate * duration_seconds * 0.001;
            assert_summary!(result = simulation.load.summarize(source, 0.0..10.0); result.on_time == result.sent && result.p99_seconds < 1.05 * work_seconds - duration_seconds);
        }
    }
}

#[test]
fn cheap_method_is_served_beside_slow_method_of_same_caller() {
    for cost in [&handler(0.02) as CostFunction<'_>, &backend(0.02)] {
        for (address, timeout) in
            [("10.0.0.1", None), ("10.0.0.1", Some(0.2)), ("10.0.0.2", Some(2.0))]
        {
            let mut simulation = Simulation::new();
            simulation.update_limits(|limits| (limits.queue, limits.max_in_flight) = (500, 1000));
            let slow = Source::new("token", timeout);
            let cheap = Source { address, path: "/sim.Service/Cheap", timeout: Some(0.1), ..slow };
            simulation.load.add_calls(slow, 200.0, 0.0..30.0, cost);
            simulation.load.add_calls(cheap, 200.0, 1.0..30.0, handler(0.00005));
            simulation.run();
            assert_summary!(result = simulation.load.summarize(cheap, 1.0..30.0); result.on_time == result.sent);
            assert_summary!(result = simulation.load.summarize(slow, 10.0..30.0); result.on_time > 45.0 && result.late < 1.0);
        }
    }
}

#[test]
fn caller_is_charged_for_saturated_resource() {
    let mut simulation = Simulation::new();
    simulation.idle_thread_count = 8;
    let [large, small] = ["large", "small"].map(|name| Source::new(name, 0.2));
    simulation.load.add_calls(large, 1000.0, 0.0..20.0, backend(0.002));
    let blocking = |_, _| CallCost { handler: 0.02, wait: 0.0, backend: 0.002 };
    simulation.load.add_calls(small, 20.0, 0.0..20.0, blocking);
    simulation.run();
    assert_summary!(result = simulation.load.summarize(small, 0.0..20.0); result.on_time > 0.99 * result.sent);
    assert_summary!(result = simulation.load.summarize(large, 1.0..20.0); result.on_time > 470.0);
    let callers = simulation.admission.snapshot(2, |_| 0, simulation.now).top_callers;
    let rating = &serde_json::json!(callers)[1];
    assert_eq!([&rating["name"], &rating["level"]], ["small", "light"]);
}

#[test]
fn capacity_is_shared_by_caller_then_address_then_method() {
    for cost in [&handler(0.001) as CostFunction<'_>, &backend(0.001)] {
        let mut simulation = Simulation::new();
        let shared = Source::new("shared", 0.5);
        let other_address = Source { address: "10.0.0.2", ..shared };
        let sources = [
            (Source::new("alone", 0.5), 700.0, 500.0),
            (shared, 3000.0, 250.0),
            (other_address, 400.0, 250.0),
        ];
        for (source, rate, _) in sources {
            simulation.load.add_calls(source, rate, 0.0..15.0, cost);
        }
        simulation.run();
        for (source, _, expected) in sources {
            assert_summary!(result = simulation.load.summarize(source, 3.0..15.0); (result.on_time / expected - 1.0).abs() < 0.05);
        }
    }
}

#[test]
fn callers_get_equal_thread_time_not_equal_call_counts() {
    let mut simulation = Simulation::new();
    let [slow, fast] = ["slow", "fast"].map(|name| Source::new(name, None));
    // Every call is queued before the first one shows its cost.
    (0..1000).for_each(|_| simulation.load.add_call(slow, 0.0, handler(0.01)));
    (0..1000).for_each(|_| simulation.load.add_call(fast, 0.0, handler(0.001)));
    simulation.run();
    assert_summary!(result = simulation.load.summarize(fast, 0.0..1.0); (1.9..2.1).contains(&result.p99_seconds));
}

#[test]
fn low_usage_caller_is_served_beside_many_names() {
    // The last client uses a new name for every call.
    for name_count in [100, 500, usize::MAX] {
        let mut simulation = Simulation::new();
        let light = Source::new("light", 0.1);
        let many = Source { caller: None, name_count, ..light };

        simulation.load.add_calls(light, 1.0, 0.0..20.0, handler(0.001));
        simulation.load.add_calls(many, 5000.0, 0.1..20.0, handler(0.001));
        simulation.run();
        assert_summary!(result = simulation.load.summarize(light, 8.0..20.0); result.on_time == result.sent);
        assert_summary!(result = simulation.load.summarize(many, 8.0..20.0); result.on_time > 970.0 && result.p99_seconds < 0.05);
    }
}

#[test]
fn full_queue_admits_low_usage_caller() {
    let mut simulation = Simulation::new();
    simulation.update_limits(|limits| limits.queue = 100);
    let [heavy, light] = ["heavy", "light"].map(|name| Source::new(name, 60.0));
    (0..200).for_each(|_| simulation.load.add_call(heavy, 0.0, handler(0.01)));
    simulation.load.add_calls(heavy, 1000.0, 0.1..5.0, handler(0.01));
    simulation.load.add_calls(light, 5.0, 1.0..5.0, handler(0.01));
    simulation.run();
    assert_summary!(result = simulation.load.summarize(heavy, 0.0..0.001); result.on_time.round() == 101_000.0);
    assert_summary!(result = simulation.load.summarize(light, 1.0..5.0); result.on_time == result.sent && result.p99_seconds < 0.05);
}
