//! `raincheck-store` and its data directory: the log, migration, `verify` and `repair`.

use std::{fs, path::Path};

use raincheck_store::engine::{Embedded, Engine};
use tokio::io::{AsyncBufReadExt, BufReader};

use crate::{
    directory_image::*,
    fixture::{increment, wait_until, with_idempotency_key, with_timeout},
    store_process::{StoreProcess, assert_fails_with, create_command, create_command_with},
};

/// Returns the exit code and the standard output of `subcommand` on the directory at `path`.
async fn run_subcommand(path: &Path, subcommand: &str) -> (i32, String) {
    let output = with_timeout(create_command(path).arg(subcommand).output()).await.unwrap();
    (output.status.code().unwrap(), String::from_utf8(output.stdout).unwrap())
}

fn read_format_1_image() -> Image {
    let directory = tempfile::tempdir().unwrap();
    let archive =
        concat!(env!("CARGO_MANIFEST_DIR"), "/tests/fixtures/format-1/data-directory.tar.gz");
    let mut tar = std::process::Command::new("tar");
    assert!(tar.args(["-xmzf", archive, "-C"]).arg(directory.path()).status().unwrap().success());
    Image::read(directory.path())
}

#[tokio::test]
async fn log_names_the_absolute_directory_and_whether_it_was_created() {
    let parent = tempfile::tempdir().unwrap();
    let path = parent.path().canonicalize().unwrap().join("data");
    for is_created in [true, false] {
        let mut child = create_command(Path::new("data")).current_dir(&parent).spawn().unwrap();
        let mut lines = BufReader::new(child.stderr.take().unwrap()).lines();
        let expected = format!("path={} created={is_created}", path.display());
        while !with_timeout(lines.next_line()).await.unwrap().expect(&expected).ends_with(&expected)
        {
        }
        child.kill().await.unwrap();
    }
}

#[tokio::test]
async fn corrupt_store_starts_only_after_repair() {
    let mut image = SAMPLE.clone();
    let offset = image.find_batch_ends(ACTIVE_JOURNAL)[9];
    image.get_file(ACTIVE_JOURNAL)[offset] = 0;
    let directory = image.write_directory();
    let path = directory.path();
    let cause = format!("2.jnl is corrupt at byte {offset}");
    assert_fails_with(&mut create_command(path), &cause).await;
    let (code, output) = run_subcommand(path, "verify").await;
    assert!(code == 1 && output.contains(&cause), "{output}");
    assert!(Image::read(path) == image);

    let (code, output) = run_subcommand(path, "repair").await;
    assert_eq!(code, 0);
    for expected in ["after revision 30 up to revision 31", "40 keys", "fjall.before-repair-"] {
        assert!(output.contains(expected), "{output}");
    }
    for subcommand in ["verify", "repair"] {
        let (code, output) = run_subcommand(path, subcommand).await;
        assert!(code == 0 && output.contains("is intact"), "{output}");
    }
    let process = StoreProcess::start(path).await;
    assert_eq!(process.store().get("32").await.unwrap().unwrap().revision, 32);
    assert_fails_with(create_command(path).arg("repair"), "another raincheck-store is using it")
        .await;
}

#[tokio::test]
async fn verify_and_repair_require_a_data_directory() {
    let parent = tempfile::tempdir().unwrap();
    let path = parent.path().join("missing");
    for subcommand in ["verify", "repair"] {
        assert_fails_with(create_command(&path).arg(subcommand), "it has no FORMAT file").await;
        let mut on_postgres = create_command_with("--postgres", "postgres://127.0.0.1:1/store");
        assert_fails_with(on_postgres.arg(subcommand), "not on PostgreSQL").await;
    }
    assert!(!path.exists());
}

#[tokio::test]
async fn migration_resumes_after_a_crash_and_adds_the_watermark() {
    let directory = read_format_1_image().write_directory();
    let path = directory.path();
    let read_state = async || {
        let engine = Embedded::open(path).unwrap();
        assert_eq!(fs::read_to_string(path.join("FORMAT")).unwrap(), "2\n");
        (engine.revision().await.unwrap(), engine.count("").await.unwrap())
    };
    assert!(Embedded::verify(path).unwrap().is_empty());
    let expected_state = read_state().await;
    assert!(expected_state.1 > 0);

    // Each case is the state after a crash at one step, before `FORMAT` is replaced.
    for incomplete_file in [WATERMARK, "FORMAT.new"] {
        fs::write(path.join("FORMAT"), "1\n").unwrap();
        fs::write(path.join(incomplete_file), "").unwrap();
        assert_eq!(read_state().await, expected_state);
    }

    write_batch(&Embedded::open(path).unwrap(), None);
    fs::write(path.join("fjall/0.jnl"), "").unwrap();
    assert_fails_with(&mut create_command(path), "in no journal or table").await;
}

#[tokio::test]
async fn corrupt_format_1_directory_is_refused_unchanged() {
    let intact = read_format_1_image();
    let mut corrupt = intact.clone();
    corrupt.get_file("fjall/0.jnl")[0] = 0;
    let mut incomplete = intact;
    incomplete.0.remove(Path::new("fjall/0.jnl"));
    for (image, cause) in [(corrupt, "0.jnl is corrupt at byte 0"), (incomplete, "has no journal")]
    {
        let directory = image.write_directory();
        assert_fails_with(&mut create_command(directory.path()), cause).await;
        assert!(Image::read(directory.path()) == image);
        assert!(!Embedded::repair(&directory).unwrap().unwrap().losses.is_empty());
    }
}

#[tokio::test]
async fn records_survive_restarts_after_a_generation_is_dropped() {
    let directory = tempfile::tempdir().unwrap();
    let path = directory.path();
    let start_store = async |retention| {
        StoreProcess::spawn(create_command(path).args(["--idempotency-retention", retention])).await
    };
    let send_increment = async |process: &StoreProcess, key| {
        process
            .raw_client()
            .increment(with_idempotency_key(key, increment("n", 1)))
            .await
            .unwrap()
            .get_ref()
            .value
    };
    let process = start_store("24h").await;
    assert_eq!(send_increment(&process, "long").await, 1);
    process.kill().await;

    let process = start_store("1s").await;
    assert_eq!(send_increment(&process, "short").await, 2);
    let has_keyspace = |id: u64| path.join(format!("fjall/keyspaces/{id}")).exists();
    wait_until(async || !has_keyspace(3) && has_keyspace(4)).await;
    process.kill().await;

    for _ in 0..3 {
        let process = start_store("1h").await;
        assert_eq!(send_increment(&process, "long").await, 1);
        assert_eq!(send_increment(&process, "later").await, 3);
        process.kill().await;
    }
}
