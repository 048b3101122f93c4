//! Statistics about the load generator itself.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::{distribution::Distribution, stats::add_saturating};

/// Why a due call could not start.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum BlockReason {
    /// The generator was too slow.
    Generator,
    /// `--max-in-flight` was reached.
    InFlightCap,
    /// The `--concurrency` of an open loop was reached.
    Concurrency,
    /// Every connection was at the server's limit on concurrent streams.
    StreamLimit,
    /// There was no connection.
    Connecting,
    /// The run was interrupted.
    Interrupt,
    /// The request could not be encoded.
    Request,
}

/// The load generator's own statistics for a run.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct GeneratorStats {
    /// The delay between the earliest time at which each call could start and its actual start.
    pub send_lag_ms: Distribution,
    /// The longest time for which a worker thread did not run, if over 100 ms.
    pub longest_stall_s: f64,
    /// The total time for which warm-up calls ran past the end of the warm-up.
    pub warmup_overhang_s: f64,
    /// The number of worker threads.
    pub threads: u64,
    /// The CPU time of the worker threads, including the warm-up.
    pub cpu_s: f64,
    /// The CPU utilization of the busiest worker thread, from 0 to 1.
    pub busy_share: f64,
    /// The number of connections that closed or received GOAWAY.
    pub lost_connections: u64,
    /// How long due calls were blocked for each reason, as the maximum over threads.
    pub held_back_s: BTreeMap<BlockReason, f64>,
    /// The number of unsent calls for each reason.
    pub unsent: BTreeMap<BlockReason, u64>,
    /// The error of the first request that could not be encoded.
    pub request_error: Option<String>,
}

impl GeneratorStats {
    pub(super) fn add(&mut self, other: &Self) {
        self.send_lag_ms.add(&other.send_lag_ms);
        self.longest_stall_s = self.longest_stall_s.max(other.longest_stall_s);
        self.warmup_overhang_s += other.warmup_overhang_s;
        add_saturating(&mut self.threads, other.threads);
        self.cpu_s += other.cpu_s;
        self.busy_share = self.busy_share.max(other.busy_share);
        add_saturating(&mut self.lost_connections, other.lost_connections);
        self.request_error = self.request_error.take().or_else(|| other.request_error.clone());
        for (block_reason, seconds) in &other.held_back_s {
            let own = self.held_back_s.entry(*block_reason).or_default();
            *own = own.max(*seconds);
        }
        for (block_reason, calls) in &other.unsent {
            add_saturating(self.unsent.entry(*block_reason).or_default(), *calls);
        }
    }
}
