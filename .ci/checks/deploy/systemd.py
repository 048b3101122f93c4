"""Verifies the units with systemd-analyze, and runs ExecStart under socket activation."""

import os
import re
import shutil
import signal
import socket
import subprocess
import time
from pathlib import Path

import grpc
from harness import BIN, WORK, find_free_address, run_process, wait_until
from raincheck.store.v1 import store_pb2, store_pb2_grpc

UNIT_DIRECTORY = Path("deploy/systemd").resolve()
SERVICE_PATH = WORK / "raincheck-store.service"


def install_units() -> None:
    """Copies the units to WORK, with their /etc and /usr/local paths replaced."""
    text = (UNIT_DIRECTORY / SERVICE_PATH.name).read_text()
    for installed_path, test_path in [
        ("/usr/local/bin", BIN),
        ("/usr/local/libexec", UNIT_DIRECTORY),
        ("%d", WORK),
    ]:
        text = text.replace(installed_path, str(test_path))
    SERVICE_PATH.write_text(text.replace("/etc/raincheck", str(UNIT_DIRECTORY)))
    shutil.copy(UNIT_DIRECTORY / "raincheck-store.socket", WORK)
    (WORK / "token").write_text("a-token-for-the-systemd-check\n")


def check_units() -> None:
    verify_command = [
        "systemd-analyze",
        "verify",
        str(SERVICE_PATH),
        str(SERVICE_PATH.with_suffix(".socket")),
    ]
    result = subprocess.run(verify_command, capture_output=True, text=True)
    assert result.returncode == 0 and "raincheck" not in result.stderr, result.stderr
    security_command = [
        "systemd-analyze",
        "security",
        "--offline=true",
        "--threshold=15",
        str(SERVICE_PATH),
    ]
    print(subprocess.check_output(security_command, text=True).splitlines()[-1])


def check_activation() -> None:
    [command] = re.findall("^ExecStart=(.*)", SERVICE_PATH.read_text(), re.MULTILINE)
    # Like systemd, the shell holds the socket open while it runs two servers in sequence.
    script = f"""for run in 1 2; do
        (echo $BASHPID >{WORK}/pid; LISTEN_PID=$BASHPID exec {command} --admin off) & wait $!
        echo "run $run exited with $?"
        [ $run = 2 ] || until [ -e {WORK}/restart ]; do sleep 0.1; done
    done"""
    address = find_free_address()
    activate_command = ["systemd-socket-activate", f"--listen={address}"]
    activate_command += ["--setenv=WATCHDOG_USEC=600000", f"--setenv=NOTIFY_SOCKET={WORK}/notify"]
    activate_command += ["bash", "-c", script]
    metadata = (("authorization", f"Bearer {(WORK / 'token').read_text().strip()}"),)

    def start_increment() -> "grpc.Future[store_pb2.IncrementResponse]":
        """Uses a new connection without retries, so a refused connection fails the call."""
        channel = grpc.insecure_channel(address, [("grpc.use_local_subchannel_pool", 1)])
        request = store_pb2.IncrementRequest(key="visits", delta=1)
        store = store_pb2_grpc.StoreServiceStub(channel)
        return store.Increment.future(request, timeout=60, metadata=metadata)

    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as notify_socket:
        notify_socket.bind(f"{WORK}/notify")
        notify_socket.settimeout(30)

        def wait_for_notification(notification: bytes) -> None:
            wait_until(f"{notification!r}", lambda: notify_socket.recv(256).strip() == notification)

        def stop_server(run_number: int) -> None:
            os.kill(int((WORK / "pid").read_text()), signal.SIGTERM)
            wait_for_notification(b"STOPPING=1")
            wait_until(
                "a clean exit",
                lambda: f"{run_number} exited with 0" in manager.log_path.read_text(),
            )

        with run_process(*activate_command) as manager:
            wait_until("the socket", lambda: "Listening" in manager.log_path.read_text())
            assert start_increment().result().value == 1
            for notification in b"READY=1", b"WATCHDOG=1", b"WATCHDOG=1":
                wait_for_notification(notification)
            stop_server(1)

            queued_call = start_increment()
            time.sleep(1)
            assert not queued_call.done(), queued_call.exception()
            (WORK / "restart").touch()
            assert queued_call.result().value == 2
            stop_server(2)
    print("The store is socket-activated and notifies, and a call queues during a restart.")


def check_alert() -> None:
    hook = WORK / "alert"
    messages_path = WORK / "alert-messages"
    hook.write_text(f'#!/bin/sh\necho "$1" >>{messages_path}\n')
    hook.chmod(0o755)
    env = os.environ | {"RAINCHECK_ALERT_HOOK": str(hook), "RAINCHECK_ALERT_STAMP": f"{WORK}/stamp"}
    for result in "success", "watchdog", "signal":
        command = [str(UNIT_DIRECTORY / "raincheck-alert"), SERVICE_PATH.name]
        subprocess.run(command, env=env | {"SERVICE_RESULT": result}, check=True)
    [message] = messages_path.read_text().splitlines()
    assert "failed: watchdog" in message, message


if __name__ == "__main__":
    install_units()
    check_units()
    check_activation()
    check_alert()
