//! The state of a benchmark run: core assignment, directories, server startup and repeated rounds.

use std::{
    env,
    ffi::OsStr,
    net::TcpListener,
    path::{Path, PathBuf},
    process::Command,
    thread,
    time::Duration,
};

use anyhow::{Context, Result, bail, ensure};
use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};
use tempfile::TempDir;

use super::process::Process;

/// The servers that `peers/build.sh` builds and [`Bench::serve`] can start.
const PEERS: [&str; 1] = ["ntex-grpc"];

#[derive(clap::Args)]
pub(crate) struct Options {
    /// How often to repeat each measurement. The median is reported
    #[arg(long, default_value_t = 3, value_parser = clap::value_parser!(u16).range(1..))]
    rounds: u16,
    /// Measure only the servers whose command line contains TEXT, in `echo`, `echo-light`, `idle`
    /// and `tiny-overload`. Repeatable
    #[arg(long = "server", value_name = "TEXT")]
    server_filters: Vec<String>,
    /// The length of one measurement of Echo, after its warm-up
    #[arg(long, default_value = "1s", value_parser = humantime::parse_duration)]
    duration: Duration,
    /// The directory that `peers/build.sh` has built other projects' servers into
    #[arg(long, value_name = "DIR", env = "RAINCHECK_BENCH_PEERS")]
    peers: Option<PathBuf>,
    /// The output directory for charts [default: this binary's directory]
    #[arg(long, value_name = "DIR")]
    pictures: Option<PathBuf>,
}

pub(crate) struct Bench {
    pub(crate) rounds: u16,
    server_filters: Vec<String>,
    pub(crate) measurement_duration: Duration,
    peer_directory: Option<PathBuf>,
    server_core: usize,
    load_core: usize,
    /// In the build directory, because the system's temporary directory may be a tmpfs, where fsync
    /// is free.
    temporary_directory: TempDir,
    binary_directory: PathBuf,
    pub(super) chart_directory: PathBuf,
}

/// A running server and its `HOST:PORT`.
pub(crate) struct Server {
    pub(crate) process: Process,
    pub(crate) address: String,
}

impl Bench {
    pub(crate) fn new(options: Options) -> Result<Self> {
        ensure!(!options.duration.is_zero(), "--duration must be positive, got 0s");
        let allowed = sched_getaffinity(None)?;
        let mut cores = (0..CpuSet::MAX_CPU).filter(|core| allowed.is_set(*core));
        let (Some(server_core), Some(load_core)) = (cores.next(), cores.next_back()) else {
            bail!("benchmarks need two cores: one for the server and one for the load");
        };
        let binary_directory = env::current_exe()?
            .parent()
            .context("the executable has no parent directory")?
            .to_owned();
        let chart_directory = options.pictures.unwrap_or_else(|| binary_directory.clone());
        ensure!(
            chart_directory.is_dir(),
            "--pictures {} is not a directory",
            chart_directory.display()
        );
        let temporary_directory = TempDir::new_in(&binary_directory)?;
        Ok(Self {
            rounds: options.rounds,
            server_filters: options.server_filters,
            measurement_duration: options.duration,
            peer_directory: options.peers,
            server_core,
            load_core,
            temporary_directory,
            binary_directory,
            chart_directory,
        })
    }

    /// A directory that is removed at the end of the run.
    pub(crate) fn temporary_directory(&self) -> &Path {
        self.temporary_directory.path()
    }

    /// The path of the workspace binary `name`.
    pub(crate) fn binary_path(&self, name: &str) -> PathBuf {
        self.binary_directory.join(name)
    }

    pub(crate) fn get_peer_directory(&self) -> Result<&Path> {
        let directory = self.peer_directory.as_deref();
        directory.context("run `loadtest/bench/peers/build.sh DIR`, and pass `--peers DIR`")
    }

    pub(crate) fn command_on_server_core(&self, program: impl AsRef<OsStr>) -> Command {
        pinned_command(self.server_core, program.as_ref())
    }

    pub(crate) fn load_core(&self) -> CpuSet {
        let mut cores = CpuSet::new();
        cores.set(self.load_core);
        cores
    }

    pub(crate) fn command_on_load_core(&self, program: impl AsRef<OsStr>) -> Command {
        pinned_command(self.load_core, program.as_ref())
    }

    /// Runs `generate_load` on a thread that is pinned to the load's core.
    pub(crate) fn run_on_load_core<T: Send>(
        &self,
        generate_load: impl FnOnce() -> Result<T> + Send,
    ) -> Result<T> {
        thread::scope(|scope| {
            let thread = scope.spawn(|| {
                sched_setaffinity(None, &self.load_core())?;
                generate_load()
            });
            thread.join().expect("the load generator's thread panicked")
        })
    }

    /// Starts a server from a command line such as `NAME=1 raincheck-lab --queue 4`.
    pub(crate) fn serve(&self, command_line: &str) -> Result<Server> {
        let variables = command_line.split_whitespace().map_while(|word| word.split_once('='));
        let mut words = command_line.split_whitespace().skip(variables.clone().count());
        let name = words.next().context("the command line names no binary")?;
        let mut command = self.command_on_server_core(if PEERS.contains(&name) {
            self.get_peer_directory()?.join(name)
        } else {
            self.binary_path(name)
        });
        command.args(words).envs(variables);
        self.listen(command)
    }

    /// Starts `command` with `--listen` set to a free address.
    pub(crate) fn listen(&self, mut command: Command) -> Result<Server> {
        let address = find_free_address()?;
        command.args(["--listen", &address]).env("RAINCHECK_ADMIN", "127.0.0.1:0");
        Ok(Server { process: Process::serve(&mut command, &address)?, address })
    }

    /// Returns the command lines that `--server` selects. Without `--peers` it omits the peers.
    pub(crate) fn select_servers<'a>(&self, command_lines: &[&'a str]) -> Result<Vec<&'a str>> {
        let filters = &self.server_filters;
        let mut selected = command_lines.to_vec();
        selected
            .retain(|line| filters.is_empty() || filters.iter().any(|text| line.contains(text)));
        if let Err(error) = self.get_peer_directory() {
            for peer in selected.extract_if(.., |line| PEERS.contains(line)) {
                eprintln!("{peer} is omitted: {error}");
            }
        }
        ensure!(!selected.is_empty(), "--server {filters:?} selects none of {command_lines:?}");
        Ok(selected)
    }

    /// Returns the median sample of each selected server, which is started anew for every round.
    pub(crate) fn measure_servers<'a, T>(
        &self,
        command_lines: &[&'a str],
        mut measure: impl FnMut(&Server) -> Result<T>,
        sort_key: impl Fn(&T) -> f64,
    ) -> Result<Vec<(&'a str, T)>> {
        let selected = self.select_servers(command_lines)?;
        let measure =
            |line: &&str| measure(&self.serve(line)?).context(format!("measuring {line}"));
        let medians = self.collect_medians(&selected, measure, sort_key)?;
        Ok(selected.into_iter().zip(medians).collect())
    }

    /// Returns each case's median. The cases are interleaved in every round, so that machine noise
    /// affects them equally.
    pub(crate) fn measure_medians<C, const N: usize>(
        &self,
        cases: &[C; N],
        measure: impl FnMut(&C) -> Result<f64>,
    ) -> Result<[f64; N]> {
        self.measure_medians_by(cases, measure, |sample| *sample)
    }

    /// Like [`Self::measure_medians`] for compound samples: returns the sample with the median
    /// `sort_key`.
    pub(crate) fn measure_medians_by<C, T, const N: usize>(
        &self,
        cases: &[C; N],
        measure: impl FnMut(&C) -> Result<T>,
        sort_key: impl Fn(&T) -> f64,
    ) -> Result<[T; N]> {
        let medians = self.collect_medians(cases, measure, sort_key)?;
        Ok(medians.try_into().unwrap_or_else(|_| unreachable!("each case has one median")))
    }

    fn collect_medians<C, T>(
        &self,
        cases: &[C],
        mut measure: impl FnMut(&C) -> Result<T>,
        sort_key: impl Fn(&T) -> f64,
    ) -> Result<Vec<T>> {
        let mut samples: Vec<_> = cases.iter().map(|_| Vec::new()).collect();
        for _ in 0..self.rounds {
            for (case, samples) in cases.iter().zip(&mut samples) {
                samples.push(measure(case)?);
            }
        }
        let medians = samples.into_iter().map(|mut samples| {
            samples.sort_by(|left, right| sort_key(left).total_cmp(&sort_key(right)));
            samples.swap_remove(samples.len() / 2)
        });
        Ok(medians.collect())
    }
}

/// Returns an unused loopback `HOST:PORT`.
pub(crate) fn find_free_address() -> Result<String> {
    Ok(TcpListener::bind("127.0.0.1:0")?.local_addr()?.to_string())
}

fn pinned_command(core: usize, program: &OsStr) -> Command {
    let mut command = Command::new("taskset");
    command.args(["--cpu-list", &core.to_string()]).arg(program);
    command
}
