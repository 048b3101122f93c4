//! Tests the process under `RLIMIT_NOFILE` and `RLIMIT_AS`.

use std::fs;

use raincheck_proto::lab::{lab_service_client::LabServiceClient, *};
use rustix::process::{Resource, Rlimit, getrlimit, prlimit};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::TcpStream,
    process::Command,
    task::JoinSet,
    time::{Duration, sleep, timeout},
};

use super::{LabProcess, TEST_TIMEOUT, command, read_until};

impl LabProcess {
    fn count_descriptors(&self) -> usize {
        fs::read_dir(format!("/proc/{}/fd", self.pid())).unwrap().count()
    }

    fn count_handler_threads(&self) -> usize {
        self.list_threads().iter().filter(|(name, _)| name.starts_with("rc-handler")).count()
    }

    fn limit_address_space(&self, bytes: Option<u64>) {
        let limit = Rlimit { current: bytes, ..getrlimit(Resource::As) };
        prlimit(Some(self.pid()), Resource::As, limit).unwrap();
    }
}

#[tokio::test]
async fn idle_connections_leave_descriptors_for_files_and_the_admin_port() {
    let mut command = Command::new("sh");
    command.args([
        "-c",
        r#"ulimit -n 128 && exec "$@""#,
        "sh",
        env!("CARGO_BIN_EXE_raincheck-lab"),
    ]);
    command.args(["--listen=127.0.0.1:0", "--admin=127.0.0.1:0", "--io-threads=2"]);
    let mut lab =
        LabProcess::spawn(command.stderr(std::process::Stdio::piped()).kill_on_drop(true)).await;
    lab.work(WorkRequest::default()).await.unwrap();
    let mut idle_connections = Vec::new();
    for address in [&lab.address, &lab.admin_address] {
        for _ in 0..130 {
            idle_connections.push(TcpStream::connect(address).await.unwrap());
        }
    }
    read_until(&mut lab.log, "RLIMIT_NOFILE").await;

    let mut admin_connection = TcpStream::connect(&lab.admin_address).await.unwrap();
    admin_connection.write_all(b"GET /metrics HTTP/1.0\r\n\r\n").await.unwrap();
    let mut metrics = String::new();
    timeout(TEST_TIMEOUT, admin_connection.read_to_string(&mut metrics)).await.unwrap().unwrap();
    assert!(metrics.contains("{bound=\"connections\"} 64\n"), "{metrics}");
    let descriptor_count = lab.count_descriptors();
    assert!(descriptor_count <= 96, "{descriptor_count} of 128 descriptors are open");

    lab.work(WorkRequest::default()).await.unwrap();
    // Wait until the idle connections reach the minimum age for eviction.
    sleep(Duration::from_secs(1)).await;
    let mut client = LabServiceClient::connect(format!("http://{}", lab.address)).await.unwrap();
    client.echo(EchoRequest::default()).await.unwrap();
}

#[tokio::test]
async fn handler_threads_keep_no_descriptors_open() {
    let mut lab = LabProcess::start(&["--handlers=100", "--io-threads=1"]).await;
    let has_started = async {
        while lab.count_handler_threads() < 100 {
            sleep(Duration::from_millis(10)).await;
        }
    };
    timeout(TEST_TIMEOUT, has_started).await.unwrap();
    lab.work(WorkRequest::default()).await.unwrap();
    assert!(lab.count_descriptors() < 50, "{} descriptors are open", lab.count_descriptors());
}

#[tokio::test]
async fn pool_grows_after_thread_spawn_failure() {
    // The limit leaves address space for allocations, but not for one more stack.
    const STACK_BYTES: u64 = 512 << 20;
    let mut lab =
        LabProcess::spawn(command(&[]).env("RUST_MIN_STACK", STACK_BYTES.to_string())).await;
    lab.work(WorkRequest::default()).await.unwrap();
    let status = fs::read_to_string(format!("/proc/{}/status", lab.pid())).unwrap();
    let size = status.split_once("VmSize:").unwrap().1.split_whitespace().next().unwrap();
    lab.limit_address_space(Some(size.parse::<u64>().unwrap() * 1024 + STACK_BYTES / 2));

    let thread_count = std::thread::available_parallelism().unwrap().get();
    let mut calls = JoinSet::new();
    // One call may block the I/O thread, which cannot be replaced by a new thread either.
    for _ in 0..thread_count + 2 {
        let mut client = lab.client.clone();
        let request = WorkRequest { block_micros: 60_000_000, ..Default::default() };
        calls.spawn(async move { client.work(request).await });
    }
    read_until(&mut lab.log, "cannot start more handler threads").await;
    lab.limit_address_space(getrlimit(Resource::As).current);
    lab.work(WorkRequest::default()).await.unwrap();
    let has_grown = async {
        while lab.count_handler_threads() <= thread_count {
            sleep(Duration::from_millis(10)).await;
        }
    };
    timeout(TEST_TIMEOUT, has_grown).await.unwrap();
}
