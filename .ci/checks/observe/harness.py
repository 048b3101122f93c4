"""Starts and stops child processes on loopback, and polls for conditions."""

import json
import os
import re
import shutil
import signal
import socket
import subprocess
import tempfile
import time
import urllib.request
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from playwright.sync_api import Page, sync_playwright

BIN = Path(os.environ["BIN"])
WORK = Path(os.environ["WORK"])
SCREENSHOT_DIRECTORY = os.environ.get("SCREENSHOT_DIRECTORY")
LAB = "raincheck.lab.v1.LabService"
STORE = "raincheck.store.v1.StoreService"

T = TypeVar("T")


def wait_until(
    description: str, condition: Callable[[], T | None], timeout_seconds: float = 60
) -> T:
    """Polls `condition` and returns its first truthy result.

    An OSError, such as a refused connection, counts as false.
    """
    deadline = time.monotonic() + timeout_seconds
    while time.monotonic() < deadline:
        try:
            if result := condition():
                return result
        except OSError:
            pass
        time.sleep(0.1)
    raise TimeoutError(f"timed out after {timeout_seconds} s waiting for {description}")


def find_free_addresses(count: int) -> list[str]:
    """Keeps every listener open until the last is bound, so that the ports are distinct."""
    with ExitStack() as stack:
        listeners = [
            stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)
        ]
        return [f"127.0.0.1:{listener.getsockname()[1]}" for listener in listeners]


def find_free_address() -> str:
    return find_free_addresses(1)[0]


def get_bytes(url: str) -> bytes:
    with urllib.request.urlopen(url, timeout=30) as response:
        return bytes(response.read())


def get_json(url: str) -> Any:
    return json.loads(get_bytes(url))


@dataclass
class ChildProcess:
    process: subprocess.Popen[bytes]
    log_path: Path

    def stop(self) -> None:
        self.process.terminate()
        assert self.process.wait(30) == 0, self.log_path.read_text()


@dataclass
class Server(ChildProcess):
    address: str
    admin_address: str


@contextmanager
def run_process(
    *command: str | Path, env: Mapping[str, str] | None = None
) -> Iterator[ChildProcess]:
    working_directory = Path(tempfile.mkdtemp(dir=WORK))
    log_path = working_directory / "log"
    with log_path.open("wb") as output:
        child_env = {**os.environ, **(env or {})}
        process = subprocess.Popen(
            command,
            stdout=output,
            stderr=output,
            cwd=working_directory,
            env=child_env,
            process_group=0,
        )
    try:
        yield ChildProcess(process, log_path)
    except BaseException:
        print(f"{command[0]} output:\n{log_path.read_text()[-1500:]}")
        raise
    finally:
        if process.poll() is None:
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


@contextmanager
def run_server(name: str, *flags: str, env: Mapping[str, str] | None = None) -> Iterator[Server]:
    address_flags = ["--listen", "127.0.0.1:0", "--admin", "127.0.0.1:0"]
    listening_pattern = re.compile(r"listening.*?(127.0.0.1:\d+).*?(127.0.0.1:\d+)")
    with run_process(BIN / name, *address_flags, *flags, env=env) as child:
        match = wait_until(
            f"{name} to listen", lambda: listening_pattern.search(child.log_path.read_text())
        )
        yield Server(child.process, child.log_path, match[1], match[2])


def build_load_command(server: Server, method: str, data: object, *flags: str) -> list[str]:
    """Returns the raincheck-load command line that calls `method` on `server`."""
    call_flags = ["--call", method, "--data", json.dumps(data)]
    return [str(BIN / "raincheck-load"), server.address, *call_flags, *flags]


@contextmanager
def open_browser_page(width: int, height: int) -> Iterator[Page]:
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        yield browser.new_page(viewport={"width": width, "height": height})
        browser.close()
