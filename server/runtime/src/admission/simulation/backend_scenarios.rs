//! The adaptive concurrency limit, with and without a saturated backend.

use super::{
    Simulation,
    load::{CallCost, Source, assert_summary, backend},
};

fn sample_exponential(mean: f64, random: f64) -> f64 {
    -mean * (1.0 - random).ln()
}

#[test]
fn adaptive_limit_protects_saturated_backend_without_drift() {
    for (capacity, load, timeout, warmup_seconds) in
        [(5.0, 2.0, 4.0, 20.0), (100.0, 10.0, 0.5, 8.0), (500.0, 2.0, 0.2, 1.0)]
    {
        let mut simulation = Simulation::new();
        let source = Source::new("a", timeout);
        simulation.load.add_calls(source, capacity * load, 0.0..240.0, backend(1.0 / capacity));
        simulation.run();
        for time_range in [warmup_seconds..60.0, 180.0..240.0] {
            assert_summary!(result = simulation.load.summarize(source, time_range); result.on_time > 0.95 * capacity && result.p99_seconds < 0.65 * timeout);
        }
    }
}

#[test]
fn adaptive_limit_keeps_slow_parallel_backend_busy() {
    for (worker_count, service_seconds, timeout) in
        [(8, 1.0, 10.0), (64, 0.2, 1.0), (16, 0.02, 0.5)]
    {
        for is_random in [false, true] {
            let mut simulation = Simulation::new();
            simulation.set_backend_workers(worker_count);
            let source = Source::new("a", timeout);
            let capacity = worker_count as f64 / service_seconds;
            let end = 8000.0 / capacity;
            simulation.load.add_calls(source, 2.0 * capacity, 0.0..end, |_, random| CallCost {
                backend: if is_random { service_seconds * 2.0 * random } else { service_seconds },
                ..CallCost::default()
            });
            simulation.run();
            assert_summary!(result = simulation.load.summarize(source, end / 4.0..end); result.on_time > 0.9 * capacity);
        }
    }
}

#[test]
fn adaptive_limit_keeps_backend_busy_with_calls_of_over_a_minute() {
    let (worker_count, service_seconds) = (8, 70.0);
    let mut simulation = Simulation::new();
    simulation.set_backend_workers(worker_count);
    let source = Source::new("a", None);
    let capacity = worker_count as f64 / service_seconds;
    simulation.load.add_calls(source, 3.0 * capacity, 0.0..8000.0, backend(service_seconds));
    simulation.run();
    // Without a deadline, a call that takes over a minute succeeds too.
    assert_summary!(result = simulation.load.summarize(source, 5000.0..8000.0); result.late > 0.7 * capacity && result.refused > 0.0);
}

#[test]
fn adaptive_limit_tolerates_random_service_times() {
    let mut simulation = Simulation::new();
    let source = Source::new("a", 0.5);
    simulation.load.add_calls(source, 400.0, 0.0..120.0, |_, random| CallCost {
        backend: sample_exponential(0.005, random),
        ..CallCost::default()
    });
    simulation.run();
    assert_summary!(result = simulation.load.summarize(source, 5.0..120.0); result.on_time > 190.0 && result.late < 1.0);
}

#[test]
fn adaptive_limit_engages_beside_calls_that_bypass_the_backend() {
    for (bypass_caller, bypass_rate, wait) in
        [("b", 10.0, 0.02), ("b", 500.0, 0.0001), ("a", 10.0, 0.02), ("a", 500.0, 0.0001)]
    {
        let mut simulation = Simulation::new();
        let source = Source::new("a", 0.5);
        // Another timeout keeps the two apart in the summary.
        let bypass = Source::new(bypass_caller, 0.501);
        simulation.load.add_calls(source, 100.0, 0.0..60.0, backend(0.02));
        let cost = |_, _| CallCost { wait, ..CallCost::default() };
        simulation.load.add_calls(bypass, bypass_rate, 0.0..60.0, cost);
        simulation.run();
        assert_summary!(result = simulation.load.summarize(source, 20.0..60.0); result.on_time > 0.95 * 50.0);
        let min_fraction = if bypass_caller == "a" { 0.4 } else { 0.99 };
        assert_summary!(result = simulation.load.summarize(bypass, 20.0..60.0); result.on_time > min_fraction * result.sent);
    }
}

/// Each method has its own limit, as each replica of a server would.
#[test]
fn methods_that_share_backend_keep_goodput() {
    let paths = ["/a.B/C", "/a.B/D", "/a.B/E", "/a.B/F", "/a.B/G", "/a.B/H"];
    // With six, some methods start at a high latency and are never limited. The result then depends
    // on the seed, and ranges from 0.3 to 0.9.
    for (method_count, min_utilization) in [(2, 0.95), (6, 0.25)] {
        let mut simulation = Simulation::new();
        let sources = paths.map(|path| Source { path, ..Source::new("a", 0.5) });
        let sources = &sources[..method_count];
        for (source, start) in sources.iter().zip(0..) {
            let rate = 700.0 / method_count as f64;
            simulation.load.add_calls(*source, rate, start.into()..120.0, backend(0.004));
        }
        simulation.run();
        let summarize = |source: &Source| simulation.load.summarize(*source, 20.0..120.0);
        let results: Vec<_> = sources.iter().map(summarize).collect();
        let goodput: f64 = results.iter().map(|result| result.on_time).sum();
        assert!(goodput > min_utilization * 250.0, "{results:?}");
    }
}

#[test]
fn adaptive_limit_tracks_backend_slowdown_and_recovery() {
    let mut simulation = Simulation::new();
    let source = Source::new("a", 0.2);
    simulation.load.add_calls(source, 1000.0, 0.0..120.0, |time, _| CallCost {
        backend: match time {
            30.0..60.0 => 0.008,
            ..90.0 => 0.002,
            _ => 0.0005,
        },
        ..CallCost::default()
    });
    simulation.run();
    assert_summary!(result = simulation.load.summarize(source, 32.0..60.0); result.on_time > 0.95 * 125.0);
    assert_summary!(result = simulation.load.summarize(source, 62.0..90.0); result.on_time > 0.95 * 500.0);
    assert_summary!(result = simulation.load.summarize(source, 91.0..120.0); result.on_time == result.sent);
    assert_eq!(simulation.admission.list_method_limits(simulation.now), []);
}

#[test]
fn adaptive_limit_ignores_independent_waits() {
    let waits: [&dyn Fn(f64, f64) -> f64; 5] = [
        &|_, _| 0.9,
        &|_, random| 0.95 * random,
        &|_, random| sample_exponential(0.3, random),
        &|time, _| if time % 20.0 < 10.0 { 0.001 } else { 0.8 },
        &|_, random| if random < 0.5 { 0.001 } else { 3.0 },
    ];
    for (index, wait) in waits.iter().enumerate() {
        for rate in [10.0, 30.0, 300.0] {
            let mut simulation = Simulation::new();
            let source = Source::new("a", 1.0);
            let cost = |time, random| CallCost { wait: wait(time, random), ..CallCost::default() };
            simulation.load.add_calls(source, rate, 0.0..120.0, cost);
            simulation.load.add_calls(source, 4.0 * rate, 60.0..70.0, cost);
            simulation.run();
            let result = simulation.load.summarize(source, 0.0..120.0);
            assert_eq!(result.refused, 0.0, "wait {index} at {rate}");
        }
    }
}

#[test]
fn adaptive_limit_is_released_after_false_detection() {
    let mut simulation = Simulation::new();
    let source = Source::new("a", 1.0);
    // At a steady rate, a slowly growing wait has concurrency in proportion to latency.
    simulation.load.add_calls(source, 500.0, 0.0..120.0, |time, _| CallCost {
        wait: (time / 40.0).min(0.8),
        ..CallCost::default()
    });
    simulation.run();
    assert_summary!(result = simulation.load.summarize(source, 60.0..120.0); result.on_time == result.sent);
}

#[test]
fn stalled_calls_do_not_block_backlog() {
    let mut simulation = Simulation::new();
    let source = Source::new("a", None);
    simulation.load.add_calls(source, 2000.0, 0.0..1.0, backend(0.001));
    let long_wait = |_, _| CallCost { wait: 50.0, ..CallCost::default() };
    (0..200).for_each(|_| simulation.load.add_call(source, 3.0, long_wait));
    simulation.load.add_call(source, 3.5, backend(0.001));
    simulation.run();
    assert_summary!(result = simulation.load.summarize(source, 3.5..4.0); result.on_time == result.sent && (0.5..5.0).contains(&result.p99_seconds));
}
