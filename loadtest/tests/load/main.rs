//! Runs the `raincheck-load` binary against real servers on loopback.

mod accounting;
mod bad_input;
mod capacity;
mod charts;
mod checks;
mod config;
mod faults;
mod fuzz;
mod gate;
mod ghz;
mod interface;
mod logging;
#[cfg(target_os = "linux")]
mod memory;
#[cfg(target_os = "linux")]
mod replicas;
mod reports;
mod requests;
mod schemas;
mod shapes;
mod steps;
mod stream_limit;
mod support;
mod traces;
