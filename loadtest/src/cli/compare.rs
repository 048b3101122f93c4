//! The `compare` subcommand.

use std::path::PathBuf;

use anyhow::Result;

use super::{exit::Exit, output::ReportFiles};
use crate::{
    report::{RegressionLimit, Report},
    view,
};

#[derive(clap::Args)]
pub(super) struct CompareArgs {
    /// The report to compare against
    before: PathBuf,
    /// The newer report
    after: PathBuf,
    /// Exit with 1 if errors, goodput or latency worsen by more than this, like 10%
    #[arg(long, value_name = "PERCENT")]
    max_regression: Option<RegressionLimit>,
    /// Write the results of --max-regression as JUnit XML; - for standard output
    #[arg(long, value_name = "FILE", requires = "max_regression")]
    junit: Option<PathBuf>,
}

impl CompareArgs {
    pub(super) fn run(&self) -> Result<Exit> {
        let files = ReportFiles([("--junit", self.junit.as_deref())]);
        files.check(&[self.before.clone(), self.after.clone()])?;
        let before = Report::read(&self.before)?;
        let after = Report::read(&self.after)?;
        let results = self.max_regression.map(|limit| limit.evaluate(&before, &after));
        let results = results.unwrap_or_default();
        let summary = view::compare::render(&before, &after, &results);
        let render_junit = || view::junit::render_comparison(&before, &after, &results, &summary);
        files.write([&render_junit], &summary)?;
        // A partial run can be shown, but cannot pass a regression limit.
        let is_unusable = |report: &Report| {
            !report.invalid.is_empty() || report.interrupted && self.max_regression.is_some()
        };
        Ok(if is_unusable(&before) || is_unusable(&after) {
            Exit::InvalidRun
        } else if results.iter().any(|result| !result.passed) {
            Exit::ThresholdFailed
        } else {
            Exit::Success
        })
    }
}
