//! The benchmark harness: pinned processes, their resource usage, repeated rounds and tables.

mod bench;
pub(crate) mod chart;
mod generator;
pub(crate) mod h2load;
pub(crate) mod http_load;
mod process;
pub(crate) mod raw_generator;
pub(crate) mod report;
mod table;

pub(crate) use self::{
    bench::{Bench, Options, Server, find_free_address},
    generator::LoadGenerator,
    process::{Process, run_for_output},
    table::Table,
};
