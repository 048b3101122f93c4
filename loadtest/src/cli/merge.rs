//! The `merge` subcommand.

use std::{collections::HashSet, path::PathBuf};

use anyhow::{Result, ensure};

use super::{exit::Exit, output::OutputArgs};
use crate::report::{Report, ReportMerger};

#[derive(clap::Args)]
pub(super) struct MergeArgs {
    /// The reports.
    #[arg(required = true)]
    reports: Vec<PathBuf>,
    #[command(flatten)]
    output: OutputArgs,
}

impl MergeArgs {
    /// Reads each file twice, since the earliest start must be known before the first is merged.
    /// Only the report from a pipe stays in memory between the passes.
    pub(super) fn run(&self) -> Result<Exit> {
        self.output.check_files(&self.reports)?;
        let mut identities = HashSet::new();
        let mut earliest_start = u64::MAX;
        let mut piped_reports = Vec::new();
        for path in &self.reports {
            let report = Report::read(path)?;
            let displayed_path = path.display();
            ensure!(
                report.capacity.is_none(),
                "{displayed_path} is a capacity search, which cannot be merged"
            );
            let cpu_s = report.measurements.generator.cpu_s;
            ensure!(
                identities.insert((report.started_unix_ms, report.seed, cpu_s.to_bits())),
                "{displayed_path} is a run that was already given"
            );
            earliest_start = earliest_start.min(report.started_unix_ms);
            piped_reports.push((!path.is_file()).then(|| Box::new(report)));
        }
        let mut merger = ReportMerger::new(earliest_start);
        for (path, piped_report) in self.reports.iter().zip(piped_reports) {
            match piped_report {
                Some(report) => merger.add_report(&report),
                None => merger.add_report(&Report::read(path)?),
            }
        }
        let mut merged = merger.finish();
        merged.evaluate_thresholds(&self.output.threshold)?;
        self.output.publish(merged)
    }
}
