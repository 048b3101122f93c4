//! Tests the `raincheck-lab` process: its service, settings, signals and threads.

#[cfg(target_os = "linux")]
mod resource_limits;

use std::{fs, process::Stdio, time::Duration};

use raincheck_proto::lab::{lab_service_client::LabServiceClient, *};
use raincheck_wire::frames::{HEADERS, read_frame};
use rustix::process::{Pid, Signal, kill_process};
use tokio::{
    io::{AsyncBufReadExt, AsyncReadExt, BufReader, Lines},
    process::{Child, ChildStderr, Command},
    task::JoinHandle,
    time::{Instant, sleep, timeout},
};
use tonic::{Code, transport::Channel};

const TEST_TIMEOUT: Duration = Duration::from_secs(60);

struct LabProcess {
    child: Child,
    log: Lines<BufReader<ChildStderr>>,
    address: String,
    admin_address: String,
    client: LabServiceClient<Channel>,
}

fn command(flags: &[&str]) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_raincheck-lab"));
    command.env("RAINCHECK_LISTEN", "127.0.0.1:0").env("RAINCHECK_ADMIN", "off");
    command.args(flags).stderr(Stdio::piped()).kill_on_drop(true);
    command
}

/// Reads `log` until a line contains `pattern`, and returns the rest of that line.
async fn read_until(log: &mut Lines<BufReader<ChildStderr>>, pattern: &str) -> String {
    loop {
        let line = timeout(TEST_TIMEOUT, log.next_line()).await.unwrap().unwrap().expect(pattern);
        if let Some((_, rest)) = line.split_once(pattern) {
            return rest.into();
        }
    }
}

impl LabProcess {
    async fn start(flags: &[&str]) -> Self {
        Self::spawn(&mut command(flags)).await
    }

    async fn spawn(command: &mut Command) -> Self {
        let mut child = command.spawn().unwrap();
        let mut log = BufReader::new(child.stderr.take().unwrap()).lines();
        let fields = read_until(&mut log, "listening address=").await;
        let (address, admin_address) = fields.split_once(" admin=").unwrap_or((&fields, ""));
        let address = address.to_owned();
        let admin_address = admin_address.to_owned();
        let scheme = if address.starts_with("unix:") { "" } else { "http://" };
        let client = LabServiceClient::connect(format!("{scheme}{address}")).await.unwrap();
        Self { child, log, address, admin_address, client }
    }

    fn pid(&self) -> Pid {
        Pid::from_raw(self.child.id().unwrap() as i32).unwrap()
    }

    fn signal(&self, signal: Signal) {
        kill_process(self.pid(), signal).unwrap();
    }

    async fn work(&mut self, request: WorkRequest) -> Result<u64, Code> {
        self.client
            .work(request)
            .await
            .map(|response| response.get_ref().sequence)
            .map_err(|status| status.code())
    }

    /// Starts a `Postpone` call and waits until its handler has run. The echo is a barrier: one
    /// connection and one handler thread keep calls in order.
    async fn postpone(&mut self, name: &str, holds: u32) -> JoinHandle<Result<u64, Code>> {
        let mut client = self.client.clone();
        let request = PostponeRequest { name: name.into(), holds };
        let call = tokio::spawn(async move {
            client
                .postpone(request)
                .await
                .map(|response| response.get_ref().sequence)
                .map_err(|status| status.code())
        });
        sleep(Duration::from_millis(100)).await;
        self.client.echo(EchoRequest::default()).await.unwrap();
        call
    }

    async fn release(&mut self, name: &str, ending: Ending) -> Code {
        let request = ReleaseRequest { name: name.into(), ending: ending.into() };
        self.client.release(request).await.map_or_else(|status| status.code(), |_| Code::Ok)
    }

    /// The name and context switch counts of each thread.
    fn list_threads(&self) -> Vec<(String, String)> {
        let tasks = fs::read_dir(format!("/proc/{}/task", self.child.id().unwrap())).unwrap();
        let read = |task: &fs::DirEntry, file| fs::read_to_string(task.path().join(file)).unwrap();
        let switches =
            |status: String| status.lines().filter(|line| line.contains("ctxt")).collect();
        let mut list_threads: Vec<_> = tasks
            .flatten()
            .map(|task| (read(&task, "comm").trim().to_owned(), switches(read(&task, "status"))))
            .collect();
        list_threads.sort();
        list_threads
    }
}

#[tokio::test]
async fn deferred_responses_match_hadoop_test() {
    let mut lab = LabProcess::start(&["--handlers", "1"]).await;
    let empty_work = WorkRequest::default();
    assert_eq!((lab.work(empty_work).await, lab.work(empty_work).await), (Ok(0), Ok(1)));
    let call_a = lab.postpone("A", 1).await;
    assert_eq!(lab.work(empty_work).await, Ok(3));
    let call_b = lab.postpone("B", 2).await;
    assert!(!call_a.is_finished() && !call_b.is_finished());

    lab.release("A", Ending::Unspecified).await;
    lab.release("B", Ending::Unspecified).await;
    assert_eq!(call_a.await.unwrap(), Ok(2));
    assert_eq!(lab.work(empty_work).await, Ok(5));
    assert!(!call_b.is_finished());
    lab.release("B", Ending::Unspecified).await;
    assert_eq!(call_b.await.unwrap(), Ok(4));
    assert_eq!(lab.release("B", Ending::Unspecified).await, Code::NotFound);
}

#[tokio::test]
async fn failed_or_dropped_hold_fails_call() {
    let mut lab = LabProcess::start(&["--handlers", "1"]).await;
    for (ending, code) in [(Ending::Fail, Code::Aborted), (Ending::Drop, Code::Internal)] {
        let call = lab.postpone("A", 1).await;
        assert_eq!(lab.release("A", ending).await, Code::Ok);
        assert_eq!(call.await.unwrap(), Err(code));
    }
}

#[tokio::test]
async fn work_takes_requested_time_and_backend_is_serial() {
    let lab = LabProcess::start(&[]).await;
    let started_at = Instant::now();
    let request = WorkRequest {
        cpu_micros: 20_000,
        block_micros: 30_000,
        hold_micros: 50_000,
        backend_micros: 100_000,
    };
    let mut first_client = lab.client.clone();
    let mut second_client = lab.client.clone();
    tokio::try_join!(first_client.work(request), second_client.work(request)).unwrap();
    assert!(started_at.elapsed() >= Duration::from_millis(300));
}

#[cfg(target_os = "linux")]
#[tokio::test]
async fn threads_are_named_and_sleep_while_idle() {
    let mut lab = LabProcess::start(&["--handlers", "3", "--io-threads", "2"]).await;
    let mut idle = Vec::new();
    for _ in 0..50 {
        idle.push(LabServiceClient::connect(format!("http://{}", lab.address)).await.unwrap());
    }
    lab.work(WorkRequest::default()).await.unwrap();
    let names: Vec<_> = lab.list_threads().into_iter().map(|(name, _)| name).collect();
    let runtime_threads: Vec<_> = names.iter().filter(|name| name.starts_with("rc-")).collect();
    assert_eq!(
        runtime_threads,
        [
            "rc-critical-0",
            "rc-handler-0",
            "rc-handler-1",
            "rc-handler-2",
            "rc-io-0",
            "rc-io-1",
            "rc-log",
            "rc-monitor",
            "rc-signals",
            "rc-watchdog"
        ]
    );
    let is_idle = async || {
        let before = lab.list_threads();
        sleep(Duration::from_millis(500)).await;
        lab.list_threads() == before
    };
    timeout(TEST_TIMEOUT, async { while !is_idle().await {} }).await.expect("threads keep waking");
}

#[tokio::test]
async fn sigterm_drains_held_call_and_exits_zero() {
    let mut lab = LabProcess::start(&["--handlers", "1", "--drain-grace", "1m"]).await;
    let mut client = lab.client.clone();
    let held = tokio::spawn(async move {
        client.work(WorkRequest { hold_micros: 1_000_000, ..Default::default() }).await
    });
    sleep(Duration::from_millis(100)).await;
    assert_eq!(lab.work(WorkRequest::default()).await, Ok(1));
    lab.signal(Signal::TERM);
    held.await.unwrap().unwrap();
    assert!(lab.child.wait().await.unwrap().success());
}

#[tokio::test]
async fn reload_keeps_calls_and_rejects_invalid_file() {
    let directory = tempfile::tempdir().unwrap();
    let file = directory.path().join("lab.toml");
    fs::write(&file, "handlers = 1").unwrap();
    let mut lab = LabProcess::start(&["--config", file.to_str().unwrap()]).await;
    let held = lab.postpone("A", 1).await;

    fs::write(&file, "handlers = 2\nmax-in-flight = 1").unwrap();
    read_until(&mut lab.log, "handlers has changed, and takes effect only after a restart").await;
    assert_eq!(lab.work(WorkRequest::default()).await, Err(Code::Unavailable));

    fs::write(&file, "max-in-flight = 'many'").unwrap();
    lab.signal(Signal::HUP);
    assert!(read_until(&mut lab.log, "cannot reload settings").await.contains("lab.toml"));
    assert_eq!(lab.work(WorkRequest::default()).await, Err(Code::Unavailable));

    fs::write(
        &file,
        "log-level = 'debug'\nquota = 'rate=1/h,method=raincheck.lab.v1.LabService/Work'",
    )
    .unwrap();
    lab.signal(Signal::HUP);
    read_until(&mut lab.log, "settings reloaded").await;
    assert_eq!(lab.work(WorkRequest::default()).await, Ok(1));
    assert_eq!(lab.work(WorkRequest::default()).await, Err(Code::ResourceExhausted));
    let _logged_at_debug_level = tokio::net::TcpStream::connect(&lab.address).await.unwrap();
    read_until(&mut lab.log, "DEBUG").await;
    lab.release("A", Ending::Unspecified).await;
    assert_eq!(held.await.unwrap(), Ok(0));
}

#[tokio::test]
async fn trace_level_logs_no_credential() {
    let collector = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
    let endpoint = format!("http://{}", collector.local_addr().unwrap());
    let mut command = command(&["--log-level", "trace,h2=trace"]);
    command
        .env("OTEL_EXPORTER_OTLP_TRACES_ENDPOINT", endpoint)
        .env("OTEL_EXPORTER_OTLP_PROTOCOL", "grpc")
        .env("OTEL_EXPORTER_OTLP_HEADERS", "api-key=s3cret")
        .env("OTEL_TRACES_SAMPLER", "always_on");
    let mut lab = LabProcess::spawn(&mut command).await;
    let mut request = tonic::Request::new(EchoRequest::default());
    request.metadata_mut().insert("authorization", "Bearer s3cret".parse().unwrap());
    lab.client.echo(request).await.unwrap();
    lab.signal(Signal::TERM);

    let receive_export = async {
        let mut socket = collector.accept().await.unwrap().0;
        socket.read_exact(&mut [0; 24]).await.unwrap();
        while read_frame(&mut socket).await.unwrap().kind != HEADERS {}
    };
    let mut log = String::new();
    let mut reader = lab.log.into_inner();
    let finish = async { tokio::join!(receive_export, reader.read_to_string(&mut log)).1 };
    timeout(TEST_TIMEOUT, finish).await.unwrap().unwrap();
    assert!(log.contains("DEBUG raincheck") && !log.contains("s3cret"), "{log}");
    let mut verbose_lines =
        log.lines().filter(|line| line.contains("DEBUG") || line.contains("TRACE"));
    assert!(verbose_lines.all(|line| line.contains(" raincheck")), "{log}");
}

#[tokio::test]
async fn unix_socket_is_replaced_only_when_stale() {
    let directory = tempfile::tempdir().unwrap();
    let listen = ["--listen", &format!("unix:{}/lab.sock", directory.path().display())];
    let mut first = LabProcess::start(&listen).await;
    assert_eq!(command(&listen).output().await.unwrap().status.code(), Some(1));
    first.child.kill().await.unwrap();
    assert_eq!(LabProcess::start(&listen).await.work(WorkRequest::default()).await, Ok(0));
}

#[tokio::test]
async fn startup_failure_prints_one_line_and_sets_exit_code() {
    let lab = LabProcess::start(&[]).await;
    for (flags, code, pattern) in [
        (["--listen", &lab.address], 1, "cannot listen on 127.0.0.1"),
        (["--admin", &lab.address], 1, "--admin"),
        (["--handlers", "0"], 2, "--handlers"),
        (["--config", "missing.toml"], 2, "missing.toml"),
        (["--quota", "rate=1/s,method=no.Such"], 2, "no.Such"),
        (["--default-timeout", "0s"], 2, "default_timeout"),
    ] {
        let output = command(&flags).output().await.unwrap();
        let text = String::from_utf8(output.stderr).unwrap();
        assert_eq!((output.status.code(), text.lines().count()), (Some(code), 1), "{text}");
        assert!(text.contains(pattern), "{text}");
    }
}
