//! Decides whether a run measured the server, or was limited by the load generator.

use super::{generator::BlockReason, run::Report};
use crate::format::{format_count, format_millis, format_percent};

/// A thread above this CPU utilization is saturated.
const SATURATED_UTILIZATION: f64 = 0.9;

/// Send lag below this fraction of the latency does not affect the result.
const MAX_LAG_RATIO: f64 = 0.1;

/// Warm-up calls may occupy the average caller for this fraction of the measured time.
const MAX_OVERHANG_RATIO: f64 = 0.1;

/// Any machine occasionally stalls for this long, however short the run.
const TOLERATED_STALL_SECONDS: f64 = 0.1;

impl Report {
    /// Sets `invalid` and `notes`. `first_level` is the initial caller count of a closed loop.
    pub(crate) fn validate_run(&mut self, max_lag_ms: f64, first_level: f64) {
        let generator = &self.measurements.generator;
        let blocked_time = |block_reason| {
            generator.held_back_s.get(&block_reason).map(|seconds| format_millis(seconds * 1e3))
        };
        let lag = generator.send_lag_ms.millis(0.99).unwrap_or(0.0);
        let latency = self.total.latency_ms.millis(0.99).unwrap_or(0.0);
        let load_s = self.measurements.load_s;
        // A stall normally shows as send lag. It does not if the delayed calls then waited for a
        // stream, or if a closed loop had no call due.
        let stall = generator.longest_stall_s * 1e3;
        let is_stall_hidden = generator.longest_stall_s > load_s / 100.0
            && (!self.open_loop || blocked_time(BlockReason::StreamLimit).is_some());
        let is_significant = |delay| delay > max_lag_ms && delay > latency * MAX_LAG_RATIO;
        let late = if is_significant(lag) {
            Some(format!("1% of calls started {} late or more", format_millis(lag)))
        } else {
            (is_stall_hidden && is_significant(stall))
                .then(|| format!("it stalled for {}", format_millis(stall)))
        };
        let hint = "give it idle cores (--cpus) or more machines, or lower the load";

        if self.total.calls.planned == 0 {
            self.invalid.push("No call was measured.".into());
        }
        if let Some(error) = &generator.request_error {
            self.invalid
                .push(format!("Some requests could not be built, such as one for {error}."));
        }
        if let Some(unsent) = generator.unsent.get(&BlockReason::Generator) {
            let unsent = format_count(*unsent);
            self.invalid.push(format!(
                "The generator was the limit: {unsent} calls were never sent; {hint}."
            ));
        } else if let Some(late) = late {
            // A closed loop has no target rate, so a slow generator is only a warning.
            let messages = if self.open_loop { &mut self.invalid } else { &mut self.notes };
            messages.push(format!("The generator was the limit: {late}; {hint}."));
        } else if generator.busy_share > SATURATED_UTILIZATION
            && (!self.open_loop || blocked_time(BlockReason::StreamLimit).is_some())
        {
            self.notes.push(format!(
                "The generator was {} busy, so the server may sustain more; try --cpus.",
                format_percent(generator.busy_share)
            ));
        }
        let slowest_s = self.total.latency_ms.millis(1.0).unwrap_or(0.0) / 1e3;
        let overhang_s = generator.warmup_overhang_s / first_level;
        let tolerated_s =
            (2.0 * slowest_s).max(load_s * MAX_OVERHANG_RATIO).max(TOLERATED_STALL_SECONDS);
        if !self.open_loop && overhang_s > tolerated_s {
            self.invalid.push(format!(
                "Calls from the warm-up occupied the average caller for {} of the measured time, and are not counted; lengthen --warmup.",
                format_millis(overhang_s * 1e3)
            ));
        }
        if let Some(time) = blocked_time(BlockReason::InFlightCap) {
            self.invalid.push(format!(
                "The generator was the limit: its in-flight limit blocked calls for {time}; \
                 raise --max-in-flight or shorten --timeout."
            ));
        }
        if let Some(time) = blocked_time(BlockReason::Concurrency) {
            self.notes.push(format!(
                "--concurrency blocked calls for {time}, which counts toward their latency; \
                 remove it to send every call on time."
            ));
        }
        if let Some(time) = blocked_time(BlockReason::StreamLimit) {
            self.notes.push(format!(
                "The server's limit on streams blocked calls for {time}; raise --connections."
            ));
        }
        if generator.lost_connections > 0 {
            self.notes.push(format!(
                "Connections lost: {}. Calls waited {} for new ones.",
                format_count(generator.lost_connections),
                blocked_time(BlockReason::Connecting).unwrap_or_else(|| "no time".into())
            ));
        }
        for (name, stats) in &self.measurements.methods {
            let Some(stream) = &stats.stream else { continue };
            if let empty_count @ 1.. =
                stats.count_ok_statuses().saturating_sub(stream.first_message_ms.count())
            {
                let empty_count = format_count(empty_count);
                self.notes
                    .push(format!("{empty_count} calls to {name} count as OK but got no message."));
            }
        }
        if self.interrupted {
            self.notes.push("The run was interrupted.".into());
        }
    }
}
