//! `raincheck-cli` against a real store.

use std::{process::Stdio, time::Duration};

use raincheck_store::{Settings, engine::Embedded};
use rustix::process::{Pid, Signal, kill_process};
use tempfile::TempDir;
use tokio::{
    io::{AsyncBufReadExt, AsyncWriteExt, BufReader, Lines},
    net::{TcpListener, TcpSocket},
    process::{Child, ChildStdout, Command},
    time::{sleep, timeout},
};
use tokio_stream::wrappers::TcpListenerStream;

struct CliFixture {
    server: String,
    directory: TempDir,
}

#[derive(Debug)]
struct CommandOutput {
    exit_code: i32,
    stdout: Vec<u8>,
    stderr: String,
}

impl CliFixture {
    async fn start() -> Self {
        let directory = tempfile::tempdir().unwrap();
        let engine = Embedded::open(directory.path().join("data")).unwrap();
        let server =
            raincheck_store::add_to(raincheck::Server::builder(), engine, Settings::default());
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let address = listener.local_addr().unwrap();
        let incoming = TcpListenerStream::new(listener);
        tokio::spawn(
            server.unwrap().serve_with_incoming_shutdown(incoming, std::future::pending()),
        );
        Self { server: address.to_string(), directory }
    }

    async fn run_with_input(&self, input: &[u8], command_line: &str) -> CommandOutput {
        let mut command = Command::new(env!("CARGO_BIN_EXE_raincheck-cli"));
        command
            .args(command_line.split(' '))
            .env("RAINCHECK_SERVER", &self.server)
            .current_dir(&self.directory);
        command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
        let mut child = command.kill_on_drop(true).spawn().unwrap();
        child.stdin.take().unwrap().write_all(input).await.unwrap();
        let output = child.wait_with_output().await.unwrap();
        let stderr = String::from_utf8(output.stderr).unwrap();
        CommandOutput { exit_code: output.status.code().unwrap(), stdout: output.stdout, stderr }
    }

    fn spawn(&self, arguments: &[&str]) -> (Child, Lines<BufReader<ChildStdout>>) {
        let mut command = Command::new(env!("CARGO_BIN_EXE_raincheck-cli"));
        command.args(arguments).env("RAINCHECK_SERVER", &self.server).stdout(Stdio::piped());
        let mut child = command.kill_on_drop(true).spawn().unwrap();
        let lines = BufReader::new(child.stdout.take().unwrap()).lines();
        (child, lines)
    }

    async fn assert_prints(&self, command_line: &str, expected: &str) {
        let result = self.run_with_input(b"", command_line).await;
        let output = str::from_utf8(&result.stdout).unwrap();
        assert_eq!(
            (result.exit_code, output, &*result.stderr),
            (0, expected, ""),
            "{command_line}"
        );
    }

    /// Runs a command that prints a revision.
    async fn get_revision(&self, command_line: &str) -> u64 {
        str::from_utf8(&self.run_with_input(b"", command_line).await.stdout)
            .unwrap()
            .trim()
            .parse()
            .unwrap()
    }

    async fn assert_fails(&self, command_line: &str, code: i32, expected: &str) {
        let result = self.run_with_input(b"", command_line).await;
        assert!(
            result.exit_code == code
                && result.stdout.is_empty()
                && result.stderr.contains(expected),
            "{result:?}"
        );
    }
}

#[tokio::test]
async fn put_preserves_bytes_from_argument_file_or_stdin() {
    let cli = CliFixture::start().await;
    cli.get_revision("put a -5").await;
    cli.assert_prints("get a", "-5").await;

    let bytes = b"\xef\xbb\xbf\0\xff\r\n";
    std::fs::write(cli.directory.path().join("value"), bytes).unwrap();
    for (input, command_line) in
        [(&b""[..], "put b --file value"), (bytes, "put b"), (bytes, "put b --file -")]
    {
        assert_eq!(cli.run_with_input(input, command_line).await.exit_code, 0);
        assert_eq!(cli.run_with_input(b"", "get b").await.stdout, bytes);
        cli.assert_prints("delete b", "").await;
    }
    cli.assert_fails("put b --file missing", 2, "cannot read missing: No such file").await;
    cli.assert_fails(
        "put b --file /dev/zero",
        2,
        "exceeds the maximum value size of 1048576 bytes",
    )
    .await;
}

#[tokio::test]
async fn list_escapes_entries_to_one_line_each() {
    let cli = CliFixture::start().await;
    let first = cli.get_revision("put other 1").await;
    let second = first + 1;
    let third = first + 2;
    cli.run_with_input(b"two\nlines\\n\x1b\xff", "put dir/a\tb").await;
    cli.assert_prints("put dir/é plain --json", &format!("{{\"revision\":{third}}}\n")).await;
    cli.assert_prints("list dir/", "dir/a\\tb\ttwo\\nlines\\\\n\\u{1b}\\xff\ndir/é\tplain\n").await;
    cli.assert_prints("list --keys-only --limit 2", "dir/a\\tb\ndir/é\n").await;
    let json = format!(
        "{{\"key\":\"dir/a\\tb\",\"revision\":{second},\"value_base64\":\"dHdvCmxpbmVzXG4b/w==\"}}\n\
         {{\"key\":\"dir/é\",\"revision\":{third},\"value\":\"plain\"}}\n"
    );
    cli.assert_prints("--json list dir/", &json).await;
}

#[tokio::test]
async fn list_escapes_bidi_controls() {
    let cli = CliFixture::start().await;
    cli.get_revision("put a\u{202e}b \u{2066}").await;
    cli.assert_prints("list", "a\\u{202e}b\t\\u{2066}\n").await;
}

#[tokio::test]
async fn interrupted_export_leaves_no_file() {
    let unresponsive = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let directory = tempfile::tempdir().unwrap();
    let count_files = || directory.path().read_dir().unwrap().count();
    for signal in [Signal::TERM, Signal::INT] {
        let mut command = Command::new(env!("CARGO_BIN_EXE_raincheck-cli"));
        command.args(["export", "backup", "--timeout=60s", "--server"]);
        command.arg(unresponsive.local_addr().unwrap().to_string()).current_dir(&directory);
        let child = command.stderr(Stdio::piped()).kill_on_drop(true).spawn().unwrap();
        let wait_for_temporary_file = async {
            while count_files() == 0 {
                sleep(Duration::from_millis(2)).await;
            }
        };
        timeout(Duration::from_secs(30), wait_for_temporary_file).await.unwrap();
        kill_process(Pid::from_raw(child.id().unwrap() as i32).unwrap(), signal).unwrap();
        let output = child.wait_with_output().await.unwrap();
        assert_eq!((&output.stderr[..], count_files()), (&b"raincheck-cli: interrupted\n"[..], 0));
    }
}

#[tokio::test]
async fn list_fetches_all_pages() {
    let cli = CliFixture::start().await;
    let store = raincheck_client::store::Store::new(&cli.server).unwrap();
    futures_util::future::try_join_all((0..1200).map(|index| store.put(format!("{index:04}"), "")))
        .await
        .unwrap();
    let format_keys = |count| (0..count).map(|index| format!("{index:04}\n")).collect::<String>();
    cli.assert_prints("list --keys-only", &format_keys(1200)).await;
    cli.assert_prints("list --keys-only --limit 1001", &format_keys(1001)).await;
}

#[tokio::test]
async fn repeated_command_with_idempotency_key_applies_once() {
    let cli = CliFixture::start().await;
    cli.assert_prints("increment n", "1\n").await;
    for _ in 0..2 {
        cli.assert_prints("increment n -3 --idempotency-key job-7", "-2\n").await;
    }
    cli.assert_fails("increment n --idempotency-key job-7", 2, "already used with another request")
        .await;
}

#[tokio::test]
async fn wait_prints_changed_value_or_revision() {
    let cli = CliFixture::start().await;
    let ((), woken_revision, revision) = tokio::join!(
        cli.assert_prints("wait dir/a --revision 0", "1"),
        cli.get_revision("wait dir/ --prefix --revision 0"),
        cli.get_revision("put dir/a 1"),
    );
    assert_eq!(woken_revision, revision);
    cli.assert_fails("wait dir/a --max-wait 20ms", 6, "nothing changed").await;
    cli.assert_fails("wait dir/ --prefix --max-wait 20ms", 6, "nothing changed").await;
    cli.assert_prints("delete dir/a --json", "{\"existed\":true}\n").await;
    cli.assert_fails("wait dir/a --revision 1", 3, "is absent").await;
}

#[tokio::test]
async fn exit_codes_distinguish_failures() {
    let cli = CliFixture::start().await;
    cli.assert_fails("get a", 3, "the key \"a\" is absent").await;
    cli.assert_fails("delete a", 3, "is absent").await;
    let revision = cli.get_revision("put a text --if-revision 0").await;
    let expected = format!("the key is at revision {revision}");
    cli.assert_fails("put a text --if-revision 0", 4, &expected).await;
    cli.assert_fails("increment a", 4, "not a 64-bit decimal integer").await;
    cli.assert_fails("get a --server nowhere", 2, "the port is missing").await;

    let unused = TcpSocket::new_v4().unwrap();
    unused.bind(([127, 0, 0, 1], 0).into()).unwrap();
    let closed_address = unused.local_addr().unwrap();
    cli.assert_fails(
        &format!("put a 1 --server {closed_address} --timeout 50ms"),
        5,
        "the write was not made",
    )
    .await;
    cli.assert_prints(&format!("get a --server {closed_address},{}", cli.server), "text").await;
}

#[tokio::test]
async fn bash_completes_commands() {
    let script = CliFixture::start().await.run_with_input(b"", "completions bash").await.stdout;
    let complete = "COMP_WORDS=(raincheck-cli inc); COMP_CWORD=1; \
        $(complete -p raincheck-cli | sed 's/.*-F \\([^ ]*\\).*/\\1/') raincheck-cli inc raincheck-cli; \
        echo ${COMPREPLY[*]}";
    let script = format!("{}\n{complete}", str::from_utf8(&script).unwrap());
    let output = Command::new("bash").args(["-c", &script]).output().await.unwrap();
    assert_eq!(output.stdout, b"increment\n");
}

async fn read_line(lines: &mut Lines<BufReader<ChildStdout>>) -> String {
    timeout(Duration::from_secs(60), lines.next_line()).await.unwrap().unwrap().unwrap()
}

#[tokio::test]
async fn watch_prints_one_line_for_each_event() {
    let cli = CliFixture::start().await;
    let first = cli.get_revision("put dir/a\n 1").await;
    let (_text_child, mut text) = cli.spawn(&["watch", "dir/", "--snapshot"]);
    assert_eq!(read_line(&mut text).await, format!("{first}\tsnapshot\tdir/a\\n\t1"));
    let (_json_child, mut json) =
        cli.spawn(&["watch", "dir/", "--json", "--revision", &first.to_string()]);
    cli.assert_prints("delete --prefix dir/", "deleted 1 keys\n").await;
    cli.get_revision("put dir/b 2 --ttl 50ms").await;
    for (offset, kind, key) in
        [(1, "delete", "dir/a\n"), (2, "put", "dir/b"), (3, "expire", "dir/b")]
    {
        assert!(read_line(&mut text).await.starts_with(&format!("{}\t{kind}\t", first + offset)));
        let event: serde_json::Value = serde_json::from_str(&read_line(&mut json).await).unwrap();
        assert_eq!((event["kind"].as_str(), event["key"].as_str()), (Some(kind), Some(key)));
    }
    cli.assert_fails("watch --revision 5", 7, "not in the store's history").await;
    cli.assert_fails("put a 1 --ttl 0s", 2, "--ttl").await;
}

#[tokio::test]
async fn commit_applies_a_json_file_atomically() {
    let cli = CliFixture::start().await;
    let writes = r#"{"writes": [{"put": {"key": "a", "value_base64": "NDE="}}, {"increment": {"key": "a", "delta": 1.0}},
        {"get": {"key": "a"}}, {"check": {"key": "b", "revision": "0"}}]}"#;
    let output = cli.run_with_input(writes.as_bytes(), "commit -").await;
    let response: serde_json::Value = serde_json::from_slice(&output.stdout).unwrap();
    assert_eq!(response["results"][2]["get"]["entry"]["value"], "42");
    for (content, exit_code, expected) in [
        (
            r#"{"writes": [{"delete": {"key": "a"}}, {"check": {"key": "b", "revision": 1}}]}"#,
            4,
            "writes[1]",
        ),
        (
            r#"{"writes": [{"delete": {"key": "a", "if_revison": 1}}]}"#,
            2,
            "unknown field `if_revison`",
        ),
        (
            r#"{"writes": [{"put": {"key": "a", "value_base64": "!"}}]}"#,
            2,
            "writes[0]: value_base64",
        ),
        (r#"{"writes": [{"delete": {"key": "a", "if_revision": null}}]}"#, 2, "got null at line 1"),
        (r#"{"writes": [{"put": {"key": "a", "value": null}}]}"#, 2, "invalid type: null"),
        (r#"{"writes": [{"increment": {"key": "a", "delta": 1.5}}]}"#, 2, "(i64), got 1.5"),
    ] {
        std::fs::write(cli.directory.path().join("commit.json"), content).unwrap();
        cli.assert_fails("commit commit.json", exit_code, expected).await;
    }
    cli.assert_prints("get a", "42").await;
}

#[tokio::test]
async fn import_loads_a_prefix_with_its_ttls_and_rejects_a_truncated_file() {
    let (source, target) = (CliFixture::start().await, CliFixture::start().await);
    source.get_revision("put dir/a 1 --ttl 1h").await;
    source.get_revision("put other 2").await;
    let backup = source.run_with_input(b"", "export -").await.stdout;
    let truncated = target.run_with_input(&backup[..backup.len() - 1], "import -").await;
    assert!(truncated.exit_code == 2 && truncated.stderr.contains("truncated"), "{truncated:?}");
    source.run_with_input(b"", "export backup.zst").await;
    let compressed = std::fs::read(source.directory.path().join("backup.zst")).unwrap();
    let rejected = target.run_with_input(&compressed, "import -").await;
    assert!(rejected.exit_code == 2 && rejected.stderr.contains("end in .zst"), "{rejected:?}");
    target.assert_prints("list", "").await;
    std::fs::write(target.directory.path().join("backup"), &backup).unwrap();
    target.assert_prints("import backup --prefix dir/", "imported 1 keys\n").await;
    target.assert_prints("list", "dir/a\t1\n").await;
    let entry: serde_json::Value =
        serde_json::from_slice(&target.run_with_input(b"", "get dir/a --json").await.stdout)
            .unwrap();
    assert!((3_000_000..3_600_000).contains(&entry["ttl_remaining_millis"].as_u64().unwrap()));
    assert_eq!(target.run_with_input(&backup, "import -").await.stdout, b"imported 2 keys\n");
}

#[tokio::test]
async fn lock_passes_its_token_and_terminates_the_command_when_it_is_lost() {
    let cli = CliFixture::start().await;
    let script = "echo $RAINCHECK_FENCING_TOKEN; exec sleep 600";
    let (mut holder, mut lines) = cli.spawn(&["lock", "k", "--", "sh", "-c", script]);
    let token = read_line(&mut lines).await;
    let entry = cli.run_with_input(b"", "get k --json").await.stdout;
    assert!(str::from_utf8(&entry).unwrap().contains(&token));
    cli.assert_fails("lock k --max-wait 10ms -- true", 6, "held by another client").await;
    kill_process(Pid::from_raw(holder.id().unwrap() as i32).unwrap(), Signal::TERM).unwrap();
    assert_eq!(holder.wait().await.unwrap().code(), Some(128 + 15));
    cli.assert_fails("lock k -- ./missing", 1, "cannot run ./missing").await;
    cli.assert_fails("get k", 3, "absent").await;

    let (mut holder, mut lines) =
        cli.spawn(&["lock", "k", "--ttl", "3s", "--", "sh", "-c", script]);
    read_line(&mut lines).await;
    cli.get_revision("put k stolen").await;
    assert_eq!(
        timeout(Duration::from_secs(60), holder.wait()).await.unwrap().unwrap().code(),
        Some(4)
    );
    cli.assert_prints("get k", "stolen").await;
}

/// Both processes of the command hold its standard output, which therefore ends when both are dead.
#[tokio::test]
async fn lock_kills_descendants_when_it_is_lost_or_the_cli_is_killed() {
    let cli = CliFixture::start().await;
    for (key, kills_cli) in [("lost", false), ("killed", true)] {
        // `setsid` removes any controlling terminal. The commands ignore SIGTERM.
        let mut command = Command::new("setsid");
        command.args([env!("CARGO_BIN_EXE_raincheck-cli"), "lock", key, "--ttl", "3s", "--"]);
        command.args(["sh", "-c", "trap '' TERM; sleep 100 & sleep 0.1; echo started; wait"]);
        command.env("RAINCHECK_SERVER", &cli.server).stdout(Stdio::piped());
        let mut holder = command.kill_on_drop(true).spawn().unwrap();
        let mut lines = BufReader::new(holder.stdout.take().unwrap()).lines();
        read_line(&mut lines).await;
        match kills_cli {
            true => holder.kill().await.unwrap(),
            false => _ = cli.get_revision(&format!("put {key} stolen")).await,
        }
        let next_line = timeout(Duration::from_secs(60), lines.next_line()).await;
        assert_eq!(next_line.expect("the command is still running").unwrap(), None);
    }
}
