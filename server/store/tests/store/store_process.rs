//! `raincheck-store` as a child process.

use std::{ffi::OsStr, fs, path::Path, process::Stdio};

use raincheck_client::{Channel, store::Store};
use raincheck_proto::store::store_service_client::StoreServiceClient;
use rustix::process::{Pid, Signal, kill_process};
use tokio::{
    io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader},
    net::TcpStream,
    process::{Child, Command},
};

use crate::fixture::with_timeout;

pub(crate) fn create_command(directory: &Path) -> Command {
    create_command_with("--data-dir", directory)
}

pub(crate) fn create_command_with(flag: &str, storage: impl AsRef<OsStr>) -> Command {
    let mut command = create_base_command();
    command.arg(flag).arg(storage);
    command
}

pub(crate) fn create_base_command() -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_raincheck-store"));
    command.env("RAINCHECK_LISTEN", "127.0.0.1:0").env("RAINCHECK_ADMIN", "127.0.0.1:0");
    command.stderr(Stdio::piped()).kill_on_drop(true);
    command
}

/// Checks that `command` fails and prints exactly one line besides INFO logs, which contains
/// `expected`. Returns its standard error.
pub(crate) async fn assert_fails_with(command: &mut Command, expected: &str) -> String {
    let output = with_timeout(command.output()).await.unwrap();
    let error = String::from_utf8(output.stderr).unwrap();
    assert!(!output.status.success());
    let lines: Vec<_> = error.lines().filter(|line| !line.contains(" INFO ")).collect();
    assert!(matches!(lines[..], [line] if line.contains(expected)), "{error}");
    error
}

pub(crate) fn send_signal(child: &Child, signal: Signal) {
    kill_process(Pid::from_raw(child.id().unwrap() as i32).unwrap(), signal).unwrap();
}

/// A running store, which is killed on drop.
pub(crate) struct StoreProcess {
    pub(crate) address: String,
    admin: String,
    child: Child,
}

impl StoreProcess {
    pub(crate) async fn start(directory: &Path) -> Self {
        Self::spawn(&mut create_command(directory)).await
    }

    pub(crate) async fn spawn(command: &mut Command) -> Self {
        let mut child = command.spawn().unwrap();
        let mut lines = BufReader::new(child.stderr.take().unwrap()).lines();
        let (address, admin) = loop {
            let line = lines.next_line().await.unwrap().expect("the store did not start");
            match line.split_once("listening address=") {
                Some((_, rest)) => {
                    let (address, admin) = rest.split_once(" admin=").unwrap();
                    break (address.into(), admin.into());
                }
                None => eprintln!("{line}"),
            }
        };
        tokio::spawn(async move {
            while let Ok(Some(line)) = lines.next_line().await {
                eprintln!("{line}");
            }
        });
        Self { address, admin, child }
    }

    pub(crate) fn store(&self) -> Store {
        Store::new(&self.address).unwrap()
    }

    /// A client that adds no idempotency key and does not retry.
    pub(crate) fn raw_client(&self) -> StoreServiceClient<Channel> {
        StoreServiceClient::new(Channel::builder(&self.address).attempt_limit(1).build().unwrap())
    }

    /// Returns the complete HTTP response for `path` on the admin port.
    pub(crate) async fn get_admin_page(&self, path: &str) -> String {
        let mut socket = TcpStream::connect(&self.admin).await.unwrap();
        let request =
            format!("GET {path} HTTP/1.1\r\nhost: {}\r\nconnection: close\r\n\r\n", self.admin);
        socket.write_all(request.as_bytes()).await.unwrap();
        let mut response = String::new();
        with_timeout(socket.read_to_string(&mut response)).await.unwrap();
        response
    }

    pub(crate) async fn get_admin_status(&self, path: &str) -> u16 {
        self.get_admin_page(path).await.split(' ').nth(1).unwrap().parse().unwrap()
    }

    /// Returns the process's peak resident memory.
    pub(crate) fn get_peak_mebibytes(&self) -> u64 {
        let status = fs::read_to_string(format!("/proc/{}/status", self.child.id().unwrap()));
        let status = status.unwrap();
        let line = status.lines().find(|line| line.starts_with("VmHWM:")).unwrap();
        line.split_whitespace().nth(1).unwrap().parse::<u64>().unwrap() / 1024
    }

    /// Sends SIGTERM, and checks that the store drains and exits cleanly.
    pub(crate) async fn terminate(mut self) {
        send_signal(&self.child, Signal::TERM);
        assert!(self.child.wait().await.unwrap().success());
    }

    /// Sends SIGKILL.
    pub(crate) async fn kill(mut self) {
        self.child.kill().await.unwrap();
    }
}
