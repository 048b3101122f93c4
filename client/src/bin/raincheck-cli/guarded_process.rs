//! A command that must not outlive its lock.
//!
//! Without a controlling terminal it gets its own process group, so that signals also reach its
//! descendants. With one it stays in this process's group, since another group could not read the
//! terminal. A second process, the guard, kills it if this process dies.

use std::{
    env,
    fs::File,
    io::{self, Write},
    os::unix::process::CommandExt,
    process::{Child, Command, ExitStatus, Stdio},
    time::Duration,
};

use rustix::process::{Pid, Signal, kill_process, kill_process_group, test_kill_process_group};
use tokio::time::{sleep, timeout};

const EXIT_POLL_INTERVAL: Duration = Duration::from_millis(5);

pub(crate) struct GuardedProcess {
    child: Child,
    is_group_leader: bool,
    _guard: Guard,
}

/// Dropping it stops the guard before its standard input closes, so the guard kills nothing.
struct Guard(Child);

impl GuardedProcess {
    pub(crate) fn spawn(command: &mut Command) -> io::Result<Self> {
        let is_group_leader = File::open("/dev/tty").is_err();
        let mut guard_command = Command::new(env::current_exe()?);
        guard_command.arg("lock-guard").args(is_group_leader.then_some("--group"));
        guard_command.stdin(Stdio::piped()).stdout(Stdio::null()).process_group(0);
        let guard = Guard(guard_command.spawn()?);
        if is_group_leader {
            command.process_group(0);
        }
        let child = command.spawn()?;
        if let Some(mut stdin) = guard.0.stdin.as_ref() {
            // This fails only if the guard was killed, which is no reason to stop the command.
            let _ = stdin.write_all(child.id().to_string().as_bytes());
        }
        Ok(Self { child, is_group_leader, _guard: guard })
    }

    pub(crate) fn try_wait(&mut self) -> io::Result<Option<ExitStatus>> {
        self.child.try_wait()
    }

    /// The process must not have been reaped, since its id could have been reused.
    pub(crate) fn send_signal(&self, signal: Signal) {
        send_signal(Pid::from_child(&self.child), self.is_group_leader, signal);
    }

    /// Sends SIGTERM, and SIGKILL to whatever still runs after `grace_period`.
    pub(crate) async fn terminate(mut self, grace_period: Duration) {
        self.send_signal(Signal::TERM);
        let wait_for_exit = async {
            while self.is_running() {
                sleep(EXIT_POLL_INTERVAL).await;
            }
        };
        if timeout(grace_period, wait_for_exit).await.is_err() {
            self.send_signal(Signal::KILL);
            let _ = self.child.wait();
        }
    }

    /// Whether the process, or any member of its group, exists. Either reserves its id.
    fn is_running(&mut self) -> bool {
        matches!(self.child.try_wait(), Ok(None))
            || self.is_group_leader && test_kill_process_group(Pid::from_child(&self.child)).is_ok()
    }
}

impl Drop for Guard {
    fn drop(&mut self) {
        let _ = self.0.kill().and_then(|()| self.0.wait());
    }
}

/// Runs the guard: reads a process id from standard input, and kills it when that input ends.
pub(crate) fn run_guard(is_group_leader: bool) {
    let input = io::read_to_string(io::stdin()).unwrap_or_default();
    // As a group, the id 1 would select every process.
    if let Some(pid) = input.parse().ok().filter(|id| *id > 1).and_then(Pid::from_raw) {
        send_signal(pid, is_group_leader, Signal::KILL);
    }
}

fn send_signal(pid: Pid, is_group_leader: bool, signal: Signal) {
    let _ = match is_group_leader {
        true => kill_process_group(pid, signal),
        false => kill_process(pid, signal),
    };
}
