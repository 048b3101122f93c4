pub(crate) mod mock;
pub(crate) mod shapes;

use std::{
    fs,
    future::Future,
    path::{Path, PathBuf},
    process::{Child, Command, Output, Stdio},
};

use raincheck_loadtest::report::Report;
use rustix::process::{Pid, Signal, kill_process};
use tempfile::TempDir;
use tokio::{
    net::{TcpListener, TcpStream, UnixListener},
    runtime::Runtime,
};

pub(crate) const PROTOS: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/protos");

/// A server with its own runtime. Dropping it closes every connection.
pub(crate) struct Server {
    pub(crate) address: String,
    _runtime: Runtime,
}

impl Server {
    pub(crate) fn start<F: Future<Output = ()> + Send + 'static>(
        serve: impl FnOnce(TcpListener) -> F,
    ) -> Self {
        Self::start_at("127.0.0.1:0", serve)
    }

    pub(crate) fn start_at<F: Future<Output = ()> + Send + 'static>(
        address: &str,
        serve: impl FnOnce(TcpListener) -> F,
    ) -> Self {
        let runtime = tokio::runtime::Builder::new_multi_thread()
            .worker_threads(1)
            .enable_all()
            .build()
            .unwrap();
        let listener = runtime.block_on(TcpListener::bind(address)).unwrap();
        let address = listener.local_addr().unwrap().to_string();
        runtime.spawn(serve(listener));
        Self { address, _runtime: runtime }
    }
}

/// Exposes a server on a Unix socket. Unlike a port, the path cannot be taken by another test
/// during a restart. Dropping the proxy closes every connection.
pub(crate) struct UnixSocketProxy {
    _runtime: Runtime,
}

impl UnixSocketProxy {
    pub(crate) fn start(path: &Path, server: &Server) -> Self {
        let _ = fs::remove_file(path);
        let runtime = Runtime::new().unwrap();
        let address = server.address.clone();
        let listener = runtime.block_on(async { UnixListener::bind(path) }).unwrap();
        runtime.spawn(async move {
            while let Ok((mut client, _)) = listener.accept().await {
                let mut server = TcpStream::connect(&address).await.unwrap();
                tokio::spawn(async move {
                    tokio::io::copy_bidirectional(&mut client, &mut server).await
                });
            }
        });
        Self { _runtime: runtime }
    }
}

/// A temporary working directory for the binary.
pub(crate) struct TestDirectory(TempDir);

pub(crate) struct CommandOutput {
    pub(crate) code: i32,
    pub(crate) stdout: String,
    pub(crate) stderr: String,
}

impl From<Output> for CommandOutput {
    fn from(output: Output) -> Self {
        let stdout = String::from_utf8(output.stdout).unwrap();
        let stderr = String::from_utf8(output.stderr).unwrap();
        Self { code: output.status.code().unwrap(), stdout, stderr }
    }
}

/// A running `raincheck-load` process.
pub(crate) struct LoadProcess(pub(crate) Child);

impl LoadProcess {
    pub(crate) fn send_signal(&self, signal: Signal) {
        kill_process(Pid::from_child(&self.0), signal).unwrap();
    }

    /// Waits for the process to exit, for at most a minute.
    pub(crate) fn wait_for_exit(mut self) -> CommandOutput {
        wait_until(|| self.0.try_wait().unwrap().is_some());
        self.0.wait_with_output().unwrap().into()
    }
}

impl TestDirectory {
    /// Creates a directory with a copy of each file in `tests/protos`.
    pub(crate) fn new() -> Self {
        let directory = Self(tempfile::tempdir().unwrap());
        for entry in fs::read_dir(PROTOS).unwrap().map(Result::unwrap) {
            fs::copy(entry.path(), directory.0.path().join(entry.file_name())).unwrap();
        }
        directory
    }

    pub(crate) fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    pub(crate) fn write(&self, name: &str, content: impl AsRef<[u8]>) {
        fs::create_dir_all(self.path(name).parent().unwrap()).unwrap();
        fs::write(self.path(name), content).unwrap();
    }

    pub(crate) fn read(&self, name: &str) -> String {
        fs::read_to_string(self.path(name)).unwrap()
    }

    /// `line` is split as a shell would split it, with single quotes only.
    pub(crate) fn build_command(&self, line: &str) -> Command {
        let mut command = Command::new(env!("CARGO_BIN_EXE_raincheck-load"));
        for (index, part) in line.split('\'').enumerate() {
            if index % 2 == 1 {
                command.arg(part)
            } else {
                command.args(part.split_whitespace())
            };
        }
        command.current_dir(self.0.path());
        command
    }

    pub(crate) fn run(&self, line: &str) -> CommandOutput {
        self.build_command(line).output().unwrap().into()
    }

    pub(crate) fn spawn(&self, line: &str) -> LoadProcess {
        LoadProcess(
            self.build_command(line).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap(),
        )
    }

    /// Builds the arguments for a run against `server`. Lag is tolerated, since the machine may be
    /// busy.
    pub(crate) fn build_arguments(server: &Server, flags: &str) -> String {
        format!("{} --proto shapes.proto --max-lag 1h --json report.json {flags}", server.address)
    }

    /// Like `build_arguments`, but through a proxy on `socket`, so that a test can cause an outage.
    pub(crate) fn build_proxied_arguments(
        &self,
        server: &Server,
        flags: &str,
    ) -> (UnixSocketProxy, String) {
        let line = Self::build_arguments(server, flags).replacen(&server.address, "unix:socket", 1);
        (UnixSocketProxy::start(&self.path("socket"), server), line)
    }

    /// Runs a load that must end with the exit code `code`.
    pub(crate) fn run_load(&self, server: &Server, flags: &str, code: i32) -> Report {
        let output = self.run(&Self::build_arguments(server, flags));
        assert_eq!(output.code, code, "{}{}", output.stdout, output.stderr);
        self.read_report()
    }

    /// Reads the last report, and asserts that its totals are consistent.
    pub(crate) fn read_report(&self) -> Report {
        let report = Report::read(&self.path("report.json")).unwrap();
        let calls = report.total.calls;
        let intervals = &report.measurements.timeline.intervals;
        assert_eq!(calls.planned, calls.ok + calls.failed + calls.unsent);
        assert_eq!(
            calls.planned,
            intervals.iter().map(|interval| interval.calls.planned).sum::<u64>()
        );
        assert_eq!(calls.ok + calls.failed, report.total.statuses.values().sum::<u64>());
        assert_eq!(calls.ok + calls.failed, report.total.latency_ms.count());
        report
    }
}

/// Planned, OK, failed and unsent calls.
pub(crate) fn get_call_counts(report: &Report) -> [u64; 4] {
    let calls = report.total.calls;
    [calls.planned, calls.ok, calls.failed, calls.unsent]
}

/// Polls `condition` until it is true, for at most a minute.
pub(crate) fn wait_until(mut condition: impl FnMut() -> bool) {
    for _ in 0..6000 {
        if condition() {
            return;
        }
        std::thread::sleep(std::time::Duration::from_millis(10));
    }
    panic!("the condition was not met within 60 s");
}
