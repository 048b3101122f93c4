use std::{
    collections::BTreeMap,
    fs::{self, OpenOptions},
    io::{self, Write},
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, ensure};

use super::exit::Exit;
use crate::{
    report::{Report, Threshold},
    view,
};

#[derive(clap::Args)]
#[command(next_help_heading = "Results")]
pub(super) struct OutputArgs {
    /// Write the report as JSON; - for standard output
    #[arg(long, value_name = "FILE")]
    json: Option<PathBuf>,
    /// Write the report as HTML with charts; - for standard output
    #[arg(long, value_name = "FILE")]
    html: Option<PathBuf>,
    /// Write the thresholds and checks as JUnit XML; - for standard output
    #[arg(long, value_name = "FILE")]
    junit: Option<PathBuf>,
    /// A limit to meet, like 'p99<50ms', 'errors<1%', 'goodput>1000' or 'Get:p50<2ms'
    #[arg(long, value_name = "LIMIT", value_delimiter = ',')]
    pub(super) threshold: Vec<Threshold>,
    /// A title for the report
    #[arg(long)]
    pub(super) name: Option<String>,
    /// The format of --output [default: summary]
    #[arg(short = 'O', long, value_name = "FORMAT")]
    format: Option<Format>,
    /// Write the report in the --format to this file [default: standard output]
    #[arg(short, long, value_name = "FILE")]
    output: Option<PathBuf>,
    /// Labels for the report, as a JSON object of strings
    #[arg(long, value_name = "JSON", value_parser = |json: &str| serde_json::from_str::<Tags>(json))]
    tags: Option<Tags>,
}

type Tags = BTreeMap<String, String>;

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
enum Format {
    Summary,
    #[value(alias = "pretty")]
    Json,
    Html,
}

impl OutputArgs {
    /// Whether the flags request results, which a script may rely on.
    pub(super) fn expects_report(&self) -> bool {
        self.list_files().iter_paths().next().is_some() || !self.threshold.is_empty()
    }

    /// Verifies before the run that each report file is writable and is not one of `inputs`.
    pub(super) fn check_files(&self, inputs: &[PathBuf]) -> Result<()> {
        self.list_files().check(inputs)
    }

    pub(super) fn publish(&self, mut report: Report) -> Result<Exit> {
        report.name = self.name.clone();
        report.tags = self.tags.clone().unwrap_or_default();
        let summary = view::summary::render(&report);
        let render_json = || Ok(serde_json::to_string_pretty(&report)? + "\n");
        let render_html = || Ok(view::html::render(&report));
        let render_junit = || view::junit::render(&report, &summary);
        let render_output = || match self.format {
            None | Some(Format::Summary) => Ok(summary.clone()),
            Some(Format::Json) => render_json(),
            Some(Format::Html) => render_html(),
        };
        self.list_files()
            .write([&render_json, &render_html, &render_junit, &render_output], &summary)?;
        Ok(match report {
            _ if report.interrupted => Exit::Interrupted,
            _ if !report.invalid.is_empty() => Exit::InvalidRun,
            _ if !report.meets_thresholds() => Exit::ThresholdFailed,
            _ => Exit::Success,
        })
    }

    fn list_files(&self) -> ReportFiles<'_, 4> {
        let default_output =
            self.format.filter(|it| *it != Format::Summary).map(|_| Path::new("-"));
        ReportFiles([
            ("--json", self.json.as_deref()),
            ("--html", self.html.as_deref()),
            ("--junit", self.junit.as_deref()),
            ("--output", self.output.as_deref().or(default_output)),
        ])
    }
}

/// The flags that name a command's report files, each with its value.
pub(super) struct ReportFiles<'a, const N: usize>(pub(super) [(&'static str, Option<&'a Path>); N]);

impl<const N: usize> ReportFiles<'_, N> {
    fn iter_paths(&self) -> impl Iterator<Item = &Path> {
        self.0.iter().filter_map(|(_, path)| *path)
    }

    /// Verifies that the files are distinct and writable, and that none is one of `inputs`.
    pub(super) fn check(&self, inputs: &[PathBuf]) -> Result<()> {
        for (index, (flag, path)) in self.0.iter().enumerate() {
            for (other_flag, other_path) in &self.0[index + 1..] {
                ensure!(
                    path.is_none() || path != other_path,
                    "{flag} and {other_flag} name the same file"
                );
            }
        }
        for path in self.iter_paths().filter(|path| !is_stdout(path)) {
            let existing = path.canonicalize().ok();
            let displayed_path = path.display();
            let is_input = inputs
                .iter()
                .any(|input| existing.is_some() && input.canonicalize().ok() == existing);
            ensure!(
                !is_input,
                "{displayed_path} is also an input; write the report to another file"
            );
            // Opening a FIFO would block until it has a reader, and closing it would signal end of
            // file.
            if existing.is_none() && !path.is_symlink() || path.is_file() || path.is_dir() {
                OpenOptions::new()
                    .append(true)
                    .create(true)
                    .open(path)
                    .with_context(|| format!("cannot write {displayed_path}"))?;
                if existing.is_none() {
                    fs::remove_file(path)?;
                }
            }
        }
        Ok(())
    }

    /// Writes each file with its renderer, even if another fails. `summary` goes to standard
    /// output, or to standard error if a report does.
    pub(super) fn write(
        &self,
        renderers: [&dyn Fn() -> Result<String>; N],
        summary: &str,
    ) -> Result<()> {
        let results: Vec<_> = (self.0.iter().zip(renderers))
            .filter_map(|((_, path), render)| path.map(|path| write(path, &render()?)))
            .collect();
        if self.iter_paths().any(is_stdout) {
            warn(summary.trim_end());
        } else {
            print(summary)?;
        }
        results.into_iter().collect()
    }
}

fn is_stdout(path: &Path) -> bool {
    path == Path::new("-")
}

fn write(path: &Path, text: &str) -> Result<()> {
    if is_stdout(path) {
        return print(text);
    }
    fs::write(path, text).with_context(|| format!("cannot write {}", path.display()))
}

/// Writes to standard output, and ignores a broken pipe.
pub(super) fn print(text: &str) -> Result<()> {
    match io::stdout().write_all(text.as_bytes()) {
        Err(error) if error.kind() != io::ErrorKind::BrokenPipe => Err(error.into()),
        _ => Ok(()),
    }
}

/// Writes a line to standard error, and ignores write errors.
pub(super) fn warn(line: &str) {
    let _ = writeln!(io::stderr(), "{line}");
}
