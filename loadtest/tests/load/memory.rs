//! Memory use against the number of scenario entries and of merged reports.

use std::{fs, io::Read};

use serde_json::Value;

use crate::support::{
    TestDirectory,
    mock::{self, Call, Limits},
};

/// Returns the peak resident bytes and the JSON report of a command with `--json -`. The report must
/// exceed a pipe's buffer, so that the process is still alive when the peak is read.
fn measure_peak_bytes(directory: &TestDirectory, line: &str) -> (usize, Value) {
    let mut process = directory.spawn(line);
    let mut stdout = process.0.stdout.take().unwrap();
    let mut json = vec![0];
    stdout.read_exact(&mut json).unwrap();
    let status = fs::read_to_string(format!("/proc/{}/status", process.0.id())).unwrap();
    let peak_kib = status.split_once("VmHWM:").unwrap().1.split_whitespace().next().unwrap();
    stdout.read_to_end(&mut json).unwrap();
    assert_eq!(process.0.wait_with_output().unwrap().status.code(), Some(0));
    (peak_kib.parse::<usize>().unwrap() << 10, serde_json::from_slice(&json).unwrap())
}

fn run_scenario(directory: &TestDirectory, entry_count: usize) -> (usize, Value) {
    let (server, _) = mock::start(Limits::default(), async |call: Call| call.respond_ok());
    let format_entry =
        |index| format!("[[calls]]\ncall = 'test.Shapes/Unary'\nname = 'm{index}'\ndata = {{}}\n");
    directory.write("mix.toml", String::from_iter((0..entry_count).map(format_entry)));
    let flags = format!("--scenario mix.toml -q -n {} --json -", 4 * entry_count);
    measure_peak_bytes(directory, &format!("{} --proto shapes.proto {flags}", server.address))
}

#[test]
fn scenario_entry_takes_under_100_kib() {
    let directory = TestDirectory::new();
    let [small, large] = [100, 500].map(|entry_count| run_scenario(&directory, entry_count).0);
    assert!(large < small + 400 * (100 << 10), "{small} and {large} bytes");
}

#[test]
fn merged_reports_are_not_retained() {
    let directory = TestDirectory::new();
    let (_, mut report) = run_scenario(&directory, 100);
    let [few, many] = [5, 35].map(|report_count| {
        let mut line = String::from("merge --json -");
        for seed in 0..report_count {
            report["seed"] = seed.into();
            directory.write(&seed.to_string(), report.to_string());
            line += &format!(" {seed}");
        }
        let (peak_bytes, merged) = measure_peak_bytes(&directory, &line);
        assert_eq!(merged["calls"]["ok"], 400 * report_count);
        peak_bytes
    });
    assert!(many < few + (10 << 20), "{few} and {many} bytes");
}
