"""Runs malicious and faulty HTTP/2 clients against raincheck-lab on loopback.

Usage: `protocol_abuse.py LAB_BINARY`. Each scenario starts a new server with a memory limit. The
server must serve a well-behaved client throughout, and every gauge must return to zero afterwards.
"""

import contextlib
import gzip
import json
import random
import re
import resource
import socket
import struct
import subprocess
import sys
import time
import urllib.request
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import grpc

ECHO = "/raincheck.lab.v1.LabService/Echo"
PREFACE = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n"
# Frame types, from RFC 9113.
DATA = 0
HEADERS = 1
RST_STREAM = 3
SETTINGS = 4
PING = 6
WINDOW_UPDATE = 8
CONTINUATION = 9
# Frame flags.
END_STREAM = 1
END_HEADERS = 4
MAX_MEMORY_MIB = 256
# RLIMIT_DATA also counts memory that is reserved but not resident, such as stacks and arenas.
MAX_RESERVED_BYTES = 4 << 30
TIMEOUT_SECONDS = 60


def encode_frame(frame_type: int, flags: int, stream_id: int, payload: bytes = b"") -> bytes:
    length = struct.pack(">I", len(payload))[1:]
    return length + struct.pack(">BBI", frame_type, flags, stream_id) + payload


def encode_varint(number: int) -> bytes:
    if number < 128:
        return bytes([number])
    return bytes([number % 128 + 128]) + encode_varint(number // 128)


def encode_string_literal(text: bytes) -> bytes:
    length = bytes([len(text)]) if len(text) < 127 else b"\x7f" + encode_varint(len(text) - 127)
    return length + text


def encode_headers(
    stream_id: int, *extra_fields: tuple[bytes, bytes], path: bytes = ECHO.encode()
) -> bytes:
    fields = [(b":path", path), (b"content-type", b"application/grpc"), *extra_fields]
    block = b"".join(
        b"\0" + encode_string_literal(name) + encode_string_literal(value) for name, value in fields
    )
    return encode_frame(HEADERS, END_HEADERS, stream_id, b"\x83\x86\x01\x01x" + block)


def encode_message(body: bytes, is_compressed: bool = False) -> bytes:
    return struct.pack(">?I", is_compressed, len(body)) + body


def encode_echo_request(size: int) -> bytes:
    return b"\n" + encode_varint(size) + bytes(size)


def generate_stream_ids(count: int) -> range:
    return range(1, 2 * count, 2)


class LabServer:
    def __init__(
        self, stack: contextlib.ExitStack, binary: str, max_files: int, handlers: str
    ) -> None:
        flags = ["--listen=127.0.0.1:0", "--admin=127.0.0.1:0", "--max-buffered-bytes=64MiB"]
        resource_limits = [f"--nofile={max_files}", f"--data={MAX_RESERVED_BYTES}"]
        command = ["prlimit", *resource_limits, binary, *flags, f"--handlers={handlers}"]
        self.stack = stack
        self.process = stack.enter_context(subprocess.Popen(command, stderr=subprocess.PIPE))
        stack.callback(self.process.kill)
        assert self.process.stderr
        ports = re.findall(rb"127.0.0.1:(\d+)", self.process.stderr.readline())
        self.port, self.admin_port = map(int, ports)
        channel = stack.enter_context(grpc.insecure_channel(f"127.0.0.1:{self.port}"))
        self.call_echo: Callable[..., bytes] = channel.unary_unary(ECHO)
        self.peers: list[socket.socket] = []
        self.assert_serves()

    def connect(
        self, initial_bytes: bytes = PREFACE + encode_frame(SETTINGS, 0, 0)
    ) -> socket.socket:
        peer = self.stack.enter_context(socket.create_connection(("127.0.0.1", self.port), 5))
        self.peers.append(peer)
        peer.sendall(initial_bytes)
        return peer

    def send_without_reading(
        self, frames: Iterable[bytes], peer: socket.socket | None = None
    ) -> None:
        """Sends `frames` until they end, a send blocks or the server disconnects."""
        peer = peer or self.connect()
        peer.settimeout(1)
        sent_bytes = 0
        with contextlib.suppress(TimeoutError, ConnectionError):
            for index, data in enumerate(frames):
                peer.sendall(data)
                sent_bytes += len(data)
                if index % 5000 == 0:
                    self.assert_serves()
        assert sent_bytes > 10_000, f"expected to send over 10,000 bytes, sent {sent_bytes}"

    def get_admin_page(self, name: str) -> str:
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        return str(opener.open(f"http://127.0.0.1:{self.admin_port}/{name}").read(), "utf-8")

    def get_status(self) -> Any:
        return json.loads(self.get_admin_page("status.json"))

    def wait_for_echo_count(self, code: str, count: int) -> None:
        deadline = time.monotonic() + TIMEOUT_SECONDS
        pattern = rf'(?m)^rpc_server_call_duration_seconds_count.*/Echo".*"{code}".*}} {count}$'
        while not re.search(pattern, metrics := self.get_admin_page("metrics")):
            assert time.monotonic() < deadline, metrics
            time.sleep(0.05)

    def wait_for_gauges(self, **expected: int) -> None:
        deadline = time.monotonic() + TIMEOUT_SECONDS
        while not expected.items() <= (gauges := self.get_status()["now"]).items():
            assert time.monotonic() < deadline, gauges
            time.sleep(0.05)

    def read_memory_kib(self, field: str) -> int:
        return int(Path(f"/proc/{self.process.pid}/status").read_text().split(field)[1].split()[0])

    def assert_serves(self) -> None:
        request = encode_echo_request(10_000)
        assert self.call_echo(request, timeout=TIMEOUT_SECONDS) == request

    def finish_scenario(self) -> float:
        """Closes all peers, waits for the gauges to reset, and returns the peak RSS in MiB."""
        self.assert_serves()
        for peer in self.peers:
            peer.close()
        self.wait_for_gauges(connections=1, queued=0, in_flight=0, long_lived=0, buffered_bytes=0)
        return self.read_memory_kib("VmHWM:") / 1024


def check_slow_senders(lab: LabServer) -> None:
    request = (
        PREFACE
        + encode_frame(SETTINGS, 0, 0)
        + encode_headers(1)
        + encode_frame(DATA, 0, 1, encode_message(encode_echo_request(99))[:50])
    )
    peers = [lab.connect(b"") for _ in range(200)]
    for byte in request:
        for peer in peers:
            peer.send(bytes([byte]))
        lab.assert_serves()


def check_clients_that_never_read(lab: LabServer) -> None:
    large_window = encode_frame(SETTINGS, 0, 0, struct.pack(">HI", 4, 2**31 - 1))
    large_window += encode_frame(WINDOW_UPDATE, 0, 0, struct.pack(">I", 2**30))
    zero_window = encode_frame(SETTINGS, 0, 0, struct.pack(">HI", 4, 0))
    for settings in (large_window, zero_window):
        for size, count in ((10, 40_000), (16_000, 10_000)):
            body = encode_message(encode_echo_request(size))
            calls = (
                encode_headers(stream_id) + encode_frame(DATA, END_STREAM, stream_id, body)
                for stream_id in generate_stream_ids(count)
            )
            lab.send_without_reading(calls, lab.connect(PREFACE + settings))


def check_held_call_memory(lab: LabServer) -> None:
    """Each held call would retain an 8 KiB tonic buffer if its response were not copied out."""

    def send_calls(peer: socket.socket, method: str, request: bytes, stream_ids: range) -> None:
        path = ECHO.replace("Echo", method).encode()
        body = encode_message(request)
        peer.sendall(
            b"".join(
                encode_headers(stream_id, path=path)
                + encode_frame(DATA, END_STREAM, stream_id, body)
                for stream_id in stream_ids
            )
        )

    initial_rss_kib = lab.read_memory_kib("VmRSS:")
    peer = lab.connect()
    stream_ids = generate_stream_ids(8000)
    for held_count in range(0, len(stream_ids), 200):
        send_calls(peer, "Postpone", b"\n\x01a\x10\x01", stream_ids[held_count : held_count + 200])
        lab.wait_for_gauges(in_flight=held_count + 200, queued=0)
    kib_per_call = (lab.read_memory_kib("VmRSS:") - initial_rss_kib) / len(stream_ids)
    assert kib_per_call < 4.5, f"expected under 4.5 KiB per held call, got {kib_per_call}"
    peer.close()
    large_window = encode_frame(SETTINGS, 0, 0)
    large_window += encode_frame(WINDOW_UPDATE, 0, 0, struct.pack(">I", 2**30))
    send_calls(lab.connect(PREFACE + large_window), "Release", b"\n\x01a", stream_ids)
    lab.wait_for_gauges(in_flight=0)


def check_idle_connections(lab: LabServer) -> None:
    for _ in range(10_000):
        lab.connect()
    lab.wait_for_gauges(connections=10_001)


def check_file_descriptor_exhaustion(lab: LabServer) -> None:
    peers = [lab.connect() for _ in range(300)]
    lab.assert_serves()
    for peer in peers:
        peer.close()
    lab.wait_for_gauges(connections=1)
    channel_options = [("grpc.use_local_subchannel_pool", 1)]
    with grpc.insecure_channel(f"127.0.0.1:{lab.port}", channel_options) as new_channel:
        call_echo: Callable[..., bytes] = new_channel.unary_unary(ECHO)
        assert call_echo(encode_echo_request(1), timeout=TIMEOUT_SECONDS) == encode_echo_request(1)


def check_frame_floods(lab: LabServer) -> None:
    lab.send_without_reading(
        encode_headers(stream_id) + encode_frame(RST_STREAM, 0, stream_id, b"\0\0\0\x08")
        for stream_id in generate_stream_ids(50_000)
    )
    lab.send_without_reading(encode_frame(PING, 0, 0, bytes(8)) * 100 for _ in range(20_000))
    lab.send_without_reading(encode_frame(SETTINGS, 0, 0) * 100 for _ in range(20_000))
    lab.send_without_reading(
        encode_headers(stream_id, *[(b"x-%d" % index, b"y") for index in range(400)])
        for stream_id in generate_stream_ids(2000)
    )
    lab.send_without_reading(
        encode_headers(stream_id, (b"x", bytes(b"y" * 15_000)))
        for stream_id in generate_stream_ids(10_000)
    )
    continuation = encode_frame(CONTINUATION, 0, 1, b"\0\x01x\x01y" * 3000)
    lab.send_without_reading([encode_frame(HEADERS, 0, 1, b"\x83\x86")] + [continuation] * 5000)


def check_compression_bombs(lab: LabServer) -> None:
    # A zstd frame with a 128 MiB window and RLE blocks of 128 KiB. The last has Last_Block set.
    zstd = b"\x28\xb5\x2f\xfd\0\x88" + b"\x02\0\x10\0" * 4000 + b"\x03\0\x10\0"
    bombs = {b"gzip": gzip.compress(encode_echo_request(15_000_000)), b"zstd": zstd}
    for encoding, bomb in bombs.items():
        encoding_header = (b"grpc-encoding", encoding)
        body = encode_message(bomb, is_compressed=True)
        peer = lab.connect()
        peer.settimeout(TIMEOUT_SECONDS)
        for stream_id in generate_stream_ids(100):
            peer.sendall(
                encode_headers(stream_id, encoding_header)
                + encode_frame(DATA, END_STREAM, stream_id, body)
            )
        lab.assert_serves()
    lab.wait_for_echo_count("RESOURCE_EXHAUSTED", 200)


def check_oversized_length_prefixes(lab: LabServer) -> None:
    for length in (4_000_000, 2**32 - 1):
        prefix = struct.pack(">?I", False, length)
        lab.send_without_reading(
            encode_headers(stream_id) + encode_frame(DATA, 0, stream_id, prefix)
            for stream_id in generate_stream_ids(5000)
        )


def check_deeply_nested_messages(lab: LabServer) -> None:
    groups = b"\x13" * 1_000_000
    try:
        lab.call_echo(groups, timeout=TIMEOUT_SECONDS)
    except grpc.RpcError as error:
        assert "recursion limit" in str(error.details())
    else:
        raise AssertionError("the server accepted 1,000,000 nested groups")


def check_invalid_header_values(lab: LabServer) -> None:
    names = [b"grpc-timeout", b"grpc-previous-rpc-attempts", b"grpc-encoding", b"traceparent"]
    names += [b"tracestate", b"grpc-accept-encoding", b"authorization", b"te", b"content-length"]
    seeds = [b"99999999H", b"-1", b"gzip", b"00-" + b"a" * 32 + b"-" + b"b" * 16 + b"-01", b"a=b"]
    rng = random.Random(9)

    def generate_invalid_value() -> bytes:
        text = bytearray(rng.choice(seeds) * rng.choice([1, 1, 1, 50]))
        for _ in range(rng.randrange(3)):
            text[rng.randrange(len(text))] = rng.randrange(33, 256) | 0x20
        return bytes(text).replace(b"\x7f", b"~")

    # Some invalid values cause a connection error, so each connection carries only ten calls.
    for _ in range(500):
        calls = (
            encode_headers(
                stream_id,
                *[(name, generate_invalid_value()) for name in rng.sample(names, 2)],
                path=path,
            )
            + encode_frame(DATA, END_STREAM, stream_id, encode_message(generate_invalid_value()))
            for stream_id in generate_stream_ids(10)
            for path in [rng.choice([ECHO.encode()] * 9 + [b"/" + generate_invalid_value()])]
        )
        lab.connect(PREFACE + encode_frame(SETTINGS, 0, 0) + b"".join(calls))
        lab.assert_serves()
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while sum(second["failed"] for second in lab.get_status()["history"]) <= 1000:
        assert time.monotonic() < deadline, "expected over 1,000 calls to fail"
        time.sleep(0.05)


def main(binary: str) -> None:
    hard_file_limit = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard_file_limit, hard_file_limit))
    for scenario in (
        check_slow_senders,
        check_clients_that_never_read,
        check_held_call_memory,
        check_idle_connections,
        check_file_descriptor_exhaustion,
        check_frame_floods,
        check_compression_bombs,
        check_oversized_length_prefixes,
        check_deeply_nested_messages,
        check_invalid_header_values,
    ):
        with contextlib.ExitStack() as stack:
            start_time = time.monotonic()
            max_files = 100 if scenario is check_file_descriptor_exhaustion else hard_file_limit
            # On a busy machine the pool grows, and each thread reserves a zstd window of 128 MiB.
            handlers = "2" if scenario is check_compression_bombs else "auto"
            lab = LabServer(stack, binary, max_files, handlers)
            scenario(lab)
            peak_mib = lab.finish_scenario()
            elapsed_seconds = time.monotonic() - start_time
            print(f"{scenario.__name__}: {peak_mib:.0f} MiB, {elapsed_seconds:.1f} s", flush=True)
            assert peak_mib < MAX_MEMORY_MIB * (2 if scenario is check_idle_connections else 1)
            lab.process.terminate()
            assert b"panicked" not in lab.process.communicate(timeout=TIMEOUT_SECONDS)[1]


if __name__ == "__main__":
    main(sys.argv[1])
