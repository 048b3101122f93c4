//! Runs `raincheck-load` and reads its JSON report.

use std::{
    fs,
    process::{Child, Command, Stdio},
};

use anyhow::Result;
use raincheck_loadtest::report::Report;
use raincheck_proto::lab::FILE_DESCRIPTOR_SET;

use super::bench::{Bench, Server};

/// A running `raincheck-load`, which is killed when dropped.
pub(crate) struct LoadGenerator {
    pub(crate) child: Child,
    report: tempfile::NamedTempFile,
}

impl LoadGenerator {
    /// Starts calling the lab's `method` with the request `data`.
    pub(crate) fn start(
        bench: &Bench,
        address: &str,
        method: &str,
        data: &str,
        flags: &str,
    ) -> Result<Self> {
        let schema = bench.temporary_directory().join("lab.binpb");
        if !schema.exists() {
            fs::write(&schema, FILE_DESCRIPTOR_SET)?;
        }
        let mut command = bench.command_on_load_core(bench.binary_path("raincheck-load"));
        command.args([address, "--data", data]).args(flags.split_whitespace());
        command.arg(format!("--call=raincheck.lab.v1.LabService/{method}"));
        Self::spawn(bench, command.arg("--protoset").arg(schema))
    }

    /// Spawns `command`, a `raincheck-load` invocation, with flags added that write the report.
    pub(crate) fn spawn(bench: &Bench, command: &mut Command) -> Result<Self> {
        let report = tempfile::NamedTempFile::new_in(bench.temporary_directory())?;
        command.args(["--quiet", "--json"]).arg(report.path());
        Ok(Self { child: command.stdout(Stdio::null()).spawn()?, report })
    }

    /// Runs to completion, and prints a warning if the generator was the bottleneck.
    pub(crate) fn run(
        bench: &Bench,
        server: &Server,
        method: &str,
        data: &str,
        flags: &str,
    ) -> Result<Report> {
        let report = Self::start(bench, &server.address, method, data, flags)?.finish()?;
        report.invalid.iter().for_each(|reason| eprintln!("under `{flags}`: {reason}"));
        Ok(report)
    }

    pub(crate) fn finish(mut self) -> Result<Report> {
        self.child.wait()?;
        Report::read(self.report.path())
    }
}

impl Drop for LoadGenerator {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}
