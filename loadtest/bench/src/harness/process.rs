//! A child process and its resource usage.

use std::{
    fs,
    io::{Read, Seek},
    net::TcpStream,
    process::{Child, Command},
    thread::sleep,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, bail, ensure};

const START_TIMEOUT: Duration = Duration::from_secs(30);

/// A child process that is killed when dropped.
pub(crate) struct Process(Child);

impl Process {
    pub(crate) fn start(command: &mut Command) -> Result<Self> {
        command.spawn().map(Self).with_context(|| format!("cannot start {command:?}"))
    }

    /// Starts `command`, and waits until `address` accepts connections.
    pub(crate) fn serve(command: &mut Command, address: &str) -> Result<Self> {
        let mut log = tempfile::tempfile()?;
        let mut process = Self::start(command.stdout(log.try_clone()?).stderr(log.try_clone()?))?;
        let deadline = Instant::now() + START_TIMEOUT;
        while TcpStream::connect(address).is_err() {
            if process.0.try_wait()?.is_some() || Instant::now() > deadline {
                let mut text = String::new();
                log.rewind()?;
                log.read_to_string(&mut text)?;
                bail!("{command:?} did not start:\n{text}");
            }
            sleep(Duration::from_millis(10));
        }
        Ok(process)
    }

    pub(crate) fn id(&self) -> u32 {
        self.0.id()
    }

    /// The total user and system CPU time of all threads.
    #[expect(
        unsafe_code,
        reason = "/proc counts 10 ms ticks, up to 10% of a light load's CPU time"
    )]
    pub(crate) fn cpu_time(&self) -> Result<Duration> {
        let (process_id, mut clock_id) = (self.id().try_into()?, 0);
        let mut time = libc::timespec { tv_sec: 0, tv_nsec: 0 };
        // SAFETY: each call writes only to the local variable that it is given.
        let is_read = unsafe {
            libc::clock_getcpuclockid(process_id, &mut clock_id) == 0
                && libc::clock_gettime(clock_id, &mut time) == 0
        };
        ensure!(is_read, "cannot read the CPU clock of process {process_id}");
        Ok(Duration::new(time.tv_sec.try_into()?, time.tv_nsec.try_into()?))
    }

    /// Reads a numeric field of `/proc/PID/status`, such as `Threads`, or `VmRSS` and `VmHWM` in
    /// KiB.
    pub(crate) fn read_status_field(&self, field: &str) -> Result<f64> {
        let status = fs::read_to_string(format!("/proc/{}/status", self.0.id()))?;
        let line = status.lines().find_map(|line| line.strip_prefix(field)?.strip_prefix(':'));
        Ok(line
            .and_then(|line| line.split_whitespace().next())
            .with_context(|| format!("/proc/PID/status has no field {field}"))?
            .parse()?)
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}

/// Runs `command` and returns its standard output. Fails if its exit status is nonzero.
pub(crate) fn run_for_output(command: &mut Command) -> Result<String> {
    let output = command.output().with_context(|| format!("cannot start {command:?}"))?;
    ensure!(
        output.status.success(),
        "{command:?} failed:\n{}",
        String::from_utf8_lossy(&output.stderr)
    );
    Ok(String::from_utf8(output.stdout)?)
}
