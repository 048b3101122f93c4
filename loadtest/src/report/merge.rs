//! Merges the reports of concurrent runs one at a time, so that memory does not grow with their
//! number.

use std::collections::BTreeSet;

use super::run::{FORMAT_VERSION, Report};

/// Runs whose shortest covers less than this fraction of their combined time get a note.
const MIN_OVERLAP_FRACTION: f64 = 0.9;

pub(crate) struct ReportMerger {
    merged: Report,
    run_count: usize,
    targets: BTreeSet<String>,
    loads: BTreeSet<String>,
    shortest_load_s: f64,
}

impl ReportMerger {
    /// `started_unix_ms` is the start of the earliest run. Runs are aligned by their machines'
    /// clocks.
    pub(crate) fn new(started_unix_ms: u64) -> Self {
        let format = FORMAT_VERSION;
        Self {
            merged: Report { format, open_loop: true, started_unix_ms, ..Report::default() },
            run_count: 0,
            targets: BTreeSet::new(),
            loads: BTreeSet::new(),
            shortest_load_s: f64::INFINITY,
        }
    }

    pub(crate) fn add_report(&mut self, report: &Report) {
        let merged = &mut self.merged;
        let offset_ms = report.started_unix_ms.saturating_sub(merged.started_unix_ms);
        // Unlike threads, runs may have different servers, so an outage in any of them counts.
        let outage_start_s =
            report.measurements.unresponsive_from_s.map(|from_s| offset_ms as f64 / 1e3 + from_s);
        let outage_start_s = merged.measurements.unresponsive_from_s.or(outage_start_s);
        merged.measurements.add(&report.measurements, offset_ms.saturating_mul(1_000_000));
        merged.measurements.unresponsive_from_s = outage_start_s;
        merged.connections = merged.connections.saturating_add(report.connections);
        merged.open_loop &= report.open_loop;
        merged.interrupted |= report.interrupted;
        self.run_count += 1;
        let add_run_number = |text| format!("Run {}: {text}", self.run_count);
        merged.invalid.extend(report.invalid.iter().map(add_run_number));
        merged.notes.extend(report.notes.iter().map(add_run_number));
        self.targets.insert(report.target.clone());
        self.loads.insert(report.load.clone());
        self.shortest_load_s = self.shortest_load_s.min(report.measurements.load_s);
    }

    pub(crate) fn finish(self) -> Report {
        let mut merged = self.merged;
        merged.target = Vec::from_iter(self.targets).join("; ");
        let loads = Vec::from_iter(self.loads).join("; ");
        merged.load = format!("{} runs merged: {loads}", self.run_count);
        if self.shortest_load_s < merged.measurements.load_s * MIN_OVERLAP_FRACTION {
            let warning = "The runs did not cover the same time. Rates are averages from the first start to the last end.";
            merged.notes.push(warning.into());
        }
        merged.with_derived_fields()
    }
}
