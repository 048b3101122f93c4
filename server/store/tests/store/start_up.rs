//! Startup errors, and interruptions during startup.

use std::{fs, time::Duration};

use rustix::process::Signal;
use tokio::net::TcpListener;

use crate::{
    fixture::with_timeout,
    store_process::{
        StoreProcess, assert_fails_with, create_command, create_command_with, send_signal,
    },
};

#[tokio::test]
async fn locked_or_unsupported_directory_is_refused_unchanged() {
    let directory = tempfile::tempdir().unwrap();
    let path = directory.path();
    let format = path.join("FORMAT");
    let running = StoreProcess::start(path).await;
    assert_fails_with(&mut create_command(path), "another raincheck-store is using it").await;
    running.kill().await;

    fs::write(&format, "3\n").unwrap();
    assert_fails_with(
        &mut create_command(path),
        "it has format 3, and this raincheck-store reads only formats 1 and 2",
    )
    .await;
    fs::remove_file(&format).unwrap();
    assert_fails_with(&mut create_command(path), "FORMAT is missing").await;
    fs::write(&format, "2\r\n").unwrap();
    StoreProcess::start(path).await;
}

#[tokio::test]
async fn invalid_directory_port_or_setting_prints_one_line() {
    let directory = tempfile::tempdir().unwrap();
    let path = directory.path();
    let file = path.join("file");
    fs::write(&file, "").unwrap();
    let expected =
        format!("cannot use the data directory {}/data: Not a directory", file.display());
    assert_fails_with(&mut create_command(&file.join("data")), &expected).await;

    let occupied = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let address = occupied.local_addr().unwrap().to_string();
    assert_fails_with(create_command(path).args(["--listen", &address]), &address).await;
    assert_fails_with(create_command(path).args(["--idempotency-retention", "5ms"]), "at least 1s")
        .await;
}

#[tokio::test]
async fn directory_opens_after_kill_during_first_start() {
    for step in ["LOCK", "FORMAT.new", "fjall.new", "fjall.new/keyspaces/0", "fjall"] {
        let directory = tempfile::tempdir().unwrap();
        let mut child = create_command(directory.path()).spawn().unwrap();
        while ![step, "fjall"].iter().any(|name| directory.path().join(name).exists()) {
            assert!(child.try_wait().unwrap().is_none());
            std::thread::sleep(Duration::from_micros(100));
        }
        child.kill().await.unwrap();
        StoreProcess::start(directory.path()).await;
    }
}

#[tokio::test]
async fn signal_interrupts_hung_startup() {
    let unresponsive = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let url = format!("postgres://store@{}/store", unresponsive.local_addr().unwrap());
    for signal in [Signal::TERM, Signal::INT] {
        let child = create_command_with("--postgres", &url).spawn().unwrap();
        let _connection = with_timeout(unresponsive.accept()).await.unwrap();
        send_signal(&child, signal);
        let output = with_timeout(child.wait_with_output()).await.unwrap();
        assert!(output.status.success() && output.stderr.ends_with(b"starting\n"), "{output:?}");
    }
}
