//! Runs every fuzz target on deterministic mutations of its examples.

use std::{
    panic,
    sync::atomic::{AtomicBool, Ordering::SeqCst},
};

use fastrand::Rng;
use raincheck_fuzz::TARGETS;

const INPUTS_PER_TARGET: usize = 400;

/// Fragments that commonly expose parser bugs.
const EDGE_CASES: &[&str] = &[
    "0",
    "-1",
    "1e308",
    "1e-320",
    "NaN",
    "inf",
    "4294967296",
    "18446744073709551615",
    "9999999999999999y",
    "\u{feff}",
    "\0",
    "\r\n",
    "é",
    "{{",
    "}}",
    "\"",
    "[",
    "null",
    ",",
    "=",
    "/",
    ":",
    "%",
];

fn mutate(input: &mut Vec<u8>, random: &mut Rng) {
    let start = random.usize(..=input.len());
    let length = match random.bool() {
        true => input[start..].iter().take_while(|byte| byte.is_ascii_alphanumeric()).count(),
        false => random.usize(..=(input.len() - start).min(8)),
    };
    let replacement = match random.u8(..5) {
        0 => Vec::new(),
        1 => input[start..start + length].repeat(random.usize(2..20)),
        2 => (0..length).map(|_| random.u8(..)).collect(),
        _ => EDGE_CASES[random.usize(..EDGE_CASES.len())].into(),
    };
    input.splice(start..start + length, replacement);
}

#[test]
fn targets_accept_mutated_inputs_without_panic() {
    // A hook is needed because the server catches panics in handlers and connection tasks.
    static HAS_PANICKED: AtomicBool = AtomicBool::new(false);
    let default_hook = panic::take_hook();
    panic::set_hook(Box::new(move |panic| {
        HAS_PANICKED.store(true, SeqCst);
        default_hook(panic);
    }));
    for target in TARGETS {
        let mut random = Rng::with_seed(9);
        let examples = (target.examples)();
        for (index, mut input) in
            examples.iter().cycle().take(INPUTS_PER_TARGET).cloned().enumerate()
        {
            (0..index / examples.len() % 4).for_each(|_| mutate(&mut input, &mut random));
            let _ = panic::catch_unwind(|| (target.check)(&input));
            assert!(!HAS_PANICKED.load(SeqCst), "{} on {}", target.name, input.escape_ascii());
        }
    }
}

#[test]
fn example_report_matches_current_format() {
    let report = raincheck_loadtest::report::Report::read("report.json".as_ref()).unwrap();
    assert_eq!(report.total.calls.planned, 10);
}
