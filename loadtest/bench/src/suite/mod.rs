//! The benchmarks, with one topic per file.

mod batching;
mod client;
mod echo;
mod fairness;
mod generator;
mod handlers;
mod memory;
mod overload;
mod pacing;
mod postgres;
mod scale;
mod shapes;
mod soak;
mod startup;
mod store;
mod store_use;
mod tiers;
mod tracing;
mod web;

use crate::harness::Bench;

type Benchmark = fn(&Bench) -> anyhow::Result<()>;

pub(crate) const ALL: &[(&str, Benchmark)] = &[
    ("echo", echo::measure_small_calls),
    ("echo-light", echo::measure_light_load),
    ("echo-foreign", echo::measure_foreign_servers),
    ("unary", shapes::measure_unary),
    ("connections", shapes::measure_connections),
    ("streams", shapes::measure_streams),
    ("held", memory::measure_held_calls),
    ("idle", memory::measure_idle_connections),
    ("tracing", tracing::measure_cost),
    ("goodput", overload::measure_goodput),
    ("overload", overload::measure_scenarios),
    ("fairness", fairness::measure_light_callers),
    ("tiers", tiers::measure_goodput),
    ("batching", batching::measure_goodput),
    ("tiny-overload", overload::measure_tiny_calls),
    ("web", web::measure_cpu),
    ("web-overload", web::measure_goodput),
    ("handlers", handlers::measure_slowest_response),
    ("store", store::measure_puts),
    ("store-methods", store::measure_methods),
    ("store-queue", store_use::measure_queue),
    ("store-disk", store_use::measure_disk),
    ("store-expiry", store_use::measure_expiry),
    ("store-watchers", store_use::measure_watchers),
    ("store-locks", store_use::measure_locks),
    ("store-postgres", postgres::measure_puts),
    ("store-waits", postgres::measure_waits),
    ("store-fill", scale::fill_stores),
    ("store-scale", scale::measure_latencies),
    ("client", client::measure_cpu),
    ("hedging", client::measure_hedging),
    ("cli", startup::measure_cli),
    ("load-data", startup::measure_data_files),
    ("load-cpu", generator::measure_cpu),
    ("load-open", generator::measure_open_loop),
    ("load-memory", generator::measure_memory),
    ("load-stall", pacing::measure_stall),
    ("load-evenness", pacing::measure_evenness),
    ("soak", soak::run_soak),
];
