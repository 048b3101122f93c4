//! Load follows the addresses of the target's name.

use std::{
    fs,
    process::{Command, Stdio},
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::SeqCst},
    },
    time::Duration,
};

use rustix::process::Signal;

use crate::support::{
    LoadProcess, Server, TestDirectory,
    mock::{self, Call, Limits},
    wait_until,
};

/// Resolves every name to the addresses in the file `addresses`.
const RESOLVER: &str = r#"
#define _GNU_SOURCE
#include <dlfcn.h>
#include <netdb.h>
#include <stdio.h>
int getaddrinfo(const char *name, const char *port, const struct addrinfo *hints, struct addrinfo **found) {
  __typeof__(getaddrinfo) *resolve = dlsym(RTLD_NEXT, "getaddrinfo");
  char address[16];
  FILE *file = fopen("addresses", "r");
  while (fscanf(file, "%15s", address) == 1 && !resolve(address, port, hints, found))
    while (*found) found = &(*found)->ai_next;
  return fclose(file);
}"#;

fn start_replica(address: &str) -> (Server, Arc<AtomicU64>) {
    mock::start_at(address, Limits::default(), async |call: Call| {
        tokio::time::sleep(Duration::from_millis(20)).await;
        call.respond_ok();
    })
}

/// `subnet` is a part of 127.0.0.0/8 that no other test uses, so both replicas can have one port.
fn assert_load_follows_addresses(subnet: &str, flags: &str) {
    let directory = TestDirectory::new();
    directory.write("resolver.c", RESOLVER);
    let mut compiler = Command::new("cc");
    compiler.args(["-shared", "-fPIC", "-o", "resolver.so", "resolver.c", "-ldl"]);
    assert!(compiler.current_dir(directory.path("")).status().unwrap().success());
    let set_addresses = |addresses: String| {
        directory.write("new-addresses", addresses);
        fs::rename(directory.path("new-addresses"), directory.path("addresses")).unwrap();
    };
    let (first, first_count) = start_replica(&format!("{subnet}.1:0"));
    let port = first.address.split_once(':').unwrap().1;
    let (_second, second_count) = start_replica(&format!("{subnet}.2:{port}"));

    set_addresses(format!("{subnet}.1"));
    let flags = format!("--call test.Shapes/Unary -d {{}} -q -z 1m {flags}");
    let line = TestDirectory::build_arguments(&first, &flags);
    let mut command =
        directory.build_command(&line.replace(&format!("{subnet}.1"), "replicas.test"));
    command.env("LD_PRELOAD", directory.path("resolver.so")).stdout(Stdio::null());
    let process = LoadProcess(command.spawn().unwrap());
    wait_until(|| first_count.load(SeqCst) > 0);

    set_addresses(format!("{subnet}.2 {subnet}.1"));
    wait_until(|| second_count.load(SeqCst) > 10);
    let count_at_join = first_count.load(SeqCst);
    wait_until(|| first_count.load(SeqCst) > count_at_join + 10);

    set_addresses(format!("{subnet}.2"));
    let mut last_call = (0, 0);
    wait_until(|| {
        if last_call.0 != first_count.load(SeqCst) {
            last_call = (first_count.load(SeqCst), second_count.load(SeqCst));
        }
        second_count.load(SeqCst) > last_call.1 + 50
    });
    process.send_signal(Signal::INT);
    assert_eq!(process.wait_for_exit().code, 130);
    let report = directory.read_report();
    assert_eq!(report.total.calls.failed, 0);
    assert_eq!(report.measurements.generator.lost_connections, 0);
}

#[test]
fn default_connections_follow_replicas() {
    assert_load_follows_addresses("127.19.1", "-c 4");
}

#[test]
fn configured_connections_follow_replicas() {
    assert_load_follows_addresses("127.19.2", "--rate 200 --connections 4 --cpus 2");
}
